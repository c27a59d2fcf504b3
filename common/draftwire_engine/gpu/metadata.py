"""Attention metadata as one int32 buffer, so that one copy uploads it and a graph can read it.

The buffer holds, in this order:

- nine columns, which `AttentionMetadata` names;
- a record for each split of a decoding tile, and then the same for prefill tiles;
- the nodes of all trees.

The block tables are in a tensor of their own, which graphs keep on the device from pass to pass. So
are those of the window pool, at the same offsets.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from draftwire_accept.ragged import Ints, spread, starts_of
from draftwire_engine.batch import Batch
from draftwire_engine.cache.blocks import BLOCK_SLOTS
from draftwire_engine.delta_net.metadata import StateMetadata
from draftwire_engine.devices import pinned_for
from draftwire_engine.gpu.tiling import DECODE, PREFILL, TileKind, Tiles, Tiling

_COLUMNS = 9
_SLOT_MAPPING_COLUMN = 2
_WINDOW_SLOT_MAPPING_COLUMN = 8
# A split's fields: its tile's first row and row count, the trunk's length, the offsets of its
# sequence's block table and nodes, its own number, and the tile's number of splits.
SPLIT_FIELDS = 7
# A node's fields: the start and end of its span (see `tree_spans`), and its position.
NODE_FIELDS = 3
# In int32s. Triton would compile a kernel again for a pointer that is not aligned to 16 bytes.
_ALIGNMENT = 4
# A smaller graph has no launch for prefill tiles, which would mostly be empty.
_MIN_GRAPH_ROWS_WITH_PREFILL = 128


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
    decode_splits: int
    prefill_splits: int
    # The partial results of all rows that have several splits. With none, nothing is combined.
    partials: int

    @classmethod
    def for_graph(cls, rows: int, tiling: Tiling) -> Self:
        """Returns a shape that holds any batch of up to `rows` rows."""
        return cls(rows, rows, *tiling.bounds(rows, rows >= _MIN_GRAPH_ROWS_WITH_PREFILL))

    @property
    def decode_start(self) -> int:
        return _COLUMNS * _aligned(self.rows)

    @property
    def prefill_start(self) -> int:
        return self.decode_start + _aligned(self.decode_splits * SPLIT_FIELDS)

    @property
    def nodes_start(self) -> int:
        return self.prefill_start + _aligned(self.prefill_splits * SPLIT_FIELDS)


class AttentionMetadata:
    """Named views of the buffer on the device."""

    def __init__(
        self,
        buffer: torch.Tensor,
        block_tables: torch.Tensor,
        shape: LaunchShape,
        window_tables: torch.Tensor | None = None,
    ) -> None:
        self.shape = shape
        self.block_tables = block_tables
        columns = buffer[: shape.decode_start].view(_COLUMNS, -1)[:, : shape.rows]  # [9, rows]
        self.token_ids = columns[0]
        self.positions = columns[1]
        # The physical slot that each row's key and value go to, or -1 for padding.
        self.slot_mapping = columns[_SLOT_MAPPING_COLUMN]
        # Each row's slot, counted within its sequence.
        self.slots = columns[3]
        # Each row's depth-first number in its tree, or -1 in the trunk.
        self.orders = columns[4]
        self.logits_indices = columns[5, : shape.logits_rows]
        # Each row's number of splits, which is 0 for padding, and where its partial results begin.
        self.split_counts = columns[6]
        self.first_partials = columns[7]
        self.decode_splits = buffer[shape.decode_start :]
        self.prefill_splits = buffer[shape.prefill_start :]
        self.nodes = buffer[shape.nodes_start :]
        # What the delta nets of a recurrent model read.
        self.states: StateMetadata | None = None
        # The same batch as the layers in the window pool see it.
        self.in_window_pool = self
        if window_tables is not None:
            self.in_window_pool = copy.copy(self)
            self.in_window_pool.block_tables = window_tables
            self.in_window_pool.slot_mapping = columns[_WINDOW_SLOT_MAPPING_COLUMN]

    def take_unread_tokens(self, batch: Batch) -> None:
        """Fills in the token ids that only the device knows. It must follow each upload."""
        if batch.unread_token_ids is not None:
            self.token_ids[: len(batch.token_ids)] = batch.unread_token_ids


def upload(batch: Batch, tiling: Tiling, device: torch.device) -> AttentionMetadata:
    """Returns a batch's metadata with no padding, in new tensors. It does not wait for the device."""
    sequences, width = batch.block_tables.shape
    buffer, shape = build_metadata(batch, tiling, np.arange(sequences) * width)

    def to_device(tensor: torch.Tensor) -> torch.Tensor:
        return pinned_for(device, tensor).to(device, non_blocking=True)

    def flat(tables: Ints) -> torch.Tensor:
        return to_device(torch.from_numpy(tables.astype(np.int32, copy=False).ravel()))

    window_tables = None if batch.window_tables is None else flat(batch.window_tables)
    metadata = AttentionMetadata(to_device(buffer), flat(batch.block_tables), shape, window_tables)
    metadata.take_unread_tokens(batch)
    return metadata


