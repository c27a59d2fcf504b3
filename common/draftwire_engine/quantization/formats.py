"""Decides from a configuration alone whether its quantised format can be served, and on what."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from draftwire_engine import devices

# MI300, whose FP8 type is e4m3fnuz and not the e4m3fn that checkpoints store.
FNUZ_GPU = "gfx942"
_AMD_WITH_FP8 = (FNUZ_GPU, "gfx950", "gfx1200", "gfx1201")
_FIRST_NVIDIA_SM_WITH_FP8 = 89
_COMPRESSED_TENSORS = "compressed-tensors"
# These orders give each input its own group number, and the others leave groups contiguous.
_ACTIVATION_ORDERS = (True, "group", "dynamic")


def quantization_config(config: Any) -> dict[str, Any]:
    """Returns a copy of the model's quantization settings, which is empty if it is not quantised."""
    return dict(getattr(config, "quantization_config", None) or {})


def _schemes(config: Any) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Returns how each group of a compressed-tensors model's layers rounds weights and inputs."""
    groups = quantization_config(config).get("config_groups") or {"": {}}
    return [
        (group.get("weights") or {}, group.get("input_activations") or {})
        for group in groups.values()
    ]


def _number_type(scheme: dict[str, Any]) -> str:
    return f"{scheme.get('type')}{scheme.get('num_bits')}"


def is_fp8(config: Any) -> bool:
    """Says whether any of the model's weights are FP8."""
    if quantization_config(config).get("quant_method") == "fp8":
        return True
    return any(_number_type(weights) == "float8" for weights, _ in _schemes(config))


def block_shape(config: Any) -> Sequence[int] | None:
    """Returns the outputs and inputs that share a scale, for FP8 in blocks."""
    stated = [quantization_config(config).get("weight_block_size")]
    stated += [weights.get("block_structure") for weights, _ in _schemes(config)]
    return next(filter(None, stated), None)


def unsupported_format_reason(config: Any) -> str | None:
    """Returns why no device can run the checkpoint's quantised format, or None."""
    quantization = quantization_config(config)
    method = quantization.get("quant_method", "unnamed")
    if not quantization:
        return None
    if config.model_type == "llama4_text":
        return f"its weights are quantised ({method}), which Llama 4's experts cannot be"
    if method in ("fp8", "mxfp4"):
        return None
    if method != _COMPRESSED_TENSORS:
        return (
            f"its weights are quantised ({method}), and only FP8, MXFP4 and compressed-tensors' "
            "int4 are implemented"
        )
    if quantization.get("kv_cache_scheme"):
        return "its compressed-tensors format quantises the KV cache"
    if quantization.get("transform_config"):
        return "its compressed-tensors format rotates weights and activations (transform_config)"
    if (quantization.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "its compressed-tensors weights are stored sparse"
    reasons = (_unsupported_scheme_reason(*scheme) for scheme in _schemes(config))
    return next(filter(None, reasons), None)


def _unsupported_scheme_reason(weights: dict[str, Any], inputs: dict[str, Any]) -> str | None:
    kind = _number_type(weights)
    strategy = weights.get("strategy")
    if kind == "float8":
        if strategy not in ("channel", "tensor", "block"):
            return f"its compressed-tensors FP8 has scales by {strategy}"
        if _number_type(inputs) != "float8":
            return (
                "its compressed-tensors FP8 is for weights only, and the kernels round inputs too"
            )
        return None
    if kind != "int4":
        return f"its compressed-tensors weights are {kind}, and only FP8 and int4 are implemented"
    if strategy not in ("group", "channel"):
        return f"its compressed-tensors int4 has scales by {strategy}"
    if inputs:
        return f"its compressed-tensors int4 rounds the inputs to {_number_type(inputs)}"
    if weights.get("actorder") in _ACTIVATION_ORDERS:
        return "its compressed-tensors int4 is grouped in activation order (actorder)"
    return None


def has_fp8_arithmetic(architecture: str) -> bool:
    if architecture.startswith("sm_"):
        return int(architecture.removeprefix("sm_")) >= _FIRST_NVIDIA_SM_WITH_FP8
    return architecture in _AMD_WITH_FP8


def unsupported_device_reason(config: Any, device: torch.device) -> str | None:
    """Returns why the device cannot run the checkpoint's format, or None."""
    name = devices.architecture(device)
    if is_fp8(config) and not has_fp8_arithmetic(name):
        method = quantization_config(config)["quant_method"]
        return f"its weights are FP8 ({method}), and {name} has no FP8 arithmetic"
    return None
