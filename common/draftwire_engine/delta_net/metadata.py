"""A pass's `StateLayout` as one int32 buffer, which the CPU's and the GPU's kernels read.

One copy uploads it, and a graph can read it. It holds three tables, each aligned:

- for each row, the lines that its convolution reads, and then its record;
- for each sequence, the fields below, and then the lines of its written states' histories;
- the lists: all paths' records, and then each node's record and parent.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from draftwire_accept.ragged import starts_of
from draftwire_engine.batch import Batch
from draftwire_engine.cache.states import WRITES, StateCache
from draftwire_engine.delta_net.layout import StateLayout
from draftwire_engine.devices import pinned_for

# A sequence's fields, as in cpu/csrc/delta_net.cpp. A padding sequence has -1 in all of them.
FIRST_ROW, SOURCE, PATH_START, PATH_LEN, NODES_START, CACHED_NODES, NUM_NODES = range(7)
DESTINATIONS = 7
WRITE_STEPS = DESTINATIONS + WRITES
HISTORIES = WRITE_STEPS + WRITES
NODE_FIELDS = 2
# In int32s. Triton would compile a kernel again for a pointer that is not aligned to 16 bytes.
_ALIGNMENT = 4


@dataclass(frozen=True)
class StateShape:
    """The sizes that kernel launches depend on. One graph serves every batch that is padded to them."""

    rows: int
    sequences: int
    conv_width: int
    # The most committed tokens that a sequence adds, or 0 if the batch is not known yet.
    longest_trunk: int = 0

    @property
    def sequence_fields(self) -> int:
        return HISTORIES + WRITES * (self.conv_width - 1)

    @property
    def sequences_start(self) -> int:
        size = self.rows * (self.conv_width + 1)
        return size + -size % _ALIGNMENT

    @property
    def lists_start(self) -> int:
        size = self.sequences_start + self.sequences * self.sequence_fields
        return size + -size % _ALIGNMENT


class StateMetadata:
    """Named views of the buffer on the device."""

    def __init__(self, buffer: torch.Tensor, shape: StateShape) -> None:
        self.shape = shape
        self.rows = buffer
        self.sequences = buffer[shape.sequences_start :]
        self.lists = buffer[shape.lists_start :]


class StateBuffer:
    """The buffer that graphs read, for passes of up to `max_rows`. Its address never changes."""

    def __init__(self, cache: StateCache, max_rows: int) -> None:
        self._cache = cache
        size = self._shape_for(max_rows).lists_start + NODE_FIELDS * cache.record_count + 1
        self._buffer = torch.zeros(size, dtype=torch.int32, device=cache.device)

    def _shape_for(self, rows: int) -> StateShape:
        """Each row may be a sequence of its own."""
        return StateShape(rows, rows, self._cache.spec.conv_width)

    def views_for(self, rows: int) -> StateMetadata:
        return StateMetadata(self._buffer, self._shape_for(rows))

    def upload(self, batch: Batch, rows: int) -> None:
        """Copies in the metadata of `batch`, padded to `rows`. It does not wait for the device."""
        on_host = _build(batch, self._cache, self._shape_for(rows))
        self._buffer[: len(on_host)].copy_(on_host, non_blocking=True)


def upload_states(batch: Batch, cache: StateCache) -> StateMetadata:
    """Returns a batch's metadata with no padding, in a new tensor. It does not wait for the device."""
    shape = StateShape(
        rows=len(batch.token_ids),
        sequences=len(batch.query_lens),
        conv_width=cache.spec.conv_width,
        longest_trunk=int((batch.trunks - batch.first_slots).max(initial=0)),
    )
    return StateMetadata(_build(batch, cache, shape).to(cache.device, non_blocking=True), shape)


def _build(batch: Batch, cache: StateCache, shape: StateShape) -> torch.Tensor:
    """Returns the buffer for `batch`, on the host. Padding reads and writes nothing in the cache."""
    layout = StateLayout.of(batch, cache)
    access = layout.access
    trees = batch.trees
    rows = np.column_stack((layout.row_inputs, layout.row_records))
    fields = (
        starts_of(batch.query_lens),
        access.sources,
        starts_of(access.path_lens),
        access.path_lens,
        len(access.path_records) + NODE_FIELDS * starts_of(trees.sizes),
        layout.cached_nodes,
        trees.sizes,
        access.destinations,
        access.write_steps,
        layout.histories.reshape(len(trees.sizes), shape.sequence_fields - HISTORIES),
    )
    sequences = np.column_stack(fields)
    nodes = np.column_stack((access.node_records, trees.parents))
    # The last entry keeps the lists from being an empty tensor, which has no address.
    lists = np.concatenate((access.path_records, nodes.ravel(), (-1,)))

    buffer = np.full(shape.lists_start + len(lists), -1, np.int32)
    buffer[: rows.size] = rows.ravel()
    buffer[shape.sequences_start : shape.sequences_start + sequences.size] = sequences.ravel()
    buffer[shape.lists_start :] = lists
    return pinned_for(cache.device, torch.from_numpy(buffer))
