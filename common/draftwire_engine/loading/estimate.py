"""Works out from a model's configuration alone what serving it takes: memory, and fast paths.

The model is built on torch's meta device, which holds no values, and one token is traced through
it. So the cache is the one that the engine would declare, and the same layers are refused.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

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
from draftwire_engine.loading.support import UnsupportedModelError
from draftwire_engine.mixtures import standardise_mixtures
from draftwire_engine.quantization import formats
from draftwire_engine.quantization.layers import EXPERT_WEIGHTS, is_experts, is_gated_experts

_META = torch.device("meta")
# Four bits, and a byte of scale for each 32 weights.
_MXFP4_BYTES = 0.5 + 1 / 32
# Four bits, and a 16-bit scale for each 32 weights, which is the smallest usual group.
_INT4_BYTES = 0.5 + 2 / 32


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


class Estimator:
    """Answers questions about a checkpoint without its weights.

    Creating it raises `UnsupportedModelError` if the model's layers cannot run on the engine.
    """

    @torch.no_grad()
    def __init__(self, checkpoint: Checkpoint, context_length: int, ranks: int = 1) -> None:
        self._config = checkpoint.config
        self._context_length = context_length
        self._ranks = ranks
        config = copy.deepcopy(checkpoint.config)
        self._deals_out_experts = ranks > 1 and sharding.plan_sharding(config, ranks).ep_size > 1
        with _META:
            module: Any = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
                config,
                dtype=torch.float32,
                attn_implementation="eager",
                trust_remote_code=checkpoint.trust_remote_code,
            )
        self._module = module.eval()
        self.parameters: int = module.num_parameters()
        self._plain_weights, self._quantised_weights = self._count_weights()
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

    @property
    def weight_format(self) -> str | None:
        """The name of the quantised format, which is FP8, MXFP4 or int4, or else None."""
        method = formats.quantization_config(self._config).get("quant_method")
        if not method:
            return None
        if formats.is_fp8(self._config):
            return "FP8"
        return "MXFP4" if method == "mxfp4" else "int4"

    def _count_weights(self) -> tuple[float, float]:
        """Returns how many plain and how many quantised weights one rank holds.

        Only the weight files say which layers are quantised, so this takes the usual ones.
        """
        module = self._module
        plan = module.tp_plan | (module.ep_plan if self._deals_out_experts else {})
        counts = {False: 0.0, True: 0.0}
        for name, parameter in module.named_parameters():
            path, _, own_name = name.rpartition(".")
            is_projection = type(module.get_submodule(path)) is nn.Linear and parameter.ndim == 2
            is_quantised = self.weight_format is not None and (
                own_name in EXPERT_WEIGHTS
                or (is_projection and path != "lm_head" and self.weight_format != "MXFP4")
            )
            shards = sharding.shard_count(name, plan, self._config, self._ranks)
            counts[is_quantised] += parameter.numel() / shards
        return counts[False], counts[True]

    def gpu_memory(self, dtype: torch.dtype) -> Memory:
        sizes = {None: 0, "FP8": 1, "MXFP4": _MXFP4_BYTES, "int4": _INT4_BYTES}
        weights = self._plain_weights * dtype.itemsize
        weights += self._quantised_weights * sizes[self.weight_format]
        return self._memory(weights, self._spec_in(dtype))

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
