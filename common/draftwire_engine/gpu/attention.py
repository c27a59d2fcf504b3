"""Launches the Triton kernels that write the cache, attend over it, and move accepted paths in it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from draftwire_engine.attention.interface import LayerOptions, with_contiguous_heads
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.cache.spec import PagedKVSpec
from draftwire_engine.gpu import cache_kernels, kernels
from draftwire_engine.gpu.metadata import AttentionMetadata
from draftwire_engine.gpu.tiling import DECODE, PREFILL, ProgramShape, TileKind, Tiling, dot_size

# The elements that a program of `combine` or `move` loads at a time.
_ELEMENTS_A_STEP = 8192
# The query heads that a program of `combine` serves. More would leave one stream too few programs.
_COMBINED_HEADS = 2
# An NVIDIA warp has half the registers of an AMD wave, so an output this large needs twice the warps.
_LARGE_OUTPUT_BYTES = 16 << 10


@cache
def _attend_constants(
    layer: PagedKVSpec, kind: TileKind, invariant: bool, is_amd: bool
) -> dict[str, Any]:
    """Returns the compile-time arguments of `attend` that depend only on the layer's shape."""
    program = ProgramShape(layer, kind)
    key_width, rest_width = program.key_widths
    output_bytes = program.lanes * dot_size(layer.value_dim) * layer.dtype.itemsize
    return {
        "kv_heads": layer.num_kv_heads,
        "group": program.group,
        "key_dim": layer.key_dim,
        "value_dim": layer.value_dim,
        "value_stride": layer.key_dim if layer.latent else layer.value_dim,
        "key_width": key_width,
        "rest_width": rest_width,
        "value_width": dot_size(layer.value_dim),
        "lanes": program.lanes,
        "step": program.step,
        "has_trees": kind is DECODE,
        "invariant": invariant,
        "num_warps": 4 if is_amd or output_bytes < _LARGE_OUTPUT_BYTES else 8,
        "num_stages": 1,
        # The compiler could fuse a multiply and an add in masked steps and not in the others.
        "enable_fp_fusion": not invariant,
    }


class TritonAttention:
    """The attention backend for GPUs.

    A decoding layer launches `store`, `attend` and `combine`. A batch with a long prefill launches
    `attend` for those tiles too, and a batch in which no tile is split needs no `combine`.
    """

    def __init__(self, tiling: Tiling, cache: KVCache, metadata: AttentionMetadata) -> None:
        if cache.spec.transposed_keys:
            raise ValueError("the kernels take a cache whose keys are not transposed")
        self._invariant = tiling.invariant
        self._cache = cache
        self._metadata = metadata
        # The splits' log-sum-exps and outputs. All layers reuse these buffers.
        layers = cache.spec.layers.values()
        partials = max(metadata.shape.partials, 1)
        self._partial_lse = torch.empty(
            partials * max(layer.num_heads for layer in layers),
            dtype=torch.float32,
            device=cache.device,
        )
        self._partial_outputs = self._partial_lse.new_empty(
            partials * max(layer.num_heads * layer.value_dim for layer in layers)
        )

    def __call__(
        self,
        layer_index: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        options: LayerOptions,
    ) -> torch.Tensor:
        if self._cache.spec.layers[layer_index].source_layer is None:
            self._store(layer_index, key, value)
        return self.attend(layer_index, query, options)

    def metadata_for(self, layer_index: int) -> AttentionMetadata:
        """Returns the metadata with the slots and block tables of this layer's pool."""
        is_windowed = layer_index in self._cache.windowed
        return self._metadata.in_window_pool if is_windowed else self._metadata

    def _store(self, layer_index: int, key: torch.Tensor, value: torch.Tensor) -> None:
        layer = self._cache.spec.layers[layer_index]
        key = with_contiguous_heads(key)
        value = key if layer.latent else with_contiguous_heads(value)
        cache_kernels.store[self._metadata.shape.rows, layer.num_kv_heads](
            key,
            value,
            *self._cache.layers[layer_index],
            self.metadata_for(layer_index).slot_mapping,
            key.stride(1),
            key.stride(2),
            value.stride(1),
            value.stride(2),
            kv_heads=layer.num_kv_heads,
            key_dim=layer.key_dim,
            value_dim=layer.value_dim,
            key_width=dot_size(layer.key_dim),
            value_width=dot_size(layer.value_dim),
            latent=layer.latent,
        )

    def attend(self, layer_index: int, query: torch.Tensor, options: LayerOptions) -> torch.Tensor:
        """Attends over a cache that already holds this pass's keys and values.

        `query` is [1, num_heads, rows, key_dim]. Returns [1, rows, num_heads, value_dim].
        """
        layer = self._cache.spec.layers[layer_index]
        metadata = self.metadata_for(layer_index)
        shape = metadata.shape
        query = with_contiguous_heads(query)
        output = query.new_empty(1, shape.rows, layer.num_heads, layer.value_dim)
        for kind, splits, split_count in (
            (PREFILL, metadata.prefill_splits, shape.prefill_splits),
            (DECODE, metadata.decode_splits, shape.decode_splits),
        ):
            if not split_count:
                continue
            constants = _attend_constants(layer, kind, self._invariant, bool(torch.version.hip))
            lane_sets = ProgramShape(layer, kind).programs_for(min(kind.rows, shape.rows))
            kernels.attend[split_count, layer.num_kv_heads, lane_sets](
                query,
                *self._cache.layers[layer_index],
                options.sinks,
                output,
                self._partial_outputs,
                self._partial_lse,
                splits,
                metadata.block_tables,
                metadata.nodes,
                metadata.positions,
                metadata.slots,
                metadata.orders,
                metadata.first_partials,
                query.stride(1),
                query.stride(2),
                float(options.scale),
                sliding_window=options.sliding_window,
                chunk_size=options.chunk_size,
                softcap=options.softcap,
                **constants,
            )
        if shape.partials:
            self._combine(layer, output)
        return output

    def _combine(self, layer: PagedKVSpec, output: torch.Tensor) -> None:
        value_width = dot_size(layer.value_dim)
        kernels.combine[self._metadata.shape.rows, -(-layer.num_heads // _COMBINED_HEADS)](
            output,
            self._partial_outputs,
            self._partial_lse,
            self._metadata.split_counts,
            self._metadata.first_partials,
            num_heads=layer.num_heads,
            value_dim=layer.value_dim,
            value_width=value_width,
            heads=_COMBINED_HEADS,
            step=_ELEMENTS_A_STEP // (_COMBINED_HEADS * value_width),
        )


def move_with_kernel(stacks: Sequence[torch.Tensor], moves: torch.Tensor) -> None:
    """A `Mover` with one launch for the keys of all layers of a shape, and one for their values."""
    # All memory is taken first, so that running out of it leaves the cache as it was.
    buffers = [stack.new_empty(stack[:, 0, :, 0].numel() * len(moves)) for stack in stacks]
    for stack, held in zip(stacks, buffers, strict=True):
        layers, block_count, kv_heads, _, dim = stack.shape
        cache_kernels.move[layers, kv_heads](
            stack,
            held,
            moves,
            len(moves),
            block_count,
            kv_heads=kv_heads,
            dim=dim,
            width=dot_size(dim),
            step=_ELEMENTS_A_STEP // dot_size(dim),
        )
