"""Puts a transformers model on the CPU kernels: weights as they are stored, arithmetic in float32."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from draftwire_engine import families
from draftwire_engine.attention.reference import TorchAttention
from draftwire_engine.cpu import layers
from draftwire_engine.cpu.attention import NativeAttention, fits_kernel
from draftwire_engine.cpu.decoder import FusedDecoder
from draftwire_engine.cpu.delta_net import NativeRecurrence
from draftwire_engine.cpu.matrix import Matrix
from draftwire_engine.cpu.packer import Packer
from draftwire_engine.delta_net.checks import check_delta_net
from draftwire_engine.fast_paths import FastPaths, check_fast_path
from draftwire_engine.mixtures import standardise_mixtures
from draftwire_engine.model import Forward, Model, TransformersForward
from draftwire_engine.probe import Probe
from draftwire_engine.quantization.layers import is_gated_experts

logger = logging.getLogger(__name__)

# Routers and other small tensors always stay on torch. More than this share of the weights is logged.
_NOTABLE_SHARE = 0.1


def install_fast_paths(module: Any, probe: Probe, packer: Packer, *, fuse: bool) -> Model:
    """Returns the model on the CPU kernels, not yet checked. It may replace the module's layers.

    With `fuse`, a family that allows it leaves transformers' code for the fused decoder.
    """
    native_attention = fits_kernel(packer.kernels, probe.cache_spec)
    fused = fuse and native_attention and families.can_fuse(module)
    fast_paths: FastPaths = {}
    forward: Forward
    miniature = None
    if fused:
        forward = FusedDecoder(module, packer, probe.layer_options)
        miniature = forward.miniature()
    else:
        forward = _layer_by_layer(module, packer, native_attention)
        if states := probe.cache_spec.states:
            native = partial(NativeRecurrence, packer.kernels)
            check = partial(check_delta_net, native, states, torch.device("cpu"))
            if check_fast_path(fast_paths, "delta_net", check, fallback="They run on torch"):
                forward = replace(forward, make_recurrence=native)
    model = probe.model_for(forward)
    return replace(
        model, kernels=packer.kernels.name, fused=fused, fast_paths=fast_paths, miniature=miniature
    )


def _layer_by_layer(module: Any, packer: Packer, native_attention: bool) -> TransformersForward:
    """Keeps transformers' code, and swaps in a kernel for each layer that has one."""
    standardise_mixtures(module)
    all_weights = sum(parameter.numel() for parameter in module.parameters())
    replace_layers(module, packer)
    # Whatever has no kernel runs on torch, in float32.
    left = {name: parameter.numel() for name, parameter in module.named_parameters()}
    if sum(left.values()) > _NOTABLE_SHARE * all_weights:
        logger.info(
            "%.0f%% of the weights run on torch in float32, more slowly: %s has no kernel.",
            100 * sum(left.values()) / all_weights,
            max(left, key=left.__getitem__),
        )
    module.float()
    if native_attention:
        return TransformersForward(module, partial(NativeAttention, packer.kernels))
    logger.info("Attention runs on torch, more slowly: the kernel does not take these head sizes.")
    return TransformersForward(module, TorchAttention)


def replace_layers(parent: nn.Module, packer: Packer) -> None:
    """Swaps in a kernel for each layer below `parent` that has one."""
    # Only the names are listed, so that each layer's weights are freed once it is replaced.
    for name in [name for name, _ in parent.named_children()]:
        child = getattr(parent, name)
        replacement = _replacement(child, packer)
        if replacement is None:
            replace_layers(child, packer)
        else:
            setattr(parent, name, replacement)


def _replacement(layer: Any, packer: Packer) -> nn.Module | None:
    """Returns a module that computes what `layer` does on the kernels, if there is one."""
    kind = families.replaceable_kind(layer)
    if type(layer) is nn.Linear:
        return layers.PackedLinear(packer.pack_linears(layer))
    if type(layer) is Conv1D:
        return layers.PackedLinear(packer.pack(layer.weight.T, layer.bias))
    if type(layer) is nn.Embedding or kind == families.SCALED_EMBEDDING:
        return layers.Embedding(layer.weight.data, getattr(layer, "scalar_embed_scale", 1.0))
    if kind == families.RMS_NORM:
        return layers.RMSNorm(packer.kernels, layer.weight, layer.variance_epsilon)
    if kind == families.MLP and layer.config.hidden_act == "silu":
        gate_up = packer.pack_linears(layer.gate_proj, layer.up_proj, gated=True)
        return layers.PackedLinear(gate_up, packer.pack_linears(layer.down_proj))
    if kind == families.EXPERTS and layer.config.hidden_act == "silu":
        experts = [
            layers.PackedLinear(packer.pack(gate_up, gated=True), packer.pack(down))
            for gate_up, down in zip(layer.gate_up_proj, layer.down_proj, strict=True)
        ]
        return layers.Experts(experts)
    if is_gated_experts(layer):
        return _experts_with_stock_gate(layer, packer)
    return None


def _experts_with_stock_gate(layer: Any, packer: Packer) -> nn.Module:
    """Packs any family's experts, and keeps its own activation, such as gpt-oss's clamped one."""

    def pack(name: str) -> list[Matrix]:
        weights = getattr(layer, name)
        biases = getattr(layer, f"{name}_bias") if layer.has_bias else [None] * len(weights)
        # The activation is a method, so it keeps the layer alive. It need not keep these too.
        delattr(layer, name)
        return [
            packer.pack(weight.T if layer.is_transposed else weight, bias)
            for weight, bias in zip(weights, biases, strict=True)
        ]

    pairs = zip(pack("gate_up_proj"), pack("down_proj"), strict=True)
    return layers.Experts(
        [layers.PackedLinear(gate_up, layer._apply_gate, down) for gate_up, down in pairs]
    )
