"""The tensors of the paged KV cache, allocated from a `CacheSpec`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from draftwire_accept.ragged import Ints
from draftwire_engine.cache.blocks import BLOCK_SLOTS
from draftwire_engine.cache.sizing import MIN_RECORDS, SidePools
from draftwire_engine.cache.spec import CacheSpec, PagedKVSpec
from draftwire_engine.cache.states import StateCache
from draftwire_engine.devices import pinned_for
from draftwire_engine.memory import huge_pages


class PagedKV(NamedTuple):
    """One layer's part of the cache. For a latent, `values` is a view of `keys`."""

    keys: torch.Tensor  # [blocks, num_kv_heads, BLOCK_SLOTS, key_dim]
    values: torch.Tensor  # [blocks, num_kv_heads, BLOCK_SLOTS, value_dim]


Mover = Callable[[Sequence[torch.Tensor], torch.Tensor], None]
"""Does the work of `KVCache.move`, given the cache's stacks and the moves on its device."""


def move_with_torch(stacks: Sequence[torch.Tensor], moves: torch.Tensor) -> None:
    from_block, to_block = moves.T // BLOCK_SLOTS
    from_offset, to_offset = moves.T % BLOCK_SLOTS
    sources = [stack[:, from_block, :, from_offset] for stack in stacks]
    for stack, source in zip(stacks, sources, strict=True):
        stack[:, to_block, :, to_offset] = source


class KVCache:
    """Holds each layer's tensors in `layers`, by the layer's index.

    Layers of one shape are views of one stacked tensor, so that `move` costs a few operations
    however many layers there are. A layer with a `source_layer` gets that layer's tensors.

    With `pools.window_blocks`, the layers in `windowed` have that many blocks of their own. A
    recurrent model's tensors are in `states`. Without `pools` it gets just enough for one sequence.
    """

    def __init__(
        self,
        spec: CacheSpec,
        block_count: int,
        device: torch.device,
        pools: SidePools | None = None,
    ) -> None:
        for_one_sequence = SidePools(states=1, records=MIN_RECORDS) if spec.states else SidePools()
        self.pools = pools or for_one_sequence
        self.windowed = spec.windowed if self.pools.window_blocks else frozenset()
        self.spec = spec
        self.block_count = block_count
        self.device = device
        self.layers: dict[int, PagedKV] = {}
        # Each is [layers, blocks, num_kv_heads, BLOCK_SLOTS, dim].
        self.stacks: list[torch.Tensor] = []
        self.window_stacks: list[torch.Tensor] = []
        # A GPU's fast paths replace this with a kernel.
        self.mover: Mover = move_with_torch

        self.states: StateCache | None = None
        if spec.states:
            self.states = StateCache(
                spec.states, self.pools.states, self.pools.records, self._zeros
            )

        indices_by_shape: dict[tuple[PagedKVSpec, bool], list[int]] = defaultdict(list)
        for layer_index, layer in spec.layers.items():
            if layer.source_layer is None:
                shape = replace(layer, sliding_window=0, chunk_size=0)
                indices_by_shape[shape, layer_index in self.windowed].append(layer_index)
        for (layer, is_windowed), layer_indices in indices_by_shape.items():
            self._allocate(layer, layer_indices, is_windowed)
        for layer_index, layer in spec.layers.items():
            if layer.source_layer is not None:
                self.layers[layer_index] = self.layers[layer.source_layer]

    def _allocate(
        self, layer: PagedKVSpec, layer_indices: Sequence[int], is_windowed: bool
    ) -> None:
        stacks = self.window_stacks if is_windowed else self.stacks
        block_count = self.pools.window_blocks if is_windowed else self.block_count
        outer = (len(layer_indices), block_count, layer.num_kv_heads)
        dtype = layer.stored_dtype
        if self.spec.transposed_keys and not layer.latent:
            keys = self._zeros((*outer, layer.key_dim, BLOCK_SLOTS), dtype).mT
        else:
            keys = self._zeros((*outer, BLOCK_SLOTS, layer.key_dim), dtype)
        stacks.append(keys)
        if layer.latent:
            values = keys[..., : layer.value_dim]
        else:
            values = self._zeros((*outer, BLOCK_SLOTS, layer.value_dim), dtype)
            stacks.append(values)
        for position, layer_index in enumerate(layer_indices):
            self.layers[layer_index] = PagedKV(keys[position], values[position])

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if self.device.type == "cpu":
            return huge_pages(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def move(self, moves: Ints) -> None:
        """Copies keys and values in the main pool. `moves` is [moves, 2]: from and to, as physical slots.

        Every source is read before any destination is written. So a move may overwrite another's
        source, and running out of memory leaves the pool as it was.
        """
        self._move_within(self.stacks, moves)

    def move_in_windows(self, moves: Ints) -> Ints:
        """Makes the moves of the window pool, whose slots come after the others. Returns the rest."""
        if not self.windowed:
            return moves
        first_window_slot = self.block_count * BLOCK_SLOTS
        is_windowed = moves[:, 0] >= first_window_slot
        self._move_within(self.window_stacks, moves[is_windowed] - first_window_slot)
        rest: Ints = moves[~is_windowed]
        return rest

    def _move_within(self, stacks: Sequence[torch.Tensor], moves: Ints) -> None:
        if len(moves):
            on_host = pinned_for(self.device, torch.as_tensor(moves, dtype=torch.int64))
            self.mover(stacks, on_host.to(self.device, non_blocking=True))
