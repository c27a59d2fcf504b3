"""The delta nets' backend that calls the native CPU kernel."""

from __future__ import annotations

import torch

from draftwire_engine.batch import Batch
from draftwire_engine.cache.states import StateCache
from draftwire_engine.cpu.library import DeltaNetLayout, Kernels
from draftwire_engine.delta_net.layer import NORM_EPSILON, DeltaNetInputs
from draftwire_engine.delta_net.metadata import upload_states


class NativeRecurrence:
    """The delta nets' backend for CPUs. One call runs a layer for the whole batch, in float32."""

    def __init__(self, kernels: Kernels, cache: StateCache, batch: Batch) -> None:
        self._kernels = kernels
        self._cache = cache
        self._metadata = upload_states(batch, cache)

    def __call__(self, layer_index: int, inputs: DeltaNetInputs) -> torch.Tensor:
        cache = self._cache
        spec = cache.spec
        metadata = self._metadata
        shape = metadata.shape
        # This list keeps any copies alive while the kernel reads them.
        tensors = [
            *cache.layers[layer_index],
            *(tensor.contiguous() for tensor in inputs),
            metadata.rows,
            metadata.sequences,
            metadata.lists,
        ]
        layout = DeltaNetLayout(
            *(tensor.data_ptr() for tensor in tensors),
            shape.rows,
            shape.sequences,
            shape.sequence_fields,
            cache.first_record_line,
            cache.line_count,
            spec.num_key_heads,
            spec.num_value_heads,
            spec.key_dim,
            spec.value_dim,
            spec.conv_width,
            NORM_EPSILON,
        )
        output = inputs.qkv.new_empty(shape.rows, spec.num_value_heads, spec.value_dim)
        self._kernels.delta_net(layout, output.data_ptr(), torch.get_num_threads())
        return output
