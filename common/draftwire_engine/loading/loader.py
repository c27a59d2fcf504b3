"""Loads a checkpoint onto the fastest path that the device has, and checks it against stock."""

from __future__ import annotations

import copy
import logging
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import AutoModelForCausalLM

from draftwire_engine import devices, distributed
from draftwire_engine.attention.reference import TorchAttention
from draftwire_engine.cpu import fast_paths as cpu_fast_paths
from draftwire_engine.cpu.library import Kernels, load_kernels
from draftwire_engine.cpu.packer import Packer
from draftwire_engine.cpu.widening import widen_small_tensors, widened_on_use
from draftwire_engine.errors import MismatchError, StartupError, UnsupportedFeatureError
from draftwire_engine.fast_paths import FastPaths, check_fast_path
from draftwire_engine.gpu import fast_paths as gpu_fast_paths
from draftwire_engine.gpu.runtime import GpuRuntime, runtime_for
from draftwire_engine.loading import weights
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.loading.sharding import plan_sharding, unsupported_sharding_reason
from draftwire_engine.loading.support import (
    UnsupportedModelError,
    context_length,
    unsupported_invariance_reason,
)
from draftwire_engine.mixtures import standardise_mixtures
from draftwire_engine.model import Model, TransformersForward
from draftwire_engine.probe import Probe
from draftwire_engine.quantization import formats, layers, quantizer
from draftwire_engine.quantization.weight import local
from draftwire_engine.taps import Taps

logger = logging.getLogger(__name__)

# The relative error in the logits that an 8-bit draft may have. It only has to guess well.
_INT8_TOLERANCE = 0.4
# With these, a forward pass returns its logits by name, and computes nothing else.
_INFERENCE_SETTINGS = {
    "gradient_checkpointing": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
    "return_dict": True,
}


@torch.no_grad()
def load_model(
    checkpoint: Checkpoint,
    device: torch.device,
    dtype_name: str = "auto",
    *,
    fuse: bool = True,
    graphs: bool = True,
    batch_invariant: bool = False,
    fp8_cache: bool = False,
    max_rows: int | None = None,
    quantise: bool = False,
    max_length: int | None = None,
    gpu_runtime: GpuRuntime | None = None,
    taps: Taps | None = None,
) -> Model:
    """Loads a model, installs the device's fast paths, and checks each against stock transformers.

    `dtype_name` is the type of the activations and the cache: "auto" means float32 on a CPU, and
    the weights' type on a GPU. With `fuse`, a Llama-shaped model runs on the device's fused
    decoder. With `batch_invariant`, a token's logits do not depend on their batch, or the model is
    refused. `fp8_cache` rounds keys and values to 8 bits. No graph is captured for passes past
    `max_rows`. `quantise` rounds the weights to int8, which only a draft may do. `gpu_runtime`
    replaces the device's real runtime. Every pass records its hidden states in `taps`.
    """
    context = context_length(checkpoint.config, max_length)
    check_placement(checkpoint, device, distributed.size(), batch_invariant)
    gpu_runtime = gpu_runtime or runtime_for(device)
    if fp8_cache and not gpu_runtime:
        raise StartupError("--kv-cache-dtype fp8 is for GPUs: the CPU kernels have no FP8 cache")
    if gpu_runtime and max_rows:
        gpu_runtime = gpu_runtime.for_rows_up_to(max_rows)
    dtype = _choose_dtype(checkpoint, device, dtype_name)
    checkpoint.warn_of_surprises()
    kernels = None if gpu_runtime else _cpu_kernels(dtype)
    try:
        if kernels:
            model = _load_on_cpu_kernels(
                checkpoint, kernels, context, taps, fuse=fuse, quantise=quantise
            )
        else:
            if quantise:
                logger.info(
                    "%s is not quantised: only the CPU kernels can do that.", checkpoint.name
                )
            module = _read_weights(checkpoint, dtype, device)
            if not gpu_runtime:
                _widen(checkpoint, module, dtype)
            weights.copy_out_of_files(_tensors(module))
            if taps:
                taps.attach(module)
            model = model_from_module(
                module,
                device,
                context,
                fuse=fuse,
                graphs=graphs,
                batch_invariant=batch_invariant,
                fp8_cache=fp8_cache,
                gpu_runtime=gpu_runtime,
            )
            if taps and distributed.size() == 1:
                model = replace(model, shared_weights=_weights_to_share(module, dtype))
        if batch_invariant and not model.fused:
            raise UnsupportedFeatureError(
                "--batch-invariant needs the fused decoder, which is off, as the log explains"
            )
    except (UnsupportedFeatureError, MismatchError) as error:
        raise UnsupportedModelError(checkpoint.name, checkpoint.config, str(error)) from error
    except torch.OutOfMemoryError as error:
        raise StartupError(f"{checkpoint.name} does not fit on {device}: {error}") from error
    return replace(model, taps=taps)


