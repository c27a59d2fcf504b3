"""The tensors of the paged cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from draftwire_engine.cache.blocks import BLOCK_SLOTS
from draftwire_engine.devices import pinned_for
from draftwire_engine.memory import huge_pages


@dataclass(frozen=True)
class CacheShape:
    layers: int
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    transposed_keys: bool = (
        True  # in memory, so that a CPU's vector of scores needs no horizontal sum
    )

    @property
    def block_bytes(self) -> int:
        slot = self.layers * self.kv_heads * (self.key_dim + self.value_dim)
        return slot * BLOCK_SLOTS * self.dtype.itemsize


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return huge_pages(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
    return torch.zeros(shape, dtype=dtype, device=device)


Move = tuple[int, int]
"""From one place to another. A place is block * BLOCK_SLOTS + the slot in that block."""


def moves_for(blocks: Sequence[int], trunk: int, path: Sequence[int]) -> list[Move]:
    """What brings a path through a tree into consecutive slots."""

    def place(node: int) -> int:
        block, slot = divmod(trunk + node, BLOCK_SLOTS)
        return blocks[block] * BLOCK_SLOTS + slot

    return [(place(node), place(depth)) for depth, node in enumerate(path) if node != depth]


class KVCache:
    """`keys` and `values` are [layers, blocks, kv_heads, BLOCK_SLOTS, dim]."""

    def __init__(self, shape: CacheShape, block_count: int, device: torch.device) -> None:
        outer = (shape.layers, block_count, shape.kv_heads)
        self.block_count = block_count
        if shape.transposed_keys:
            self.keys = _zeros((*outer, shape.key_dim, BLOCK_SLOTS), shape.dtype, device).mT
        else:
            self.keys = _zeros((*outer, BLOCK_SLOTS, shape.key_dim), shape.dtype, device)
        self.values = _zeros((*outer, BLOCK_SLOTS, shape.value_dim), shape.dtype, device)

    def move(self, moves: Sequence[Move]) -> None:
        if not moves:
            return
        device = self.keys.device
        places = pinned_for(device, torch.tensor(moves).T).to(device, non_blocking=True)
        (from_block, to_block), (from_slot, to_slot) = places // BLOCK_SLOTS, places % BLOCK_SLOTS
        for tensor in (self.keys, self.values):
            tensor[:, to_block, :, to_slot] = tensor[:, from_block, :, from_slot]
