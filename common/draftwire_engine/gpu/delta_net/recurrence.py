"""The delta nets' backend that launches the Triton kernels."""

from __future__ import annotations

from typing import Any, Self

import torch
import triton

from draftwire_engine.batch import Batch
from draftwire_engine.cache.states import StateCache
from draftwire_engine.delta_net.layer import DeltaNetInputs
from draftwire_engine.delta_net.metadata import StateMetadata, upload_states
from draftwire_engine.gpu.delta_net import kernels
from draftwire_engine.gpu.tiling import dot_size

_CHANNEL_TILE = 1024
# A program holds two tiles of a state, for the trunk and for a branch. At this width they stay in
# registers, and one sequence of Qwen3.5 still makes 128 programs.
_VALUE_TILE = 32
# A pass with only shorter trunks leaves out the code for chunks, which needs more registers.
_MIN_CHUNKED_ROWS = 32
_LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 1}


class TritonRecurrence:
    """The delta nets' backend for GPUs. It reads the batch only from the device's memory."""

    def __init__(self, cache: StateCache, metadata: StateMetadata) -> None:
        self._cache = cache
        self._metadata = metadata

    @classmethod
    def for_batch(cls, cache: StateCache, batch: Batch) -> Self:
        return cls(cache, upload_states(batch, cache))

    def __call__(self, layer_index: int, inputs: DeltaNetInputs) -> torch.Tensor:
        spec = self._cache.spec
        layer = self._cache.layers[layer_index]
        metadata = self._metadata
        shape = metadata.shape
        qkv, conv_weight, log_decays, rates = (tensor.contiguous() for tensor in inputs)

        channel_tile = min(_CHANNEL_TILE, triton.next_power_of_2(spec.channels))
        channel_tiles = triton.cdiv(spec.channels, channel_tile)
        mixed = torch.empty_like(qkv, dtype=torch.float32)
        kernels.convolve[shape.rows, channel_tiles](
            mixed,
            qkv,
            conv_weight,
            layer.inputs,
            metadata.rows,
            self._cache.first_record_line,
            self._cache.line_count,
            channels=spec.channels,
            conv_width=spec.conv_width,
            channel_tile=channel_tile,
            **_LAUNCH_OPTIONS,
        )
        kernels.keep_histories[shape.sequences, channel_tiles](
            qkv,
            layer.inputs,
            metadata.sequences,
            self._cache.line_count,
            sequence_fields=shape.sequence_fields,
            channels=spec.channels,
            history=spec.history,
            history_width=triton.next_power_of_2(spec.history),
            channel_tile=channel_tile,
            **_LAUNCH_OPTIONS,
        )

        # No program writes the rows that are padding.
        output = qkv.new_zeros(shape.rows, spec.num_value_heads, spec.value_dim)
        value_tile = min(_VALUE_TILE, dot_size(spec.value_dim))
        value_tiles = triton.cdiv(spec.value_dim, value_tile)
        kernels.delta_rule[shape.sequences, spec.num_value_heads, value_tiles](
            output,
            mixed,
            log_decays,
            rates,
            layer.states,
            layer.keys,
            layer.updates,
            layer.log_decays,
            metadata.sequences,
            metadata.lists,
            sequence_fields=shape.sequence_fields,
            key_heads=spec.num_key_heads,
            value_heads=spec.num_value_heads,
            key_dim=spec.key_dim,
            value_dim=spec.value_dim,
            key_width=dot_size(spec.key_dim),
            value_tile=value_tile,
            **self._chunk_options(),
        )
        return output

    def _chunk_options(self) -> dict[str, Any]:
        """Returns whether and how `delta_rule` takes long trunks in chunks, and its launch options."""
        options = {**_LAUNCH_OPTIONS, "in_chunks": False, "precision": "ieee"}
        if self._metadata.shape.longest_trunk < _MIN_CHUNKED_ROWS:
            return options
        if torch.version.hip:
            return options | {"in_chunks": True}
        # On NVIDIA, products of this size fit in registers only in TF32, and with twice the warps.
        # That is as precise as 16-bit activations, so only a float32 model must do without.
        if self._cache.spec.dtype == torch.float32:
            return options
        return options | {"in_chunks": True, "precision": "tf32", "num_warps": 8}
