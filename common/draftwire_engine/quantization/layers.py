"""The layers of a transformers model that hold quantised weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from transformers.integrations.moe import ExpertsInterface

from draftwire_engine.quantization.weight import Format, Weight, linear

# The weights of a module of experts, in the order in which they are applied.
EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")
# The name under which transformers knows `apply_experts`.
REFERENCE_EXPERTS = "draftwire_reference"


class QuantizedLinear(nn.Linear):
    """A linear layer that keeps its weight as stored. transformers shards it like any other."""

    def __init__(self, stock: nn.Linear) -> None:
        super().__init__(stock.in_features, stock.out_features, bias=False, device="meta")
        self.bias = stock.bias
        # A fast path replaces this.
        self.product: Callable[[torch.Tensor, Weight], torch.Tensor] = linear

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        output = self.product(hidden.reshape(-1, hidden.shape[-1]), Weight.of(self))
        return output.view(*hidden.shape[:-1], output.shape[-1])


def count_fp8_weights(module: nn.Module) -> int:
    """Returns how many of the module's weights are held in FP8."""
    return sum(
        parameter.numel()
        for parameter in module.parameters()
        if parameter.is_floating_point() and parameter.itemsize == 1
    )


def is_experts(layer: nn.Module) -> bool:
    """Says whether `layer` is a module of experts whose implementation transformers lets us choose."""
    return hasattr(layer, "has_gate") and hasattr(layer, "is_transposed")


def is_gated_experts(layer: Any) -> bool:
    """Says whether `apply_experts` computes what `layer` does."""
    return is_experts(layer) and layer.has_gate and not layer.has_post_expert_norm


def choose_experts_implementation(layers: Iterable[Any], name: str) -> None:
    for layer in layers:
        layer.config._experts_implementation = name


def apply_experts(
    layer: Any,
    hidden: torch.Tensor,  # [rows, hidden_size]
    top_k_index: torch.Tensor,  # [rows, top_k]
    top_k_weights: torch.Tensor,  # [rows, top_k]
) -> torch.Tensor:
    """Applies a mixture's experts one at a time, in any format. It waits for the device."""
    gate_up, down = (Weight.of(layer, name) for name in EXPERT_WEIGHTS)
    output = torch.zeros_like(hidden, dtype=torch.float32)
    # Where the experts are dealt out among ranks, an index past this rank's last is another rank's.
    for expert in top_k_index[top_k_index < len(down.values)].unique().tolist():
        rows, choices = torch.where(top_k_index == expert)
        gated = layer._apply_gate(linear(hidden[rows], gate_up.expert(expert)))
        routed = linear(gated, down.expert(expert)).float() * top_k_weights[rows, choices, None]
        output.index_add_(0, rows, routed)
    return output.to(hidden.dtype)


ExpertsInterface.register(REFERENCE_EXPERTS, apply_experts)


def widen(module: Any, dtype: torch.dtype | None = None) -> None:
    """Replaces the model's quantised weights with plain ones, for a device with no kernel for them.

    By default each gets the narrowest type that holds its values exactly.
    """
    for name, layer in list(module.named_modules()):
        if isinstance(layer, QuantizedLinear):
            plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            _widened(Weight.of(layer), dtype).assign_to(layer)
            # Tensor parallelism has wrapped a sharded layer, which must therefore stay.
            if "forward" not in vars(layer):
                Weight.of(layer).assign_to(plain)
                module.set_submodule(name, plain)
        elif is_gated_experts(layer):
            for weight_name in EXPERT_WEIGHTS:
                _widened(Weight.of(layer, weight_name), dtype).assign_to(layer, weight_name)
    module.hf_quantizer.remove_quantization_config(module)


def _widened(weight: Weight, dtype: torch.dtype | None) -> Weight:
    if weight.format is Format.PLAIN:
        return weight
    dtype = dtype or (torch.bfloat16 if weight.format is Format.MXFP4 else torch.float32)
    if weight.values.ndim == 2:
        return Weight(weight.dequantize(dtype), weight.bias)
    # One expert at a time, since the intermediate values are several times the result's size.
    experts = range(len(weight.values))
    return Weight(torch.stack([weight.expert(e).dequantize(dtype) for e in experts]), weight.bias)
