"""Puts a transformers model on the kernels: stored weights, float32 arithmetic."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from draftwire_engine.attention.interface import LayerOptions, TorchAttention
from draftwire_engine.cache.kv_cache import CacheShape
from draftwire_engine.cpu import layers
from draftwire_engine.cpu.attention import NativeAttention, fits_kernel
from draftwire_engine.cpu.decoder import FusedDecoder, can_fuse
from draftwire_engine.cpu.packer import Packer
from draftwire_engine.model import Forward, TransformersForward

logger = logging.getLogger(__name__)

# Compound modules are matched by name, since a look-alike may clamp or scale where no check sees it.
_FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe")
_NORMS, _MLPS, _EXPERTS = (
    {family + kind for family in _FAMILIES} for kind in ("RMSNorm", "MLP", "Experts")
)
_SCALED_EMBEDDINGS = {"Gemma2TextScaledWordEmbedding", "Gemma3TextScaledWordEmbedding"}


def widen_small_tensors(module: Any) -> None:
    """Makes all but the weight matrices what a float32 load would have made them."""
    for layer in module.modules():
        for parameter in layer.parameters(recurse=False):
            if parameter.ndim < 2 and parameter.is_floating_point():
                parameter.data = parameter.data.float()
        for name, buffer in list(layer.named_buffers(recurse=False)):
            if buffer.dtype in (torch.bfloat16, torch.float16):
                setattr(layer, name, buffer.float())
                if name in layer._non_persistent_buffers_set:
                    module._init_weights(
                        layer
                    )  # computed, then rounded; loaded weights are skipped


def _replacement(layer: Any, packer: Packer) -> nn.Module | None:
    kind = type(layer).__name__
    if type(layer) is nn.Linear:
        return layers.PackedLinear(packer.linears(layer))
    if type(layer) is Conv1D:
        return layers.PackedLinear(packer.matrix(layer.weight.T, layer.bias))
    if type(layer) is nn.Embedding or kind in _SCALED_EMBEDDINGS:
        return layers.Embedding(layer.weight.data, getattr(layer, "scalar_embed_scale", 1.0))
    if kind in _NORMS:
        return layers.RMSNorm(packer.kernels, layer.weight, layer.variance_epsilon)
    if kind in _MLPS and layer.config.hidden_act == "silu":
        gate_up = packer.linears(layer.gate_proj, layer.up_proj, gated=True)
        return layers.PackedLinear(gate_up, packer.linears(layer.down_proj))
    if kind in _EXPERTS and layer.config.hidden_act == "silu":
        pairs = zip(layer.gate_up_proj, layer.down_proj, strict=True)
        return layers.Experts(
            [
                layers.PackedLinear(packer.matrix(up, gated=True), packer.matrix(down))
                for up, down in pairs
            ]
        )
    return None


def _replace_leaves(parent: nn.Module, packer: Packer) -> None:
    for name in [name for name, _ in parent.named_children()]:
        child = getattr(parent, name)
        if (replacement := _replacement(child, packer)) is None:
            _replace_leaves(child, packer)
        else:
            setattr(parent, name, replacement)


def tune(
    module: Any, packer: Packer, shape: CacheShape, options: Sequence[LayerOptions], *, fuse: bool
) -> Forward:
    """With `fuse`, a model that allows it leaves transformers' code for the native decoder."""
    native_attention = fits_kernel(packer.kernels, shape)
    if fuse and native_attention and can_fuse(module):
        return FusedDecoder(module, packer, options)
    _replace_leaves(module, packer)
    module.float()  # whatever has no kernel
    if native_attention:
        return TransformersForward(module, partial(NativeAttention, packer.kernels))
    logger.info("Attention runs on torch, more slowly: the kernel does not take these head sizes.")
    return TransformersForward(module, TorchAttention)