def check_placement(
    checkpoint: Checkpoint, device: torch.device, ranks: int = 1, batch_invariant: bool = False
) -> None:
    """Refuses, before its weights download, a model that cannot run on `ranks` such devices."""
    reason = unsupported_sharding_reason(checkpoint.config, ranks)
    reason = reason or formats.unsupported_device_reason(checkpoint.config, device)
    if batch_invariant:
        reason = reason or unsupported_invariance_reason(checkpoint.config)
    if reason:
        raise UnsupportedModelError(checkpoint.name, checkpoint.config, reason)


@torch.no_grad()
def model_from_module(
    module: Any,
    device: torch.device,
    context: int,
    *,
    fuse: bool = True,
    graphs: bool = True,
    batch_invariant: bool = False,
    fp8_cache: bool = False,
    gpu_runtime: GpuRuntime | None = None,
) -> Model:
    """Returns a checked model that runs on torch's layers, and on a GPU's fast paths if it has one."""
    probe = Probe(module, device, context)
    standardise_mixtures(module)
    model = probe.model_for(TransformersForward(module, TorchAttention))
    probe.check(model)
    if fp8_cache:
        model = _with_fp8_cache(model, probe)
    gpu_runtime = gpu_runtime or runtime_for(device)
    if gpu_runtime:
        return gpu_fast_paths.install_fast_paths(
            model, module, probe, gpu_runtime, fuse=fuse, graphs=graphs, invariant=batch_invariant
        )
    return replace(model, fast_paths={"kernels": False})


def _with_fp8_cache(model: Model, probe: Probe) -> Model:
    """Raises if the model does not survive the rounding, as one with very large keys does not."""
    spec = model.cache_spec.in_fp8(devices.fp8_dtype(model.device))
    model = replace(model, cache_spec=spec)
    try:
        probe.check(model)
    except MismatchError as error:
        raise MismatchError(f"with --kv-cache-dtype fp8, {error}") from error
    return model


def _choose_dtype(checkpoint: Checkpoint, device: torch.device, dtype_name: str) -> torch.dtype:
    if dtype_name != "auto":
        dtype: torch.dtype = getattr(torch, dtype_name)
        return dtype
    return torch.float32 if device.type == "cpu" else checkpoint.stored_dtype()


def _cpu_kernels(dtype: torch.dtype) -> Kernels | None:
    """Returns the CPU kernels, or says why they cannot be used and returns None."""
    if dtype != torch.float32:
        logger.warning(
            "The CPU kernels compute in float32, so %s runs on torch, more slowly.", dtype
        )
        return None
    if distributed.size() > 1:
        logger.warning("The CPU kernels are not sharded, so each rank runs on torch, more slowly.")
        return None
    return load_kernels()


def _load_on_cpu_kernels(
    checkpoint: Checkpoint,
    kernels: Kernels,
    context: int,
    taps: Taps | None,
    *,
    fuse: bool,
    quantise: bool,
) -> Model:
    """Tries int8 weights, then the fused decoder, then transformers' code, until one passes."""
    device = torch.device("cpu")
    fast_paths: FastPaths = {"kernels": True}

    def build(*, fuse: bool, quantise: bool) -> tuple[Model, Probe]:
        # Packing replaces the module's layers, so each attempt reads the weights again.
        module = _read_exact_weights(checkpoint, device)
        widen_small_tensors(module)
        # Packing copies the matrices, and the kernels use the other tensors where they lie.
        weights.copy_out_of_files(_vectors_and_embeddings(module))
        if taps:
            taps.attach(module)
        with widened_on_use(module):
            probe = Probe(module, device, context)
        packer = Packer(kernels, checkpoint.name, checkpoint.weight_files, quantise=quantise)
        model = cpu_fast_paths.install_fast_paths(module, probe, packer, fuse=fuse)
        fast_paths.update(model.fast_paths)
        if not model.fused:
            # The layers that have no kernel are still in the module.
            weights.copy_out_of_files(_tensors(module))
        return model, probe

    if quantise:
        model, probe = build(fuse=fuse, quantise=True)
        check = partial(probe.check, model, tolerance=_INT8_TOLERANCE)
        fallback = f"{checkpoint.name} is too inexact in 8 bits, so it drafts unquantised"
        if check_fast_path(fast_paths, "int8", check, fallback=fallback):
            if model.fused:
                fast_paths["fused"] = True
            return replace(model, fast_paths=fast_paths)

    model, probe = build(fuse=fuse, quantise=False)
    if model.fused:
        check = partial(probe.check, model)
        if check_fast_path(fast_paths, "fused", check, fallback=f"{checkpoint.name} runs unfused"):
            return replace(model, fast_paths=fast_paths)
        model, probe = build(fuse=False, quantise=False)

    probe.check(model)
    return replace(model, fast_paths=fast_paths)