def build_metadata(
    batch: Batch, tiling: Tiling, table_starts: Ints, shape: LaunchShape | None = None
) -> tuple[torch.Tensor, LaunchShape]:
    """Returns the buffer for `batch` on the host, and its shape, which by default has no padding.

    `table_starts` says where each sequence's block table lies on the device. Rows past the batch's
    are padding: they write nothing to the cache, and nothing attends to them.
    """
    batch.check_blocks()
    owners, offsets = spread(batch.query_lens)
    slots = batch.first_slots[owners] + offsets
    slot_mapping = _slot_mapping(batch.block_tables, owners, slots)
    window_slot_mapping = slot_mapping
    if batch.window_tables is not None:
        window_slot_mapping = _slot_mapping(batch.window_tables, owners, slots)

    nodes = _nodes(batch)
    first_nodes = starts_of(batch.trees.sizes)
    node_offsets = slots - batch.trunks[owners]
    is_guess = node_offsets >= 0
    orders = np.full(len(slots), -1)
    orders[is_guess] = nodes[(first_nodes[owners] + node_offsets)[is_guess], 0]

    split_counts = np.zeros(len(slots), np.int64)
    splits: dict[TileKind, Ints] = {PREFILL: np.zeros((0, SPLIT_FIELDS), np.int64)}
    with_prefill = shape is None or shape.prefill_splits > 0
    for kind, tiles in tiling.cut(batch, with_prefill).items():
        splits[kind] = _splits(batch, tiles, table_starts, first_nodes)
        row_tiles, row_offsets = spread(tiles.row_counts)
        split_counts[tiles.first_rows[row_tiles] + row_offsets] = tiles.splits[row_tiles]
    partials = split_counts * (split_counts > 1)

    shape = shape or LaunchShape(
        rows=len(slots),
        logits_rows=len(batch.logits_indices),
        decode_splits=len(splits[DECODE]),
        prefill_splits=len(splits[PREFILL]),
        partials=int(partials.sum()),
    )
    # The nodes are never empty, since a kernel cannot take a pointer to nothing.
    buffer = np.zeros(shape.nodes_start + max(nodes.size, 1), np.int32)
    columns = buffer[: shape.decode_start].reshape(_COLUMNS, -1)
    columns[_SLOT_MAPPING_COLUMN] = columns[_WINDOW_SLOT_MAPPING_COLUMN] = -1
    contents = (
        batch.token_ids,
        batch.positions,
        slot_mapping,
        slots,
        orders,
        batch.logits_indices,
        split_counts,
        starts_of(partials),
        window_slot_mapping,
    )
    for column, values in zip(columns, contents, strict=True):
        column[: len(values)] = values
    for start, records in (
        (shape.decode_start, splits[DECODE]),
        (shape.prefill_start, splits[PREFILL]),
        (shape.nodes_start, nodes),
    ):
        buffer[start : start + records.size] = records.ravel()
    return torch.from_numpy(buffer), shape


def _slot_mapping(tables: Ints, owners: Ints, slots: Ints) -> Ints:
    mapping: Ints = tables[owners, slots // BLOCK_SLOTS] * BLOCK_SLOTS + slots % BLOCK_SLOTS
    return mapping


def _nodes(batch: Batch) -> Ints:
    """Returns the nodes of all trees, [nodes, NODE_FIELDS]."""
    trees = batch.trees
    if not len(trees.parents):
        return np.zeros((0, NODE_FIELDS), np.int64)
    first_nodes = starts_of(trees.sizes).repeat(trees.sizes)
    spans = tree_spans(np.where(trees.parents < 0, -1, trees.parents + first_nodes))
    return np.column_stack((spans, batch.trunks.repeat(trees.sizes) + trees.depths))


def _splits(batch: Batch, tiles: Tiles, table_starts: Ints, first_nodes: Ints) -> Ints:
    """Returns a record for each split of the tiles, [splits, SPLIT_FIELDS]."""
    split_tiles, numbers = spread(tiles.splits)
    owners = tiles.owners[split_tiles]
    fields = (
        tiles.first_rows[split_tiles],
        tiles.row_counts[split_tiles],
        batch.trunks[owners],
        table_starts[owners],
        first_nodes[owners] * NODE_FIELDS,
        numbers,
        tiles.splits[split_tiles],
    )
    return np.array(fields).T
