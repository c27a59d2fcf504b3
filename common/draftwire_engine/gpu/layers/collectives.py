"""Joins the tensor-parallel ranks' parts of a product. With one rank, each function does nothing."""

from __future__ import annotations

import functools

import torch
import torch.distributed as dist
import torch.nn.functional as F

from draftwire_engine import distributed


def is_first_rank() -> bool:
    return distributed.size() == 1 or dist.get_rank() == 0


def _all_gather(part: torch.Tensor) -> torch.Tensor:
    """Returns every rank's part, [ranks, rows, columns]."""
    rows, columns = part.shape
    parts = part.new_empty(distributed.size() * rows, columns)
    dist.all_gather_single(parts, part)
    return parts.view(distributed.size(), rows, columns)


def add_up(part: torch.Tensor, *, invariant: bool) -> torch.Tensor:
    """Returns the sum of the ranks' parts. It may overwrite `part`.

    RCCL adds in an order that depends on the message's size. That cannot change a sum of two, but
    for more ranks an `invariant` sum gathers the parts and adds them in the order of the ranks.
    """
    if invariant and distributed.size() > 2:
        return functools.reduce(torch.add, _all_gather(part).unbind())
    if distributed.size() > 1:
        dist.all_reduce(part)
    return part


def join_columns(part: torch.Tensor, columns: int) -> torch.Tensor:
    """Returns [rows, columns] from the ranks' shares of the columns, of which the last may be short."""
    if distributed.size() == 1 or part.shape[1] == columns:
        return part
    if not len(part):
        return part.new_empty(0, columns)
    if padding := -(-columns // distributed.size()) - part.shape[1]:
        part = F.pad(part, (0, padding))
    return torch.cat(_all_gather(part).unbind(), dim=1)[:, :columns].contiguous()
