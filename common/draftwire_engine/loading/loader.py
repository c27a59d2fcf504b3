"""Loads a checkpoint onto the fastest path that the device has, and checks it against stock."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from draftwire_engine import distributed
from draftwire_engine.attention.interface import TorchAttention
from draftwire_engine.cpu import fast_paths as cpu_fast_paths
from draftwire_engine.cpu.decoder import FusedDecoder
from draftwire_engine.cpu.library import Kernels, load_kernels
from draftwire_engine.cpu.packer import Packer
from draftwire_engine.errors import StartupError
from draftwire_engine.gpu import fast_paths as gpu_fast_paths
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.loading.probe import MismatchError, Probe, widened_on_use
from draftwire_engine.loading.support import UnsupportedModelError, context_length
from draftwire_engine.model import Model, TransformersForward
from draftwire_engine.quantization import fp8

logger = logging.getLogger(__name__)

_QUANTISED_TOLERANCE = 0.4
_MODEL_ERRORS = (AttributeError, NotImplementedError, RuntimeError, TypeError, ValueError)


def check_placement(checkpoint: Checkpoint, device: torch.device, ranks: int = 1) -> None:
    """Refuses, before its weights download, a model that cannot run there."""
    config, reason = checkpoint.config.get_text_config(), None
    if ranks > 1 and not getattr(config, "base_model_tp_plan", None):
        reason = "transformers has no tensor-parallel plan for it"
    elif ranks > 1:
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        if heads % ranks:
            reason = f"--tensor-parallel {ranks} does not divide its {heads} key heads"
    if reason := reason or fp8.device_objection(checkpoint.config, device, ranks):
        raise UnsupportedModelError(checkpoint.name, checkpoint.config, reason)


def _placement(device: torch.device) -> dict[str, Any]:
    if distributed.size() > 1:
        from transformers.distributed.configuration_utils import DistributedConfig

        return {"distributed_config": DistributedConfig(tp_size=distributed.size())}
    return {} if device.type == "cpu" else {"device_map": {"": device}}


def _read(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Any:
    logger.info("Loading %s", checkpoint.name)
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            checkpoint.weight_files[0].parent,
            config=fp8.config_for_loading(checkpoint.config),
            dtype=dtype,
            attn_implementation="eager",
            use_safetensors=checkpoint.weight_files[0].suffix == ".safetensors",
            trust_remote_code=checkpoint.trust_remote_code,
            output_loading_info=True,
            **_placement(device),
        )
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        raise StartupError(f"{checkpoint.name} does not load: {error}") from error
    module, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
        raise StartupError(f"{checkpoint.name} lacks {len(missing)} weights, such as {missing[0]}")
    fp8.adapt_to(module, device)
    return module.eval().requires_grad_(False)


def _cpu_kernels(dtype: torch.dtype) -> Kernels | None:
    if dtype != torch.float32:
        logger.warning(
            "The CPU kernels compute in float32, so %s runs on torch, more slowly.", dtype
        )
    elif distributed.size() > 1:
        logger.warning("The CPU kernels are not sharded, so each rank runs on torch, more slowly.")
    else:
        return load_kernels()
    return None


@torch.no_grad()
def on_torch(module: Any, device: torch.device, context: int, *, graphs: bool = True) -> Model:
    """A module on torch's own layers, and on a GPU's fast paths."""
    probe = Probe(module, device, context)
    forward, shape = TransformersForward(module, TorchAttention), probe.cache_shape(module)
    model = Model(forward, shape, device, context, probe.stock_logits.shape[1])
    probe.check(model)
    if gpu_fast_paths.serves(device):
        return gpu_fast_paths.tune(model, module, probe, graphs=graphs)
    return replace(model, fast_paths={"kernels": False})


def _on_cpu_kernels(
    checkpoint: Checkpoint, kernels: Kernels, context: int, *, fuse: bool, quantise: bool
) -> Model:
    device = torch.device("cpu")
    module = _read(checkpoint, checkpoint.stored_dtype(), device)
    cpu_fast_paths.widen_small_tensors(module)
    with widened_on_use(module):
        probe = Probe(module, device, context)
        shape = probe.cache_shape(module)
    packer = Packer(kernels, checkpoint, quantise)
    forward = cpu_fast_paths.tune(module, packer, shape, probe.layers, fuse=fuse)
    fused = isinstance(forward, FusedDecoder)
    paths = {"kernels": True} | ({"fused": True} if fused else {})
    vocab_size = probe.stock_logits.shape[1]
    model = Model(forward, shape, device, context, vocab_size, kernels.name, fused, paths)
    try:
        probe.check(model, tolerance=_QUANTISED_TOLERANCE if quantise else None)
        return model
    except MismatchError:
        if not (quantise or fused):
            raise
    if quantise:
        logger.warning("%s is too inexact in 8 bits, so it drafts unquantised.", checkpoint.name)
    else:
        logger.warning(
            "%s differs from stock when fused, so it runs unfused, more slowly.", checkpoint.name
        )
    model = _on_cpu_kernels(checkpoint, kernels, context, fuse=fuse and quantise, quantise=False)
    return replace(model, fast_paths={**model.fast_paths, "int8" if quantise else "fused": False})


@torch.no_grad()
def load_model(
    checkpoint: Checkpoint,
    device: torch.device,
    dtype_name: str = "auto",
    *,
    fuse: bool = True,
    graphs: bool = True,
    quantise: bool = False,
    max_length: int | None = None,
) -> Model:
    """`dtype_name` is that of activations and cache: "auto" is float32 on a CPU, else the weights'.

    With `fuse`, a Llama-shaped model on the CPU kernels runs as one native call. Only a draft may
    `quantise`.
    """
    context = context_length(checkpoint.config, max_length)
    check_placement(checkpoint, device, distributed.size())
    automatic = torch.float32 if device.type == "cpu" else checkpoint.stored_dtype()
    dtype = automatic if dtype_name == "auto" else getattr(torch, dtype_name)
    kernels = None if gpu_fast_paths.serves(device) else _cpu_kernels(dtype)
    try:
        if kernels:
            return _on_cpu_kernels(checkpoint, kernels, context, fuse=fuse, quantise=quantise)
        if quantise:
            logger.info("%s is not quantised: only the CPU kernels can do that.", checkpoint.name)
        module = _read(checkpoint, dtype, device)
        model = on_torch(module, device, context, graphs=graphs)
        # After some passes, since a quantizer may widen on first use.
        if fp8.stated(checkpoint.config) and not fp8.narrow_weights(module):
            raise RuntimeError("transformers widened its FP8 weights")
    except _MODEL_ERRORS as cause:
        raise UnsupportedModelError(checkpoint.name, checkpoint.config, str(cause)) from cause
    return model
