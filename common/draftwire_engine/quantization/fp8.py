"""FP8 checkpoints. transformers' quantizers widen them where they cannot run; here that is refused."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn
from transformers.utils.import_utils import is_compressed_tensors_available

from draftwire_engine import devices

_FNUZ_GPU = "gfx942"
_AMD_WITH_FP8 = (_FNUZ_GPU, "gfx950", "gfx1200", "gfx1201")
_NEGATIVE_ZERO = -128


def stated(config: Any) -> dict[str, Any]:
    return dict(getattr(config, "quantization_config", None) or {})


def format_objection(config: Any) -> str | None:
    """From the configuration alone."""
    method = (quantization := stated(config)).get("quant_method", "unnamed")
    if not quantization or method == "fp8":
        return None
    if method != "compressed-tensors":
        return f"its weights are quantised ({method}), and only FP8 is implemented"
    if quantization.get("kv_cache_scheme"):
        return "its compressed-tensors format quantises the KV cache"
    if any(
        getattr(config.get_text_config(), name, 0) for name in ("num_experts", "num_local_experts")
    ):
        return "transformers would widen its compressed-tensors experts"
    for group in (quantization.get("config_groups") or {"": {}}).values():
        weights, inputs = (group.get(name) or {} for name in ("weights", "input_activations"))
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


def device_objection(config: Any, device: torch.device, ranks: int) -> str | None:
    if not (method := stated(config).get("quant_method")):
        return None
    name = devices.architecture(device)
    if not (name in _AMD_WITH_FP8 or (name.startswith("sm_") and int(name[3:]) >= 89)):
        return f"its weights are FP8 ({method}), and {name} has no FP8 arithmetic"
    if method == "fp8":
        from transformers.integrations import finegrained_fp8

        try:
            finegrained_fp8.load_finegrained_fp8_kernel()
        except Exception as error:  # it comes from the hub
            return f"transformers' fine-grained FP8 kernels are not available: {error}"
    elif not is_compressed_tensors_available():
        return "compressed-tensors is not installed; it is Draftwire's fp8 extra"
    elif ranks > 1:
        return "transformers does not shard compressed-tensors FP8; use --tensor-parallel 1"
    return None


def config_for_loading(config: Any) -> Any:
    config = copy.deepcopy(config)
    if quantization := stated(config):
        optimised = (
            {"use_optimized_inference": True} if quantization["quant_method"] != "fp8" else {}
        )
        config.quantization_config = quantization | optimised | {"dequantize": False}
    return config


def narrow_weights(module: nn.Module) -> int:
    return sum(
        own.numel() for own in module.parameters() if own.is_floating_point() and own.itemsize == 1
    )


class FnuzLinear(nn.Module):
    """MI300's FP8 gives the same bits half the value, and reads negative zero as NaN."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        bits = layer.weight.data.view(torch.int8)
        bits.masked_fill_(bits == _NEGATIVE_ZERO, 0)
        self.weight = nn.Parameter(bits.view(torch.float8_e4m3fnuz), requires_grad=False)
        self.scales, self.bias = 2 * layer.weight_scale.data.float(), layer.bias

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        rows, largest = hidden.flatten(0, -2).float(), torch.finfo(self.weight.dtype).max
        scales = rows.abs().amax(-1, keepdim=True).clamp(min=1e-12) / largest
        narrow = (rows / scales).clamp(-largest, largest).to(self.weight.dtype)
        output = torch._scaled_mm(
            narrow, self.weight.T, scales, self.scales, self.bias, out_dtype=hidden.dtype
        )
        return output.view(*hidden.shape[:-1], -1)


def adapt_to(module: nn.Module, device: torch.device) -> None:
    if devices.architecture(device) == _FNUZ_GPU:
        for name, layer in list(module.named_modules()):
            if type(layer).__name__ == "CompressedTensorsFP8Linear":
                module.set_submodule(name, FnuzLinear(layer))
