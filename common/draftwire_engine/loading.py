"""Loads a checkpoint onto the fastest path that the device has, and checks it against stock."""

from __future__ import annotations

import logging
from contextlib import nullcontext
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from draftwire.errors import StartupError
from draftwire_engine.attention import TorchAttention
from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.cpu import tuning
from draftwire_engine.cpu.library import Kernels, load_kernels
from draftwire_engine.cpu.packer import Packer
from draftwire_engine.probe import Probe, widened_on_use
from draftwire_engine.runner import Forward, Model, TransformersForward
from draftwire_engine.support import UnsupportedModelError, context_length

logger = logging.getLogger(__name__)

# Errors relative to the logits' spread. A wrong mask or position gives one near 1.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}
_QUANTISED_TOLERANCE = 0.4


def _read(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Any:
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            checkpoint.weight_files[0].parent,
            dtype=dtype,
            attn_implementation="eager",
            use_safetensors=checkpoint.weight_files[0].suffix == ".safetensors",
            trust_remote_code=checkpoint.trust_remote_code,
            output_loading_info=True,
        )
        module, report = loaded
        module.to(device)
    except (OSError, RuntimeError, ValueError) as error:
        raise StartupError(f"{checkpoint.name} does not load: {error}") from error
    if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
        raise StartupError(f"{checkpoint.name} lacks {len(missing)} weights, such as {missing[0]}")
    return module.eval().requires_grad_(False)


def _kernels_for(device: torch.device, dtype: torch.dtype) -> Kernels | None:
    if device.type != "cpu":
        return None
    if dtype != torch.float32:
        logger.warning(
            "The CPU kernels compute in float32, so %s runs on torch, more slowly.", dtype
        )
        return None
    return load_kernels()


@torch.no_grad()
def load_model(
    checkpoint: Checkpoint,
    device: torch.device,
    dtype_name: str = "auto",
    *,
    fuse: bool = True,
    quantise: bool = False,
) -> Model:
    """`dtype_name` is that of activations and cache: "auto" is float32 on a CPU, else the weights'.

    With `fuse`, a Llama-shaped model on the CPU kernels runs as one native call. Only a draft may
    `quantise`.
    """
    stored = checkpoint.stored_dtype()
    automatic = torch.float32 if device.type == "cpu" else stored
    dtype = automatic if dtype_name == "auto" else getattr(torch, dtype_name)
    kernels = _kernels_for(device, dtype)
    if quantise and not kernels:
        logger.info("%s is not quantised: only the CPU kernels can do that.", checkpoint.name)
        quantise = False

    logger.info("Loading %s", checkpoint.name)
    module = _read(checkpoint, stored if kernels else dtype, device)
    if kernels:
        tuning.widen_small_tensors(module)
    context = context_length(checkpoint.config)
    try:
        with widened_on_use(module) if kernels else nullcontext():
            probe = Probe(module, device, context)
            shape = probe.cache_shape(module)
        forward: Forward = TransformersForward(module, TorchAttention)
        if kernels:
            packer = Packer(kernels, checkpoint, quantise)
            forward = tuning.tune(module, packer, shape, probe.layers, fuse=fuse)
        head_size = probe.stock_logits.shape[1]
        model = Model(
            forward, shape, device, context, head_size, kernels.name if kernels else "torch"
        )
        error = probe.error_of(model)
    except (AttributeError, NotImplementedError, RuntimeError, TypeError, ValueError) as cause:
        raise UnsupportedModelError(checkpoint.name, checkpoint.config, str(cause)) from cause

    if error <= (_QUANTISED_TOLERANCE if quantise else _TOLERANCES[dtype]):
        return model
    if quantise:
        logger.warning("%s is too inexact in 8 bits, so it drafts unquantised.", checkpoint.name)
        return load_model(checkpoint, device, dtype_name, fuse=fuse)
    if model.fused:
        logger.warning(
            "%s differs from stock when fused, so it runs unfused, more slowly.", checkpoint.name
        )
        return load_model(checkpoint, device, dtype_name, fuse=False)
    reason = (
        f"its logits on a paged batch differ from stock transformers' (relative error {error:.2g})"
    )
    raise UnsupportedModelError(checkpoint.name, checkpoint.config, reason)
