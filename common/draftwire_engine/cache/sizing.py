"""Divides a cache's bytes between its pools.

Layers with full attention need more memory for every token. Those with a window, and delta nets,
need a fixed amount for each sequence. So their pools are sized for the most sequences that can run,
within a limit, and the full layers get the rest.
"""

from __future__ import annotations

from dataclasses import dataclass

from draftwire_engine.cache.blocks import blocks_for
from draftwire_engine.cache.spec import CacheSpec
from draftwire_engine.errors import StartupError

# The share of the cache for the states or windows of ended requests, which prefix caching needs.
# They also get whatever the running requests could never use.
_SAVED_SHARE = 0.04
# A request leaves at most this many states: where it left a cached prefix, and where its prompt and
# its reply ended.
_SAVED_STATES_EACH = 3
# States take no more of a small cache than this, or few requests could be long.
_MAX_STATE_SHARE = 0.5
# Under full load a request has about this many guesses, and each needs a record.
_RECORDS_EACH = 4
# Under light load one request may have the largest window, behind an accepted path as long. It gets
# that many records if they take no more than this share of the cache, and never fewer than the
# start-up checks need.
_RECORDS_FOR_ONE = 512
_MAX_SHARE_FOR_ONE = 0.03
MIN_RECORDS = 8
# A model whose layers all have windows still names its prefixes by full blocks, which take no
# device memory. It gets this many for each real one.
_NAMES_FOR_EACH_BLOCK = 8


@dataclass(frozen=True)
class SidePools:
    """The sizes of the pools beside that of the full layers. A model that lacks one has 0."""

    window_blocks: int = 0
    states: int = 0
    records: int = 0


@dataclass(frozen=True)
class Load:
    """The most that a scheduler will ask of a cache at once."""

    sequences: int
    # The rows of one pass.
    rows: int


def window_span(spec: CacheSpec) -> int:
    """Returns the most blocks that one position's window can touch."""
    return blocks_for(spec.longest_window - 1) + 1


def divide(
    spec: CacheSpec, cache_bytes: int, max_blocks: int, context_length: int, load: Load | None
) -> tuple[int, SidePools]:
    """Returns the number of blocks for the full layers, at most `max_blocks`, and the other pools.

    Without a `load`, layers with windows share the full layers' blocks, and so keep every token.
    """
    if cache_bytes < spec.block_bytes:
        raise StartupError(
            f"a cache size of {cache_bytes} bytes is less than one block, {spec.block_bytes} bytes"
        )
    if spec.states:
        return _with_states(spec, cache_bytes, max_blocks, load.sequences if load else 1)
    blocks = min(cache_bytes // spec.block_bytes, max_blocks)
    # Otherwise no sequence could pass its window by a block, and none would ever be freed.
    if load and spec.windowed and window_span(spec) + 2 < min(blocks, blocks_for(context_length)):
        return _with_windows(spec, cache_bytes, max_blocks, blocks_for(context_length), load)
    return blocks, SidePools()


def bytes_for(spec: CacheSpec, block_count: int, pools: SidePools) -> int:
    """Returns the size of a cache with these pools."""
    size = block_count * spec.block_bytes
    if pools.window_blocks:
        size += (pools.window_blocks - block_count) * spec.window_block_bytes
    if spec.states:
        size += pools.states * spec.states.state_bytes + pools.records * spec.states.record_bytes
    return size


def _saved_bytes(cache_bytes: int, most_in_use: int) -> int:
    return max(int(_SAVED_SHARE * cache_bytes), cache_bytes - most_in_use)


def _with_states(
    spec: CacheSpec, cache_bytes: int, max_blocks: int, sequences: int
) -> tuple[int, SidePools]:
    assert spec.states
    state_bytes = spec.states.state_bytes
    record_bytes = spec.states.record_bytes
    sequence_bytes = state_bytes + _RECORDS_EACH * record_bytes
    most_block_bytes = max_blocks * spec.block_bytes

    saved_bytes = _saved_bytes(cache_bytes, most_block_bytes + sequences * sequence_bytes)
    wanted = sequences + min(saved_bytes // state_bytes, _SAVED_STATES_EACH * sequences)
    budget = max(int(_MAX_STATE_SHARE * cache_bytes), cache_bytes - most_block_bytes)
    states = max(1, min(wanted, budget // sequence_bytes))
    for_one = min(_RECORDS_FOR_ONE, int(_MAX_SHARE_FOR_ONE * cache_bytes) // record_bytes)
    records = max(_RECORDS_EACH * min(states, sequences), for_one, MIN_RECORDS)

    pools = SidePools(states=states, records=records)
    blocks = (cache_bytes - bytes_for(spec, 0, pools)) // spec.block_bytes
    if blocks < 1:
        raise StartupError(
            f"a cache size of {cache_bytes} bytes is less than one request's recurrent state and "
            f"one block, {bytes_for(spec, 1, pools)} bytes"
        )
    return min(blocks, max_blocks), pools


def _with_windows(
    spec: CacheSpec, cache_bytes: int, max_blocks: int, context_blocks: int, load: Load
) -> tuple[int, SidePools]:
    window_bytes = spec.window_block_bytes
    full_bytes = spec.block_bytes - window_bytes
    # Short requests need as many blocks of one kind as of the other, and no load needs more.
    most = min(cache_bytes // spec.block_bytes, max_blocks)
    if not full_bytes:
        names = max(context_blocks, _NAMES_FOR_EACH_BLOCK * most)
        return min(names, max_blocks), SidePools(window_blocks=most)

    # A sequence's guesses may reach into one more block, and the pool's first is never handed out.
    each = window_span(spec) + 1
    for_a_pass = blocks_for(load.rows) + 1
    running = load.sequences * each + for_a_pass
    saved_bytes = _saved_bytes(cache_bytes, max_blocks * full_bytes + running * window_bytes)
    window_blocks = min(running + saved_bytes // window_bytes, most)

    # Up to half of them give way, so that one request can use the whole context.
    beside_context = (cache_bytes - context_blocks * full_bytes) // window_bytes
    fewest = max(window_blocks // 2, each + for_a_pass)
    window_blocks = min(window_blocks, max(beside_context, fewest))
    blocks = (cache_bytes - window_blocks * window_bytes) // full_bytes
    return min(blocks, max_blocks), SidePools(window_blocks=window_blocks)
