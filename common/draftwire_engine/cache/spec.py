"""The cache specification: what each layer of a model keeps between forward passes.

A layer is known by its index, which is transformers' `layer_idx`. To add a kind of cache, give
`CacheSpec` an entry for it, have `Probe` record it, and have `KVCache` allocate and move it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self, TypeAlias, TypeVar

import torch

from draftwire_accept.ragged import Ints
from draftwire_engine.cache.blocks import BLOCK_SLOTS
from draftwire_engine.cache.states import StateSpec

Positions = TypeVar("Positions", int, Ints, torch.Tensor)


def first_visible(position: Positions, sliding_window: int, chunk_size: int) -> Positions:
    """Returns the oldest position that a query at `position` attends to.

    A layer has a sliding window, or chunks, or neither.
    """
    if sliding_window:
        return (position + 1 - sliding_window) * (position >= sliding_window)
    if chunk_size:
        return position - position % chunk_size
    return position * 0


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
    # How many of the latest positions the layer reads, or 0 for all.
    sliding_window: int = 0
    # If not 0, positions are cut into chunks of this size, and a query reads only its own chunk.
    chunk_size: int = 0
    # Whether a value is its key's first `value_dim` elements, so that only the key is stored. That
    # is how latent attention (MLA) is cached, with one key head.
    latent: bool = False
    # The earlier layer whose cache this one reads, if it has none of its own.
    source_layer: int | None = None
    # The FP8 type that keys and values are rounded to in the cache, or None to keep `dtype`. They are
    # not scaled, and a number past the type's range is clamped.
    fp8_dtype: torch.dtype | None = None

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.fp8_dtype or self.dtype

    def first_visible(self, position: Positions) -> Positions:
        """Returns the oldest position that a query at `position` attends to."""
        return first_visible(position, self.sliding_window, self.chunk_size)

    @property
    def block_bytes(self) -> int:
        """The bytes that this layer keeps for one block of tokens."""
        if self.source_layer is not None:
            return 0
        stored_dim = self.key_dim if self.latent else self.key_dim + self.value_dim
        return BLOCK_SLOTS * self.num_kv_heads * stored_dim * self.stored_dtype.itemsize


# Every kind of cache that a layer can declare.
LayerCacheSpec: TypeAlias = PagedKVSpec


@dataclass(frozen=True)
class CacheSpec:
    """What a whole model keeps. `layers` has an entry for each attention layer."""

    layers: Mapping[int, LayerCacheSpec]
    # Whether a block's keys lie in memory as [key_dim, BLOCK_SLOTS]. The CPU kernel then gets a
    # vector of scores with no horizontal sum. The Triton kernels need [BLOCK_SLOTS, key_dim]. A
    # latent is also read as a value, so it is never transposed.
    transposed_keys: bool = True
    # The recurrent layers, if it has any.
    states: StateSpec | None = None

    @property
    def block_bytes(self) -> int:
        """The bytes that all layers together keep for one block of tokens."""
        return sum(layer.block_bytes for layer in self.layers.values())

    @property
    def windowed(self) -> frozenset[int]:
        """The layers with a sliding window or chunks, which have no use for old tokens."""
        layers = self.layers.items()
        return frozenset(
            index for index, layer in layers if layer.sliding_window or layer.chunk_size
        )

    @property
    def window_block_bytes(self) -> int:
        """The part of `block_bytes` that the layers with windows keep."""
        return sum(self.layers[index].block_bytes for index in self.windowed)

    @property
    def longest_window(self) -> int:
        return max(layer.sliding_window or layer.chunk_size for layer in self.layers.values())

    @property
    def first_layer(self) -> LayerCacheSpec:
        return self.layers[min(self.layers)]

    @property
    def is_fp8(self) -> bool:
        return any(layer.fp8_dtype for layer in self.layers.values())

    def in_fp8(self, fp8_dtype: torch.dtype) -> Self:
        """Returns this specification with all keys and values stored in `fp8_dtype`."""
        layers = {
            index: replace(layer, fp8_dtype=fp8_dtype) for index, layer in self.layers.items()
        }
        return replace(self, layers=layers)

    @property
    def next_layer_index(self) -> int:
        """The index that `with_layers` gives to the first layer that it adds."""
        return max(self.layers) + 1

    def with_layers(self, extra: Iterable[LayerCacheSpec]) -> Self:
        """Returns this specification with more layers behind the model's, such as a draft head's."""
        added = dict(enumerate(extra, start=self.next_layer_index))
        return replace(self, layers={**self.layers, **added})
