"""Paged attention through the native kernel."""

from __future__ import annotations

from array import array

import torch

from draftwire_engine.attention.interface import LayerOptions
from draftwire_engine.batch import Batch
from draftwire_engine.cache.blocks import BLOCK_SLOTS
from draftwire_engine.cache.kv_cache import CacheShape, KVCache
from draftwire_engine.cpu.library import AttentionLayout, BatchLayout, Kernels, Strided


def fits_kernel(kernels: Kernels, shape: CacheShape) -> bool:
    return shape.key_dim == shape.value_dim and shape.key_dim % kernels.lanes == 0


class NativeBatch:
    def __init__(self, batch: Batch) -> None:
        sequences, blocks, parents = array("i"), array("i"), array("i")
        first_row = 0
        for segment in batch.segments:
            if segment.end_slot > len(segment.blocks) * BLOCK_SLOTS:
                raise ValueError("a segment's rows run past its blocks")
            rows = len(segment.token_ids)
            sequences.extend(
                (first_row, rows, segment.first_slot, segment.trunk, len(blocks), len(parents))
            )
            blocks.extend(segment.blocks)
            parents.extend(segment.parents)
            first_row += rows
        self._arrays = (sequences, blocks, parents, array("i", batch.positions))
        addresses = (values.buffer_info()[0] for values in self._arrays)
        self.layout = BatchLayout(*addresses, len(batch.segments), first_row)


def attention_layout(
    cache: KVCache, layer: int, heads: int, options: LayerOptions
) -> AttentionLayout:
    _, _, kv_heads, _, head_dim = cache.values.shape
    offset = layer * cache.values.stride(0) * cache.values.itemsize
    return AttentionLayout(
        cache.keys.data_ptr() + offset,
        cache.values.data_ptr() + offset,
        heads,
        kv_heads,
        head_dim,
        options.sliding_window,
        options.scale,
        options.softcap,
    )


class NativeAttention:
    def __init__(self, kernels: Kernels, cache: KVCache, batch: Batch) -> None:
        self._kernels, self._cache, self._batch = kernels, cache, NativeBatch(batch)
        self._layers = iter(range(len(cache.keys)))

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: LayerOptions
    ) -> torch.Tensor:
        _, heads, rows, head_dim = query.shape
        layout = attention_layout(self._cache, next(self._layers), heads, options)
        inputs = [x if x.stride(3) == 1 else x.contiguous() for x in (query, key, value)]
        strided = [Strided(x.data_ptr(), x.stride(2), x.stride(1)) for x in inputs]
        out = query.new_empty(1, rows, heads, head_dim)
        self._kernels.attend(
            layout, self._batch.layout, *strided, out.data_ptr(), torch.get_num_threads()
        )
        return out
