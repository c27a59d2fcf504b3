"""The attention backend that calls the native CPU kernel."""

from __future__ import annotations

import numpy as np
import torch

from draftwire_accept.ragged import starts_of
from draftwire_engine.attention.interface import LayerOptions, with_contiguous_heads
from draftwire_engine.batch import Batch
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.cache.spec import CacheSpec, PagedKVSpec
from draftwire_engine.cpu.library import (
    AttentionLayout,
    AttentionVariantLayout,
    BatchLayout,
    Kernels,
    Strided,
)


def fits_kernel(kernels: Kernels, spec: CacheSpec) -> bool:
    """Says whether what the kernel reads as a value is whole SIMD vectors, in every layer."""
    layers = spec.layers.values()
    sizes = [layer.value_dim for layer in layers]
    sizes += [layer.key_dim for layer in layers if layer.latent]
    return all(size % kernels.lanes == 0 for size in sizes)


class NativeBatch:
    """A batch as the kernels read it. `layout` points into arrays that this object keeps alive."""

    def __init__(self, batch: Batch) -> None:
        batch.check_blocks()
        count, width = batch.block_tables.shape
        rows = batch.query_lens
        nodes = batch.trees.sizes
        # The fields of Batch::Sequence in csrc/kernels.h.
        fields = (
            starts_of(rows),
            rows,
            batch.first_slots,
            batch.trunks,
            np.arange(0, count * width, width),
            starts_of(nodes),
        )
        arrays = (np.array(fields).T, batch.block_tables, batch.trees.parents, batch.positions)
        self._arrays = [np.ascontiguousarray(array, np.int32) for array in arrays]
        addresses = (array.ctypes.data for array in self._arrays)
        self.layout = BatchLayout(*addresses, count, len(batch.positions))


def attention_layout(cache: KVCache, layer_index: int, options: LayerOptions) -> AttentionLayout:
    """Describes one layer's cache and options to the kernel."""
    spec = cache.spec.layers[layer_index]
    keys, values = cache.layers[layer_index]
    return AttentionLayout(
        keys.data_ptr(),
        values.data_ptr(),
        spec.num_heads,
        spec.num_kv_heads,
        spec.key_dim,
        options.sliding_window,
        options.scale,
        options.softcap,
    )


def _variant_layout(spec: PagedKVSpec, options: LayerOptions) -> AttentionVariantLayout:
    """The loader has made any sinks float32, as it does all vectors."""
    return AttentionVariantLayout(
        None if options.sinks is None else options.sinks.data_ptr(),
        spec.value_dim,
        options.chunk_size,
        spec.latent,
        spec.source_layer is not None,
    )


class NativeAttention:
    """The attention backend for CPUs. The kernel reads the cache in place, in float32."""

    def __init__(self, kernels: Kernels, cache: KVCache, batch: Batch) -> None:
        self._kernels = kernels
        self._cache = cache
        self._batch = NativeBatch(batch)

    def __call__(
        self,
        layer_index: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        options: LayerOptions,
    ) -> torch.Tensor:
        _, num_heads, rows, _ = query.shape
        spec = self._cache.spec.layers[layer_index]
        layout = attention_layout(self._cache, layer_index, options)
        # This list keeps any copies alive while the kernel reads them.
        inputs = [with_contiguous_heads(tensor) for tensor in (query, key, value)]
        strided = [Strided(x.data_ptr(), x.stride(2), x.stride(1)) for x in inputs]
        output = query.new_empty(1, rows, num_heads, spec.value_dim)
        self._kernels.attend(
            layout,
            _variant_layout(spec, options),
            self._batch.layout,
            *strided,
            output.data_ptr(),
            torch.get_num_threads(),
        )
        return output
