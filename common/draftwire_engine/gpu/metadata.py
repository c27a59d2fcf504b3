"""A batch as one array of int32, so that one copy takes it to the device and a graph can read it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from draftwire_engine.batch import Batch
from draftwire_engine.cache.blocks import BLOCK_SLOTS, blocks_for

# For each row: its token, position, place in the cache (-1 for padding), slot, and order in its
# tree (-1 in the trunk). Then the kept rows.
_COLUMNS = 6
# A tile is a few rows of one sequence: the first, their count, the trunk's length, and where the
# sequence's blocks and nodes begin in `tables`.
TILE_FIELDS = 5
NODE_FIELDS = 3  # its order, the order after its last descendant, and its position


def tree_spans(parents: Sequence[int]) -> list[tuple[int, int]]:
    """Numbers the nodes depth first. A node sees exactly those whose span holds its own number."""
    sizes = [1] * len(parents)
    for node in reversed(range(len(parents))):
        if parents[node] >= 0:
            sizes[parents[node]] += sizes[node]
    spans, next_below = [], {-1: 0}
    for node, parent in enumerate(parents):
        order = next_below[parent]
        next_below[parent], next_below[node] = order + sizes[node], order + 1
        spans.append((order, order + sizes[node]))
    return spans


@dataclass(frozen=True)
class Shape:
    """All that a launch depends on. The array's contents do not change it."""

    rows: int
    logits_indices: int
    tiles: int

    @property
    def column(self) -> int:
        return -(-self.rows // 4) * 4  # Triton compiles again for a pointer that is less aligned

    @property
    def tables_start(self) -> int:
        return _COLUMNS * self.column + -(-self.tiles * TILE_FIELDS // 4) * 4


class Layout:
    """Views of the array on the device."""

    def __init__(self, memory: torch.Tensor, shape: Shape) -> None:
        columns = memory[: _COLUMNS * shape.column].view(_COLUMNS, -1)[:, : shape.rows]
        self.token_ids, self.positions, self.places, self.slots, self.orders, kept = columns
        self.shape, self.logits_indices = shape, kept[: shape.logits_indices]
        self.tiles, self.tables = memory[_COLUMNS * shape.column :], memory[shape.tables_start :]


def exact_shape(batch: Batch, tile_rows: int) -> Shape:
    tiles = sum(-(-len(segment.token_ids) // tile_rows) for segment in batch.segments)
    return Shape(len(batch.token_ids), len(batch.logits_indices), tiles)


def describe(batch: Batch, shape: Shape, tile_rows: int) -> torch.Tensor:
    """On the host. Rows past the batch's are padding: they write nothing, and nothing sees them."""
    places: list[int] = []
    slots: list[int] = []
    orders: list[int] = []
    tiles: list[int] = []
    tables: list[int] = []
    for segment in batch.segments:
        own, trunk = range(segment.first_slot, segment.end_slot), segment.trunk
        if segment.end_slot > len(segment.blocks) * BLOCK_SLOTS:
            raise ValueError("a segment's rows run past its blocks")
        blocks_start = len(tables)
        tables += segment.blocks[: blocks_for(segment.end_slot)]
        nodes_start, spans = len(tables), tree_spans(segment.parents)
        for span, position in zip(spans, segment.node_positions(), strict=True):
            tables += (*span, position)
        for first in range(0, len(own), tile_rows):
            count = min(tile_rows, len(own) - first)
            tiles += (len(slots) + first, count, trunk, blocks_start, nodes_start)
        places += (segment.blocks[s // BLOCK_SLOTS] * BLOCK_SLOTS + s % BLOCK_SLOTS for s in own)
        orders += (spans[slot - trunk][0] if slot >= trunk else -1 for slot in own)
        slots += own

    memory = np.zeros(shape.tables_start + len(tables), np.int32)
    columns = memory[: _COLUMNS * shape.column].reshape(_COLUMNS, -1)
    columns[2] = -1
    filled = (batch.token_ids, batch.positions, places, slots, orders, batch.logits_indices)
    for column, values in zip(columns, filled, strict=True):
        column[: len(values)] = values
    memory[columns.size :][: len(tiles)] = tiles
    memory[shape.tables_start :] = tables
    return torch.from_numpy(memory)
