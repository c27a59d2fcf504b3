"""Attention metadata as one int32 buffer, so that one copy uploads it and a graph can read it.

The buffer holds, in this order:

- six columns, which `AttentionMetadata` names;
- the tiles, each a few rows of one sequence;
- the tables: for each sequence, its block table and then its tree's nodes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from draftwire_engine.batch import Batch
from draftwire_engine.cache.blocks import blocks_for, physical_slot

_COLUMNS = 6
_SLOT_MAPPING_COLUMN = 2
# A tile's fields: its first row, its row count, the trunk's length, and the offsets of its
# sequence's block table and nodes in `tables`.
TILE_FIELDS = 5
# A node's fields: the start and end of its span (see `tree_spans`), and its position.
NODE_FIELDS = 3
# In int32s. Triton would compile a kernel again for a pointer that is not aligned to 16 bytes.
_ALIGNMENT = 4


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def tree_spans(parents: Sequence[int]) -> list[tuple[int, int]]:
    """Numbers the nodes depth first, and returns the range of numbers in each node's subtree.

    A node's number is its order, and starts its span. It attends to exactly those nodes whose span
    holds its order, so two comparisons replace a tree mask.
    """
    subtree_sizes = [1] * len(parents)
    for node in reversed(range(len(parents))):
        if parents[node] >= 0:
            subtree_sizes[parents[node]] += subtree_sizes[node]
    spans = []
    next_child_order = {-1: 0}
    for node, parent in enumerate(parents):
        order = next_child_order[parent]
        next_child_order[parent] = order + subtree_sizes[node]
        next_child_order[node] = order + 1
        spans.append((order, order + subtree_sizes[node]))
    return spans


@dataclass(frozen=True)
class LaunchShape:
    """The sizes that kernel launches depend on. One graph serves every batch that is padded to them."""

    rows: int
    logits_rows: int
    tiles: int

    @property
    def column_stride(self) -> int:
        return _aligned(self.rows)

    @property
    def tiles_start(self) -> int:
        return _COLUMNS * self.column_stride

    @property
    def tables_start(self) -> int:
        return self.tiles_start + _aligned(self.tiles * TILE_FIELDS)


class AttentionMetadata:
    """Named views of the buffer on the device."""

    def __init__(self, buffer: torch.Tensor, shape: LaunchShape) -> None:
        self.shape = shape
        columns = buffer[: shape.tiles_start].view(_COLUMNS, -1)[:, : shape.rows]  # [6, rows]
        self.token_ids = columns[0]
        self.positions = columns[1]
        # The physical slot that each row's key and value go to, or -1 for padding.
        self.slot_mapping = columns[_SLOT_MAPPING_COLUMN]
        # Each row's slot, counted within its sequence.
        self.slots = columns[3]
        # Each row's depth-first number in its tree, or -1 in the trunk.
        self.orders = columns[4]
        self.logits_indices = columns[5, : shape.logits_rows]
        self.tiles = buffer[shape.tiles_start :]
        self.tables = buffer[shape.tables_start :]


def unpadded_shape(batch: Batch, tile_rows: int) -> LaunchShape:
    tiles = sum(-(-len(segment.token_ids) // tile_rows) for segment in batch.segments)
    return LaunchShape(len(batch.token_ids), len(batch.logits_indices), tiles)


def build_metadata(batch: Batch, shape: LaunchShape, tile_rows: int) -> torch.Tensor:
    """Returns the buffer for `batch`, on the host.

    Rows past the batch's are padding: they write nothing to the cache, and nothing attends to them.
    """
    slot_mapping: list[int] = []
    slots: list[int] = []
    orders: list[int] = []
    tiles: list[int] = []
    tables: list[int] = []
    for segment in batch.segments:
        segment.check_blocks()
        new_slots = range(segment.first_slot, segment.end_slot)
        trunk = segment.trunk
        spans = tree_spans(segment.parents)

        blocks_start = len(tables)
        tables += segment.blocks[: blocks_for(segment.end_slot)]
        nodes_start = len(tables)
        for (span_start, span_end), position in zip(spans, segment.node_positions(), strict=True):
            tables += (span_start, span_end, position)
        for first_row in range(0, len(new_slots), tile_rows):
            row_count = min(tile_rows, len(new_slots) - first_row)
            tiles += (len(slots) + first_row, row_count, trunk, blocks_start, nodes_start)

        slot_mapping += (physical_slot(segment.blocks, slot) for slot in new_slots)
        orders += (spans[slot - trunk][0] if slot >= trunk else -1 for slot in new_slots)
        slots += new_slots

    buffer = np.zeros(shape.tables_start + len(tables), np.int32)
    columns = buffer[: shape.tiles_start].reshape(_COLUMNS, -1)
    columns[_SLOT_MAPPING_COLUMN] = -1
    contents = (batch.token_ids, batch.positions, slot_mapping, slots, orders, batch.logits_indices)
    for column, values in zip(columns, contents, strict=True):
        column[: len(values)] = values
    buffer[shape.tiles_start : shape.tiles_start + len(tiles)] = tiles
    buffer[shape.tables_start :] = tables
    return torch.from_numpy(buffer)
