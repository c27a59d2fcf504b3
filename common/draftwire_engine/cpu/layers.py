"""Stand-ins for a model's leaf modules that call the kernels."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from draftwire_engine.cpu.library import Kernels
from draftwire_engine.cpu.matrix import Matrix


class PackedLinear(nn.Module):
    """Matrices applied in turn: one for a linear layer, a gated and a plain one for an MLP."""

    def __init__(self, *matrices: Matrix) -> None:
        super().__init__()
        self.matrices = matrices
        self.weight = torch.empty(0)  # some model code casts its input to `weight.dtype`

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for matrix in self.matrices:
            x = matrix(x)
        return x


class Experts(nn.Module):
    """A mixture's gated MLPs. Only the experts that a row chose are read."""

    def __init__(self, experts: Sequence[PackedLinear]) -> None:
        super().__init__()
        self.experts = nn.ModuleList(experts)

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """`x` is [rows, width]; `chosen` and `weights` are [rows, experts a row]."""
        y = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows, ranks = torch.where(chosen == expert)
            y.index_add_(0, rows, self.experts[expert](x[rows]) * weights[rows, ranks, None])
        return y


class RMSNorm(nn.Module):
    def __init__(self, kernels: Kernels, weight: torch.Tensor, epsilon: float) -> None:
        super().__init__()
        self.kernel, self.weight, self.epsilon = kernels.rms_norm, weight.detach(), epsilon

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.contiguous()
        y = torch.empty_like(x)
        width, threads = x.shape[-1], torch.get_num_threads()
        weight, rows = self.weight.data_ptr(), x.numel() // width
        self.kernel(x.data_ptr(), weight, rows, width, self.epsilon, y.data_ptr(), threads)
        return y


class Embedding(nn.Module):
    """Keeps the table in its stored width, and widens the rows that are looked up."""

    def __init__(self, table: torch.Tensor, scale: float = 1.0) -> None:
        super().__init__()
        self.table, self.scale = table, scale
        self.weight = torch.empty(0)

    def forward(self, token_ids: torch.Tensor) -> torch.Tensor:
        return self.table[token_ids].float() * self.scale
