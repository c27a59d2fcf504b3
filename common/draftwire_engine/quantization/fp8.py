"""FP8 checkpoints, whose weights must stay 8-bit in memory.

Where transformers' quantizers cannot run FP8, they widen the weights to 16 bits, which doubles the
memory. The engine refuses such a model instead.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn
from transformers.utils.import_utils import is_compressed_tensors_available

from draftwire_engine import devices

# MI300, whose FP8 type is e4m3fnuz and not the e4m3fn that checkpoints store.
_FNUZ_GPU = "gfx942"
_AMD_WITH_FP8 = (_FNUZ_GPU, "gfx950", "gfx1200", "gfx1201")
_FIRST_NVIDIA_SM_WITH_FP8 = 89
# The bits of e4m3fn's negative zero, read as int8.
_NEGATIVE_ZERO = -128


def quantization_config(config: Any) -> dict[str, Any]:
    """Returns a copy of the model's quantization settings, which is empty if it is not quantised."""
    return dict(getattr(config, "quantization_config", None) or {})


def unsupported_format_reason(config: Any) -> str | None:
    """Returns why no device can run the checkpoint's quantised format, or None."""
    quantization = quantization_config(config)
    method = quantization.get("quant_method", "unnamed")
    if not quantization or method == "fp8":
        return None
    if method != "compressed-tensors":
        return f"its weights are quantised ({method}), and only FP8 is implemented"
    if quantization.get("kv_cache_scheme"):
        return "its compressed-tensors format quantises the KV cache"
    text = config.get_text_config()
    if getattr(text, "num_experts", 0) or getattr(text, "num_local_experts", 0):
        return "transformers would widen its compressed-tensors experts"
    for group in (quantization.get("config_groups") or {"": {}}).values():
        weights = group.get("weights") or {}
        inputs = group.get("input_activations") or {}
        kind = f"{weights.get('type')}{weights.get('num_bits')}"
        if kind != "float8":
            return f"its compressed-tensors weights are {kind}, and only FP8 is implemented"
        if weights.get("strategy") not in ("channel", "tensor"):
            return f"its compressed-tensors FP8 has scales by {weights.get('strategy')}"
        if (inputs.get("type"), inputs.get("num_bits")) != ("float", 8):
            return (
                "its compressed-tensors FP8 is for weights only, and the kernels round inputs too"
            )
    return None


def _has_fp8_arithmetic(architecture: str) -> bool:
    if architecture.startswith("sm_"):
        return int(architecture.removeprefix("sm_")) >= _FIRST_NVIDIA_SM_WITH_FP8
    return architecture in _AMD_WITH_FP8


def unsupported_device_reason(config: Any, device: torch.device, ranks: int) -> str | None:
    """Returns why `ranks` such devices cannot keep the checkpoint's weights in FP8, or None."""
    method = quantization_config(config).get("quant_method")
    if not method:
        return None
    name = devices.architecture(device)
    if not _has_fp8_arithmetic(name):
        return f"its weights are FP8 ({method}), and {name} has no FP8 arithmetic"
    if method == "fp8":
        from transformers.integrations import finegrained_fp8

        try:
            finegrained_fp8.load_finegrained_fp8_kernel()
        except Exception as error:  # The kernel comes from the hub, which can fail in any way.
            return f"transformers' fine-grained FP8 kernels are not available: {error}"
    elif not is_compressed_tensors_available():
        return "compressed-tensors is not installed; it is Draftwire's fp8 extra"
    elif ranks > 1:
        return "transformers does not shard compressed-tensors FP8; use --tensor-parallel 1"
    return None


def config_for_loading(config: Any) -> Any:
    """Returns a copy of the configuration that asks transformers to keep FP8 weights as they are."""
    config = copy.deepcopy(config)
    if quantization := quantization_config(config):
        if quantization["quant_method"] != "fp8":
            quantization["use_optimized_inference"] = True
        quantization["dequantize"] = False
        config.quantization_config = quantization
    return config


def count_fp8_weights(module: nn.Module) -> int:
    """Returns how many of the module's weights are held in 8 bits."""
    return sum(
        parameter.numel()
        for parameter in module.parameters()
        if parameter.is_floating_point() and parameter.itemsize == 1
    )


class FnuzLinear(nn.Module):
    """A compressed-tensors FP8 linear layer for MI300, with its weights relabelled as e4m3fnuz.

    That type gives the same bits half the value, so the scales are doubled. It reads negative zero
    as NaN, so those weights become zero.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        bits = layer.weight.data.view(torch.int8)
        bits.masked_fill_(bits == _NEGATIVE_ZERO, 0)
        self.weight = nn.Parameter(bits.view(torch.float8_e4m3fnuz), requires_grad=False)
        self.scales = 2 * layer.weight_scale.data.float()
        self.bias = layer.bias

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        rows = hidden.flatten(0, -2).float()  # [rows, inputs]
        largest = torch.finfo(self.weight.dtype).max
        scales = rows.abs().amax(-1, keepdim=True).clamp(min=1e-12) / largest
        narrow = (rows / scales).clamp(-largest, largest).to(self.weight.dtype)
        output = torch._scaled_mm(
            narrow, self.weight.T, scales, self.scales, self.bias, out_dtype=hidden.dtype
        )
        return output.view(*hidden.shape[:-1], -1)


def adapt_to_device(module: nn.Module, device: torch.device) -> None:
    """On MI300, replaces the FP8 layers that transformers loaded with `FnuzLinear`."""
    if devices.architecture(device) == _FNUZ_GPU:
        for name, layer in list(module.named_modules()):
            if type(layer).__name__ == "CompressedTensorsFP8Linear":
                module.set_submodule(name, FnuzLinear(layer))
