"""Block tables for models whose layers do not all keep every token."""

from __future__ import annotations

from draftwire_accept import InputBatch
from draftwire_engine.block_tables import BlockTables
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.hybrid_tables.recurrent import RecurrentTables
from draftwire_engine.hybrid_tables.windowed import WindowedTables


def tables_for(cache: KVCache, inputs: InputBatch) -> BlockTables:
    """Returns the tables that share out all the pools of `cache` between the sequences of `inputs`."""
    if cache.pools.states:
        return RecurrentTables(cache.block_count, inputs, cache.pools)
    if cache.pools.window_blocks:
        return WindowedTables(cache.block_count, inputs, cache.pools, cache.spec)
    return BlockTables(cache.block_count, inputs)
