"""Paged attention with tree masks in plain torch: the reference for the CPU and GPU kernels."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F

from draftwire_engine.attention.interface import LayerOptions
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache.blocks import BLOCK_SLOTS, blocks_for
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.cache.spec import first_visible


class SegmentMetadata:
    """A segment's cache indices and attention masks, built once for all layers."""

    def __init__(self, segment: Segment, device: torch.device) -> None:
        self.segment = segment
        self._blocks = torch.tensor(segment.blocks[: blocks_for(segment.end_slot)], device=device)
        new_slots = torch.arange(segment.first_slot, segment.end_slot, device=device)
        self._new_blocks = self._blocks[new_slots // BLOCK_SLOTS]
        self._new_offsets = new_slots % BLOCK_SLOTS

        rows = len(segment.token_ids)
        nodes = len(segment.parents)
        ancestry = torch.eye(nodes, dtype=torch.bool)  # [node, itself or an ancestor]
        for node, parent in enumerate(segment.parents):
            if parent >= 0:
                ancestry[node] |= ancestry[parent]

        # The mask is causal, except that within the tree a node sees only its ancestors.
        visible = torch.ones(rows, segment.end_slot, dtype=torch.bool).tril(segment.first_slot)
        if new_nodes := min(nodes, rows):
            visible[-new_nodes:, segment.trunk :] = ancestry[-new_nodes:]
        self._causal_mask = visible.to(device)
        # The masks by sliding window and chunk size.
        self._masks = {(0, 0): self._causal_mask}

        positions = torch.arange(segment.end_slot)
        positions[segment.trunk :] = segment.trunk + ancestry.sum(1) - 1
        self._positions = positions.to(device)  # [slots]

    def mask(self, options: LayerOptions) -> torch.Tensor:
        """Returns which slots each new row sees, as [rows, slots]."""
        reach = (options.sliding_window, options.chunk_size)
        if reach not in self._masks:
            oldest = first_visible(self._positions[self.segment.first_slot :, None], *reach)
            self._masks[reach] = self._causal_mask & (self._positions >= oldest)
        return self._masks[reach]

    def write(self, cache: torch.Tensor, new: torch.Tensor) -> None:
        """Caches the new rows' keys or values, [heads, rows, dim]."""
        if cache.dtype != new.dtype:
            limit = torch.finfo(cache.dtype).max
            new = new.clamp(-limit, limit).to(cache.dtype)
        cache[self._new_blocks, :, self._new_offsets] = new.transpose(0, 1)

    def gather(self, cache: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Returns a copy of the keys or values in all slots, [heads, slots, dim]."""
        return (
            cache[self._blocks].to(dtype).transpose(0, 1).flatten(1, 2)[:, : self.segment.end_slot]
        )


def _attend(
    query: torch.Tensor,  # [num_heads, rows, key_dim]
    keys: torch.Tensor,  # [num_kv_heads, slots, key_dim]
    values: torch.Tensor,  # [num_kv_heads, slots, value_dim]
    mask: torch.Tensor,  # [rows, slots]
    options: LayerOptions,
) -> torch.Tensor:
    """Returns [num_heads, rows, value_dim].

    SDPA has no soft-capping and no sinks. With values narrower than keys, as a latent's are, it would
    copy both for every query head. Those cases are written out.
    """
    if not options.softcap and options.sinks is None and keys.shape[2] == values.shape[2]:
        return F.scaled_dot_product_attention(
            query[None], keys[None], values[None], mask, scale=options.scale, enable_gqa=True
        )[0]
    num_heads, rows, key_dim = query.shape
    num_kv_heads, slots, _ = keys.shape
    grouped = query.reshape(num_kv_heads, -1, key_dim)  # [num_kv_heads, group * rows, key_dim]
    scores = (grouped.float() @ keys.float().mT).view(num_heads, rows, slots) * options.scale
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    scores = scores.where(mask, -math.inf)
    if options.sinks is not None:
        scores = torch.cat((scores, options.sinks[:, None, None].expand(-1, rows, 1)), dim=2)
    weights = scores.softmax(-1)[..., :slots].to(values.dtype)
    return (weights.reshape(num_kv_heads, -1, slots) @ values).view(num_heads, rows, -1)


def _clear_overflowed_slots(
    keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, start: int
) -> torch.Tensor:
    """Zeroes what is not finite in the slots from `start` on. Returns the rows that see any, [rows, 1].

    A mask gives a slot a weight of zero, which does not hide NaN. Without this, a guess that
    overflowed would spoil its siblings, and a prompt's token the prefix that others then share.
    """
    late_keys = keys[:, start:]
    late_values = values[:, start:]
    finite = late_keys.isfinite().all((0, 2)) & late_values.isfinite().all((0, 2))  # [slots]
    late_keys.nan_to_num_(0, 0, 0)
    late_values.nan_to_num_(0, 0, 0)
    return (mask[:, start:] & ~finite).any(1, keepdim=True)


class TorchAttention:
    """The attention backend for any device. It gathers each sequence's blocks and runs masked SDPA."""

    def __init__(self, cache: KVCache, batch: Batch) -> None:
        self._cache = cache
        self._segments = [SegmentMetadata(segment, cache.device) for segment in batch.segments]

    def __call__(
        self,
        layer_index: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        options: LayerOptions,
    ) -> torch.Tensor:
        layer = self._cache.layers[layer_index]
        spec = self._cache.spec.layers[layer_index]
        outputs = []
        first_row = 0
        for metadata in self._segments:
            segment = metadata.segment
            rows = slice(first_row, first_row + len(segment.token_ids))
            first_row = rows.stop
            if spec.source_layer is None:
                metadata.write(layer.keys, key[0, :, rows])
                if not spec.latent:
                    metadata.write(layer.values, value[0, :, rows])
            keys = metadata.gather(layer.keys, query.dtype)
            values = keys[..., : spec.value_dim]
            if not spec.latent:
                values = metadata.gather(layer.values, query.dtype)
            mask = metadata.mask(options)
            # Some row may not see the slots from here on.
            first_hidden = min(segment.first_slot + 1, segment.trunk)
            if first_hidden < segment.end_slot:
                spoiled = _clear_overflowed_slots(keys, values, mask, first_hidden)
                output = _attend(query[0, :, rows], keys, values, mask, options)
                outputs.append(output.masked_fill(spoiled, math.nan))
            else:
                outputs.append(_attend(query[0, :, rows], keys, values, mask, options))
        return torch.cat(outputs, dim=1).transpose(0, 1)[None].contiguous()
