"""The cache specification: what each layer of a model keeps between forward passes.

A layer is known by its index, which is transformers' `layer_idx`. To add a kind of cache, add its
spec to `LayerCacheSpec`, have `Probe` record it, and have `KVCache` allocate and move it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import torch

from draftwire_engine.cache.blocks import BLOCK_SLOTS


@dataclass(frozen=True)
class PagedKVSpec:
    """A layer that keeps a key and a value for each token, in paged blocks.

    Under tensor parallelism the head counts are those of one rank.
    """

    # The query heads that read this cache. Kernels tile their work by them.
    num_heads: int
    num_kv_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    # How many of the latest positions the layer reads, or 0 for all. Older blocks stay allocated.
    sliding_window: int = 0

    @property
    def block_bytes(self) -> int:
        """The bytes that this layer keeps for one block of tokens."""
        elements_per_token = self.num_kv_heads * (self.key_dim + self.value_dim)
        return BLOCK_SLOTS * elements_per_token * self.dtype.itemsize


# Every kind of cache that a layer can declare.
LayerCacheSpec: TypeAlias = PagedKVSpec


@dataclass(frozen=True)
class CacheSpec:
    """What a whole model keeps. A layer that keeps nothing has no entry in `layers`."""

    layers: Mapping[int, LayerCacheSpec]
    # Whether a block's keys lie in memory as [key_dim, BLOCK_SLOTS]. The CPU kernel then gets a
    # vector of scores with no horizontal sum. The Triton kernels need [BLOCK_SLOTS, key_dim].
    transposed_keys: bool = True

    @property
    def block_bytes(self) -> int:
        """The bytes that all layers together keep for one block of tokens."""
        return sum(layer.block_bytes for layer in self.layers.values())

    @property
    def first_layer(self) -> LayerCacheSpec:
        return self.layers[min(self.layers)]
