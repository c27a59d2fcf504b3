"""Replacements for transformers' modules, which compute the same on the CPU kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import nn

from draftwire_engine.cpu.library import Kernels
from draftwire_engine.cpu.matrix import Matrix


class PackedLinear(nn.Module):
    """Applies packed matrices in turn: one for a linear layer, a gated and a plain one for an MLP.

    An activation that the kernel does not have comes between two matrices, as a function.
    """

    def __init__(self, *matrices: Matrix | Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.matrices = matrices
        # Some model code casts its input to `weight.dtype`.
        self.weight = torch.empty(0)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for matrix in self.matrices:
            x = matrix(x)
        return x


class Experts(nn.Module):
    """The gated MLPs of a mixture of experts. It reads only the experts that some row is routed to."""

    def __init__(self, experts: Sequence[PackedLinear]) -> None:
        super().__init__()
        self.experts = nn.ModuleList(experts)

    def forward(
        self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> torch.Tensor:
        """Takes `x` as [rows, hidden_size], and the routing as [rows, experts per token]."""
        y = torch.zeros_like(x)
        for expert in topk_ids.unique().tolist():
            rows, choices = torch.where(topk_ids == expert)
            y.index_add_(0, rows, self.experts[expert](x[rows]) * topk_weights[rows, choices, None])
        return y


class RMSNorm(nn.Module):
    """Llama's RMSNorm over the last dimension, in float32."""

    def __init__(self, kernels: Kernels, weight: torch.Tensor, epsilon: float) -> None:
        super().__init__()
        self.kernel = kernels.rms_norm
        self.weight = weight.detach()
        self.epsilon = epsilon

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.contiguous()
        y = torch.empty_like(x)
        width = x.shape[-1]
        rows = x.numel() // width
        weight = self.weight.data_ptr()
        threads = torch.get_num_threads()
        self.kernel(x.data_ptr(), weight, rows, width, self.epsilon, y.data_ptr(), threads)
        return y


class Embedding(nn.Module):
    """An embedding that keeps its table as stored, and widens the rows that are looked up."""

    def __init__(self, table: torch.Tensor, scale: float = 1.0) -> None:
        super().__init__()
        self.table = table
        self.scale = scale
        self.weight = torch.empty(0)

    def forward(self, token_ids: torch.Tensor) -> torch.Tensor:
        return self.table[token_ids].float() * self.scale
