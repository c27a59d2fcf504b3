"""Attention metadata as one int32 buffer, so that one copy uploads it and a graph can read it.

The buffer holds, in this order:

- six columns, which `AttentionMetadata` names;
- the tiles, each a few rows of one sequence;
- the tables: all sequences' block tables, and then all their trees' nodes.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from draftwire_accept.ragged import Ints, spread, starts_of
from draftwire_engine.batch import Batch
from draftwire_engine.cache.blocks import BLOCK_SLOTS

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


def tree_spans(parents: Ints) -> Ints:
    """Numbers a forest's nodes depth first, and returns each subtree's range of numbers, [nodes, 2].

    A node's number is its order, and starts its span. It attends to exactly those nodes whose span
    holds its order, so two comparisons replace a tree mask.
    """
    # A last node stands above all trees. Jump k leads 2**k levels up, so depth d takes log d jumps.
    top = len(parents)
    parents = np.append(np.where(parents < 0, top, parents), top)
    jumps = []
    ancestors = parents
    while ancestors.min() < top:
        jumps.append(ancestors)
        ancestors = ancestors[ancestors]

    sizes = np.ones(top + 1, np.int64)
    for ancestors in jumps:
        sizes += np.bincount(ancestors, sizes).astype(np.int64)

    # A node comes right after its parent and its elder siblings' subtrees.
    by_parent = parents[:top].argsort(kind="stable")
    sorted_parents = parents[by_parent]
    before = starts_of(sizes[by_parent])
    distances = np.zeros(top + 1, np.int64)
    distances[by_parent] = 1 + before - before[sorted_parents.searchsorted(sorted_parents)]
    for ancestors in jumps:
        distances += distances[ancestors]
    orders = distances[:top] - 1
    return np.stack((orders, orders + sizes[:top]), axis=1)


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
    tiles = int((-(-batch.query_lens // tile_rows)).sum())
    return LaunchShape(len(batch.token_ids), len(batch.logits_indices), tiles)


def build_metadata(batch: Batch, shape: LaunchShape, tile_rows: int) -> torch.Tensor:
    """Returns the buffer for `batch`, on the host.

    Rows past the batch's are padding: they write nothing to the cache, and nothing attends to them.
    """
    batch.check_blocks()
    owners, offsets = spread(batch.query_lens)
    slots = batch.first_slots[owners] + offsets
    blocks = batch.block_tables[owners, slots // BLOCK_SLOTS]
    slot_mapping = blocks * BLOCK_SLOTS + slots % BLOCK_SLOTS

    nodes = _nodes(batch)
    node_offsets = slots - batch.trunks[owners]
    is_guess = node_offsets >= 0
    orders = np.full(len(slots), -1)
    orders[is_guess] = nodes[(starts_of(batch.trees.sizes)[owners] + node_offsets)[is_guess], 0]

    num_blocks = -(-batch.end_slots // BLOCK_SLOTS)
    block_tables = batch.block_tables[np.arange(batch.block_tables.shape[1]) < num_blocks[:, None]]
    tiles = _tiles(batch, tile_rows, num_blocks)

    buffer = np.zeros(shape.tables_start + block_tables.size + nodes.size, np.int32)
    columns = buffer[: shape.tiles_start].reshape(_COLUMNS, -1)
    columns[_SLOT_MAPPING_COLUMN] = -1
    contents = (batch.token_ids, batch.positions, slot_mapping, slots, orders, batch.logits_indices)
    for column, values in zip(columns, contents, strict=True):
        column[: len(values)] = values
    buffer[shape.tiles_start : shape.tiles_start + tiles.size] = tiles.ravel()
    buffer[shape.tables_start :] = np.concatenate((block_tables, nodes.ravel()))
    return torch.from_numpy(buffer)


def _nodes(batch: Batch) -> Ints:
    """Returns the nodes of all trees, [nodes, NODE_FIELDS]."""
    trees = batch.trees
    if not len(trees.parents):
        return np.zeros((0, NODE_FIELDS), np.int64)
    first_nodes = starts_of(trees.sizes).repeat(trees.sizes)
    spans = tree_spans(np.where(trees.parents < 0, -1, trees.parents + first_nodes))
    return np.column_stack((spans, batch.trunks.repeat(trees.sizes) + trees.depths))


def _tiles(batch: Batch, tile_rows: int, num_blocks: Ints) -> Ints:
    """Cuts each sequence's rows into tiles, [tiles, TILE_FIELDS]."""
    owners, numbers = spread(-(-batch.query_lens // tile_rows))
    offsets = numbers * tile_rows
    nodes_starts = num_blocks.sum() + NODE_FIELDS * starts_of(batch.trees.sizes)
    fields = (
        starts_of(batch.query_lens)[owners] + offsets,
        np.minimum(batch.query_lens[owners] - offsets, tile_rows),
        batch.trunks[owners],
        starts_of(num_blocks)[owners],
        nodes_starts[owners],
    )
    return np.array(fields).T
