"""Gives Llama 4's mixture of experts the form that the other families' mixtures have.

The stock module runs every expert on every row, and zeroes the inputs of those that were not chosen.
In the standard form only the chosen experts run, and each device's kernels for experts apply.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers.integrations.moe import use_experts_implementation

from draftwire_engine import families
from draftwire_engine.quantization.layers import EXPERT_WEIGHTS, apply_experts
from draftwire_engine.quantization.weight import local


def standardise_mixtures(module: nn.Module) -> None:
    """Replaces each of Llama 4's mixtures in `module`. The weights are shared, and not copied."""
    for name, layer in list(module.named_modules()):
        if families.replaceable_kind(layer) == families.INPUT_SCALED_MOE:
            module.set_submodule(name, InputScaledMoE(layer))


@use_experts_implementation(is_transposed=True)
class _Experts(nn.Module):
    """This rank's share of the stock experts, behind transformers' standard interface."""

    def __init__(self, config: Any, stock: Any) -> None:
        super().__init__()
        self.act_fn = stock.act_fn
        for name in EXPERT_WEIGHTS:
            setattr(self, name, nn.Parameter(local(getattr(stock, name)), requires_grad=False))

    forward = apply_experts


class InputScaledMoE(nn.Module):
    """A mixture whose routing weights scale an expert's input, and not its output."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.router = stock.router
        self.shared_expert = stock.shared_expert
        self.experts = _Experts(stock.shared_expert.config, stock.experts)
        # Under tensor parallelism each rank has a slice of every expert.
        self._is_sharded = local(stock.experts.down_proj) is not stock.experts.down_proj

    def forward(self, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the output as [rows, hidden_size], and the router's logits."""
        hidden = hidden.flatten(0, -2)
        scores, logits = self.router(hidden)  # [rows, experts]
        chosen = logits.topk(self.router.top_k).indices  # [rows, top_k]
        # Each route has its own input, so it goes to the experts as a row with one choice.
        inputs = hidden[:, None] * scores.gather(1, chosen)[..., None]
        routes = chosen.reshape(-1, 1)
        routed = self.experts(inputs.flatten(0, 1), routes, hidden.new_ones(routes.shape))
        routed = routed.view(inputs.shape).sum(1)
        if self._is_sharded:
            dist.all_reduce(routed)
        return self.shared_expert(hidden) + routed, logits
