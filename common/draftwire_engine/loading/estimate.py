"""Works out from a model's configuration alone what serving it takes: memory, and fast paths.

The model is built on torch's meta device, which holds no values, and one token is traced through
it. So the cache is the one that the engine would declare, and the same layers are refused.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from draftwire_engine import families
from draftwire_engine.cache.blocks import BLOCK_SLOTS, blocks_for
from draftwire_engine.cache.sizing import window_span
from draftwire_engine.cache.spec import CacheSpec
from draftwire_engine.cpu.attention import fits_kernel
from draftwire_engine.cpu.library import Kernels
from draftwire_engine.errors import StartupError, UnsupportedFeatureError
from draftwire_engine.layer_trace import trace_layers
from draftwire_engine.loading import sharding
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.loading.size import WeightCounter
from draftwire_engine.loading.support import UnsupportedModelError
from draftwire_engine.mixtures import standardise_mixtures
from draftwire_engine.quantization import formats
from draftwire_engine.quantization.layers import is_experts, is_gated_experts

_META = torch.device("meta")


@dataclass(frozen=True)
class Memory:
    """The bytes that one tensor-parallel rank needs."""

    weights: int
    # The cache of the layers that keep every token.
    per_token: int
    # The cache that stops growing with a request's length: windows, and recurrent states.
    per_request: int
    # The whole cache of a request that fills the context.
    longest_request: int


def _avoid_reading_values(module: Any) -> None:
    """Turns off the usual code that branches on a tensor's values. None of it affects the cache."""
    # GPT-2 looks for padding among the token ids.
    module.config.pad_token_id = None
    for layer in module.modules():
        if is_experts(layer):
            layer.forward = lambda hidden, *_, **__: hidden
        # These choose their frequencies by the largest position.
        if getattr(layer, "rope_type", None) in ("dynamic", "longrope"):
            layer.rope_type = "default"


class Estimator(WeightCounter):
    """Answers questions about a checkpoint without its weights.

    Creating it raises `UnsupportedModelError` if the model's layers cannot run on the engine.
    """

    @torch.no_grad()
    def __init__(self, checkpoint: Checkpoint, context_length: int, ranks: int = 1) -> None:
        super().__init__(checkpoint, ranks)
        self._context_length = context_length
        module = self._module
        standardise_mixtures(module)
        _avoid_reading_values(module)
        try:
            self._cache_spec, _ = trace_layers(module, _META)
        except UnsupportedFeatureError as error:
            raise UnsupportedModelError(checkpoint.name, checkpoint.config, str(error)) from error
        except RuntimeError as error:
            raise StartupError(
                f"{checkpoint.name} cannot be judged without its weights, which --target-model "
                f"loads: {error}"
            ) from error

    @property
    def stored_dtype(self) -> torch.dtype:
        """The type of the weights that are not quantised, if config.json is right about it."""
        if formats.quantization_config(self._config):
            return torch.bfloat16
        dtype: torch.dtype = self._config.dtype or torch.float32
        return dtype

    def gpu_memory(self, dtype: torch.dtype) -> Memory:
        return self._memory(self.gpu_weight_bytes(dtype), self._spec_in(dtype))

    def cpu_memory(self, dtype: torch.dtype, kernels: Kernels | None) -> Memory:
        if not kernels:
            weights = (self._plain_weights + self._quantised_weights) * dtype.itemsize
            return self._memory(weights, self._spec_in(dtype))
        plain = self._plain_weights
        embeddings = self._module.get_input_embeddings().weight
        if embeddings is self._module.get_output_embeddings().weight:
            # The kernels need the head in a layout of their own.
            plain += embeddings.numel()
        # Four-bit weights are widened to the narrowest type that holds them exactly.
        widened = torch.bfloat16 if self.weight_format == "MXFP4" else torch.float32
        weights = plain * self.stored_dtype.itemsize + self._quantised_weights * widened.itemsize
        return self._memory(weights, self._spec_in(dtype))

    def _spec_in(self, dtype: torch.dtype) -> CacheSpec:
        """Returns one rank's cache, for activations of type `dtype`."""
        spec = self._cache_spec
        ranks = self._ranks if sharding.splits_heads(self._config) else 1
        layers = {
            index: replace(layer, dtype=dtype, num_kv_heads=max(1, layer.num_kv_heads // ranks))
            for index, layer in spec.layers.items()
        }
        return replace(
            spec, layers=layers, states=spec.states and replace(spec.states, dtype=dtype)
        )

    def _memory(self, weights: float, spec: CacheSpec) -> Memory:
        context_blocks = blocks_for(self._context_length)
        full_bytes = spec.block_bytes
        per_request = spec.states.state_bytes if spec.states else 0
        if spec.windowed and window_span(spec) < context_blocks:
            full_bytes -= spec.window_block_bytes
            per_request += window_span(spec) * spec.window_block_bytes
        return Memory(
            weights=round(weights),
            per_token=full_bytes // BLOCK_SLOTS,
            per_request=per_request,
            longest_request=context_blocks * full_bytes + per_request,
        )

    def gpu_fast_paths(self) -> dict[str, bool]:
        """Returns the fast paths that apply to such a model, and whether this one can use each."""
        layers = list(self._module.modules())
        paths = {"attention": True, "graphs": True, "fused": families.can_fuse(self._module)}
        paths["norms"] = families.RMS_NORM in map(families.replaceable_kind, layers)
        if experts := list(filter(is_experts, layers)):
            paths["experts"] = all(map(is_gated_experts, experts))
        if self.weight_format:
            paths["quantized"] = True
        if self._cache_spec.states:
            paths["delta_net"] = True
        return paths

    def cpu_fast_paths(self, kernels: Kernels | None) -> dict[str, bool]:
        """Like `gpu_fast_paths`. `kernels` is None if the model would run on torch alone."""
        attention = kernels is not None and fits_kernel(kernels, self._cache_spec)
        paths = {"kernels": kernels is not None, "attention": attention}
        paths["fused"] = attention and families.can_fuse(self._module)
        if experts := list(filter(is_experts, self._module.modules())):
            paths["experts"] = kernels is not None and all(map(is_gated_experts, experts))
        if self._cache_spec.states:
            paths["delta_net"] = kernels is not None
        return paths
