"""Writes keys and values into the paged cache, for rows that attend to nothing."""

from __future__ import annotations

import torch

from draftwire_accept.ragged import Ints
from draftwire_engine.cache.blocks import BLOCK_SLOTS
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.devices import indices_on


class CacheWriter:
    """Puts row i in physical slot `slots[i]`. No two rows may have the same slot."""

    def __init__(self, cache: KVCache, slots: Ints) -> None:
        self._cache = cache
        on_device = indices_on(cache.device, slots)
        self._blocks = on_device // BLOCK_SLOTS
        self._offsets = on_device % BLOCK_SLOTS

    def write(self, layer_index: int, key: torch.Tensor, value: torch.Tensor) -> None:
        """Takes a key and a value as [1, num_kv_heads, rows, dim]."""
        layer = self._cache.layers[layer_index]
        for stored, new in ((layer.keys, key), (layer.values, value)):
            # A mask does not hide NaN, so one left here could reach the block's next owner.
            stored[self._blocks, :, self._offsets] = new[0].transpose(0, 1).nan_to_num()
