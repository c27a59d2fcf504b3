"""The attention function that transformers' model code calls, and paged attention in torch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from transformers import AttentionInterface

from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache.blocks import BLOCK_SLOTS, blocks_for
from draftwire_engine.cache.kv_cache import KVCache

IMPLEMENTATION = "draftwire"


@dataclass(frozen=True)
class LayerOptions:
    scale: float
    sliding_window: int  # 0 for none
    softcap: float  # 0 for none


class Attention(Protocol):
    """Serves one forward pass, and takes each call for the next layer."""

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: LayerOptions
    ) -> torch.Tensor:
        """Takes the new rows as [1, heads, rows, dim], and returns [1, rows, heads, dim]."""


def _dispatch(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    paged_attention: Attention | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    if paged_attention is None:
        raise NotImplementedError("its layers do not pass keyword arguments on to attention")
    if attention_mask is not None:
        raise NotImplementedError("it builds an attention mask or bias of its own")
    if s_aux is not None:
        raise NotImplementedError("it uses attention sinks (s_aux)")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    options = LayerOptions(scale, sliding_window or 0, softcap or 0.0)
    return paged_attention(query, key, value, options), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


class _Sequence:
    """A segment's indices and masks, built once for all layers."""

    def __init__(self, segment: Segment, device: torch.device) -> None:
        self.segment = segment
        self.blocks = torch.tensor(segment.blocks[: blocks_for(segment.end_slot)], device=device)
        slots = torch.arange(segment.first_slot, segment.end_slot, device=device)
        self.new_blocks, self.new_slots = self.blocks[slots // BLOCK_SLOTS], slots % BLOCK_SLOTS

        trunk, nodes = segment.trunk, len(segment.parents)
        visible = torch.ones(len(slots), segment.end_slot, dtype=torch.bool).tril(
            segment.first_slot
        )
        positions = torch.arange(segment.end_slot)
        ancestry = torch.eye(nodes, dtype=torch.bool)
        for node, parent in enumerate(segment.parents):
            if parent >= 0:
                ancestry[node] |= ancestry[parent]
        positions[trunk:] = trunk + ancestry.sum(1) - 1
        if new_nodes := min(nodes, len(slots)):
            visible[-new_nodes:, trunk:] = ancestry[-new_nodes:]
        self._positions = positions.to(device)
        self._masks = {0: visible.to(device)}

    def mask(self, sliding_window: int) -> torch.Tensor:
        """[rows, slots]: which slots each row sees."""
        if sliding_window not in self._masks:
            distance = self._positions[self.segment.first_slot :, None] - self._positions
            self._masks[sliding_window] = self._masks[0] & (distance < sliding_window)
        return self._masks[sliding_window]

    def exchange(self, cache: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        """Writes `new` [heads, rows, dim], and returns a copy of all slots, [heads, slots, dim]."""
        cache[self.new_blocks, :, self.new_slots] = new.transpose(0, 1)
        return cache[self.blocks].transpose(0, 1).flatten(1, 2)[:, : self.segment.end_slot]


def _attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor,
    options: LayerOptions,
) -> torch.Tensor:
    if not options.softcap:
        return F.scaled_dot_product_attention(
            query[None], keys[None], values[None], mask, scale=options.scale, enable_gqa=True
        )[0]
    grouped = query.unflatten(0, (len(keys), -1))
    scores = (grouped @ keys[:, None].mT).float() * options.scale
    scores = (options.softcap * torch.tanh(scores / options.softcap)).where(mask, -math.inf)
    return (scores.softmax(-1).to(values.dtype) @ values[:, None]).flatten(0, 1)


class TorchAttention:
    """Gathers each sequence's blocks and runs masked SDPA. Works on any device."""

    def __init__(self, cache: KVCache, batch: Batch) -> None:
        self._layers = zip(cache.keys, cache.values, strict=True)
        self._sequences = [_Sequence(segment, cache.keys.device) for segment in batch.segments]

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: LayerOptions
    ) -> torch.Tensor:
        key_cache, value_cache = next(self._layers)
        outputs, first_row = [], 0
        for sequence in self._sequences:
            rows = slice(first_row, first_row + len(sequence.segment.token_ids))
            first_row = rows.stop
            keys = sequence.exchange(key_cache, key[0, :, rows])
            values = sequence.exchange(value_cache, value[0, :, rows])
            mask = sequence.mask(options.sliding_window)
            if not sequence.segment.parents:
                outputs.append(_attend(query[0, :, rows], keys, values, mask, options))
                continue
            # A mask multiplies by zero, which does not hide NaN. So a guess that overflowed is
            # cleared, and spoils only the rows that see it.
            trunk = sequence.segment.trunk
            tree_keys, tree_values = keys[:, trunk:], values[:, trunk:]
            finite = tree_keys.isfinite().all((0, 2)) & tree_values.isfinite().all((0, 2))
            tree_keys.nan_to_num_(0, 0, 0)
            tree_values.nan_to_num_(0, 0, 0)
            spoiled = (mask[:, trunk:] & ~finite).any(1, keepdim=True)
            output = _attend(query[0, :, rows], keys, values, mask, options)
            outputs.append(output.masked_fill(spoiled, math.nan))
        return torch.cat(outputs, dim=1).transpose(0, 1)[None].contiguous()
