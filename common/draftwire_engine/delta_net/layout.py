"""Works out where a pass finds each input of the delta nets' convolution, once for all layers.

A row reads its nearest ancestors, and not the rows before it. Those may be other rows, the records
of earlier guesses, or the history in its sequence's state. So an input is known by a *line*: one of
the cache's `inputs`, or past their end one of the pass's rows.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np

from draftwire_accept.ragged import Ints, spread, starts_of
from draftwire_engine.batch import Batch
from draftwire_engine.cache.states import NO_STATE, StateAccess, StateCache

NO_LINE = -1
"""An input before a sequence's first token, which counts as zero."""


@dataclass(frozen=True)
class StateLayout:
    """A batch's `StateAccess`, with the lines that follow from it."""

    access: StateAccess
    trunk_rows: Ints  # [sequences], the new rows that are committed tokens
    cached_nodes: Ints  # [sequences], the nodes that earlier passes have computed
    row_inputs: Ints  # [rows, conv_width], the lines that each row reads, the oldest first
    row_records: Ints  # [rows], the record that a guess leaves, or -1 in the trunk
    histories: Ints  # [sequences, WRITES, history], the lines that belong to each written state

    @classmethod
    def of(cls, batch: Batch, cache: StateCache) -> Self:
        access = batch.states
        if access is None:
            raise ValueError("a batch for a recurrent model must say which states it uses")
        # The kernels would write out of bounds.
        if access.destinations.max(initial=0) >= cache.state_count:
            raise ValueError("a sequence's state lies past the cache's")
        if access.node_records.max(initial=0) >= cache.record_count:
            raise ValueError("a batch has more guesses than the cache has records")
        history = cache.spec.history
        trees = batch.trees
        trunk_rows = np.maximum(batch.trunks - batch.first_slots, 0)
        cached_nodes = np.maximum(batch.first_slots - batch.trunks, 0)

        # A sequence's items are its history, its path, its trunk's new rows, and its nodes.
        chain_lens = history + access.path_lens + trunk_rows
        item_counts = chain_lens + trees.sizes
        first_items = starts_of(item_counts)
        lines = np.empty(item_counts.sum(), np.int64)
        previous = np.arange(len(lines)) - 1

        ages = np.arange(history)
        sources = access.sources[:, None]
        history_lines = np.where(sources == NO_STATE, NO_LINE, sources * history + ages)
        lines[first_items[:, None] + ages] = history_lines

        owners, offsets = spread(access.path_lens)
        path_lines = cache.first_record_line + access.path_records
        lines[first_items[owners] + history + offsets] = path_lines

        owners, offsets = spread(trees.sizes)
        first_nodes = (first_items + chain_lens)[owners]
        lines[first_nodes + offsets] = cache.first_record_line + access.node_records
        previous[first_nodes + offsets] = first_nodes + trees.parents
        records = np.full(len(lines), -1)
        records[first_nodes + offsets] = access.node_records

        # The new rows are each sequence's last items.
        owners, offsets = spread(batch.query_lens)
        items = (first_items + item_counts - batch.query_lens)[owners] + offsets
        lines[items] = cache.line_count + np.arange(len(items))
        ancestors = [items]
        for _ in range(history):
            ancestors.insert(0, previous[ancestors[0]])

        oldest_items = first_items[:, None] + access.write_steps
        return cls(
            access=access,
            trunk_rows=trunk_rows,
            cached_nodes=cached_nodes,
            row_inputs=lines[np.stack(ancestors, axis=1)],
            row_records=records[items],
            histories=lines[oldest_items[:, :, None] + ages],
        )