def _weights_to_share(module: Any, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Returns the embedding and the output head, unless quantised, so that a head need not copy them."""
    layers = {
        "embed_tokens.weight": module.get_input_embeddings(),
        "lm_head.weight": module.get_output_embeddings(),
    }
    found = {name: getattr(layer, "weight", None) for name, layer in layers.items()}
    return {
        name: weight.data
        for name, weight in found.items()
        if isinstance(weight, torch.Tensor) and weight.dtype == dtype
    }


def _tensors(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def _vectors_and_embeddings(module: nn.Module) -> list[torch.Tensor]:
    vectors = [tensor for tensor in _tensors(module) if tensor.ndim < 2]
    return vectors + [layer.weight for layer in module.modules() if isinstance(layer, nn.Embedding)]


def _read_exact_weights(checkpoint: Checkpoint, device: torch.device) -> Any:
    """Returns the stock model with no weight rounded, and as few as possible widened."""
    dtype = checkpoint.stored_dtype()
    module = _widen(checkpoint, _read_weights(checkpoint, dtype, device))
    if dtype == torch.float32:
        return module
    rounded = [tensor for tensor in checkpoint.stored_tensors if tensor.dtype != dtype]
    if weights.restore_in_float32(module, rounded, checkpoint.key_mapping):
        return module
    logger.warning(
        "%s mixes data types within a layer, so it is held in float32, and runs more slowly.",
        checkpoint.name,
    )
    return _widen(checkpoint, _read_weights(checkpoint, torch.float32, device))


def _widen(checkpoint: Checkpoint, module: Any, dtype: torch.dtype | None = None) -> Any:
    """Unpacks any 4-bit weights of a model on a CPU, which has no kernel for them."""
    if formats.quantization_config(checkpoint.config) and not formats.is_fp8(checkpoint.config):
        layers.widen(module, dtype)
        size = sum(tensor.nbytes for tensor in map(local, module.parameters())) / 2**30
        logger.info(
            "%s takes %.1f GiB: only a GPU keeps 4-bit weights packed.", checkpoint.name, size
        )
    return module


def _read_weights(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Any:
    """Returns the stock transformers model, or under tensor parallelism this rank's shard of it."""
    logger.info("Loading %s", checkpoint.name)
    # This downloads the weights.
    use_safetensors = checkpoint.weight_files[0].suffix == ".safetensors"
    config = _for_inference(quantizer.config_for_loading(checkpoint.config))
    try:
        with checkpoint.folder_without_adapter() as folder, weights.allocated_separately():
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                folder,
                config=config,
                key_mapping=checkpoint.key_mapping,
                dtype=dtype,
                attn_implementation="eager",
                use_safetensors=use_safetensors,
                trust_remote_code=checkpoint.trust_remote_code,
                output_loading_info=True,
                **_placement_arguments(config, device),
            )
    except (ImportError, OSError, RuntimeError, SafetensorError, ValueError) as error:
        raise StartupError(f"{checkpoint.name} does not load: {error}") from error
    module, report = loaded
    # transformers has filled any missing weights with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise StartupError(f"{checkpoint.name} lacks {len(missing)} weights, such as {missing[0]}")
    if unused := sorted(
        key for key in report["unexpected_keys"] if not checkpoint.is_tower_key(key)
    ):
        logger.warning(
            "%s has %d weights that its configuration does not use, such as %s.",
            checkpoint.name,
            len(unused),
            unused[0],
        )
    return module.eval().requires_grad_(False)


def _for_inference(config: Any) -> Any:
    """Returns a copy of the configuration without the settings that training may have left in it."""
    config = copy.deepcopy(config)
    for section in (config, config.get_text_config()):
        for name, value in _INFERENCE_SETTINGS.items():
            if hasattr(section, name):
                setattr(section, name, value)
    return config


def _placement_arguments(config: Any, device: torch.device) -> dict[str, Any]:
    """Returns the arguments that tell `from_pretrained` where the weights go."""
    if distributed.size() > 1:
        return {"distributed_config": plan_sharding(config, distributed.size())}
    return {} if device.type == "cpu" else {"device_map": {"": device}}
