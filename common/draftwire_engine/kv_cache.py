"""The tensors of the paged cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from draftwire_engine.blocks import BLOCK_SLOTS
from draftwire_engine.cpu.memory import huge_pages


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype

    @property
    def block_bytes(self) -> int:
        slot = self.layers * self.kv_heads * (self.key_dim + self.value_dim)
        return slot * BLOCK_SLOTS * self.dtype.itemsize


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return huge_pages(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
    return torch.zeros(shape, dtype=dtype, device=device)


class KVCache:
    """`keys` and `values` are [layers, blocks, kv_heads, BLOCK_SLOTS, dim].

    In memory a block's keys are transposed, so that a vector of scores needs no horizontal sum.
    """

    def __init__(self, shape: CacheShape, block_count: int, device: torch.device) -> None:
        outer = (shape.layers, block_count, shape.kv_heads)
        self.block_count = block_count
        self.keys = _zeros((*outer, shape.key_dim, BLOCK_SLOTS), shape.dtype, device).mT
        self.values = _zeros((*outer, BLOCK_SLOTS, shape.value_dim), shape.dtype, device)

    def keep_path(self, blocks: Sequence[int], trunk: int, path: Sequence[int]) -> None:
        """Moves the accepted nodes of a tree up behind the trunk, into consecutive slots."""
        for depth, node in enumerate(path):
            if node == depth:
                continue
            source, source_slot = divmod(trunk + node, BLOCK_SLOTS)
            target, target_slot = divmod(trunk + depth, BLOCK_SLOTS)
            for tensor in (self.keys, self.values):
                tensor[:, blocks[target], :, target_slot] = tensor[
                    :, blocks[source], :, source_slot
                ]
