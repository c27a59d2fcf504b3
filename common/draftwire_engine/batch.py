"""A ragged batch: the rows that several sequences add in one forward pass."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np
import torch

from draftwire_accept.ragged import NO_INTS, Bools, Ints, PackedTrees, spread, starts_of
from draftwire_engine.cache.blocks import BLOCK_SLOTS, blocks_for
from draftwire_engine.cache.states import NO_STATE, StateAccess


@dataclass(frozen=True)
class Segment:
    """One sequence's new rows, which fill consecutive slots from `first_slot` on.

    A sequence's slots hold a linear trunk, and then a tree of guesses. Node i of the tree lies in
    slot `trunk + i`, attends to the trunk and its ancestors, and takes its position from its depth.
    Earlier passes may already have computed the first nodes.

    Segments are the readable form of a `Batch`, for start-up checks and the reference attention.
    """

    # The sequence's block table.
    blocks: Sequence[int]
    first_slot: int
    token_ids: Sequence[int]
    # The parent of each node in the whole tree, with -1 for the trunk's last token.
    parents: Sequence[int] = ()
    # The new rows whose logits are wanted, in ascending order.
    logits_indices: Sequence[int] = ()
    # In a recurrent model, the state that holds the trunk so far, and that the pass advances.
    state: int = NO_STATE

    @property
    def end_slot(self) -> int:
        return self.first_slot + len(self.token_ids)

    @property
    def trunk(self) -> int:
        """The number of slots before the tree."""
        return self.end_slot - len(self.parents)

    def node_positions(self) -> list[int]:
        """Returns the position of each node in the whole tree."""
        positions: list[int] = []
        for parent in self.parents:
            positions.append(positions[parent] + 1 if parent >= 0 else self.trunk)
        return positions

    def positions(self) -> list[int]:
        """Returns the position of each new row."""
        trunk = self.trunk
        cached_nodes = max(0, self.first_slot - trunk)
        return [*range(self.first_slot, trunk), *self.node_positions()[cached_nodes:]]


def synthetic_segment(
    rows: int,
    vocab_size: int,
    *,
    context: int = 0,
    as_guesses: bool = False,
    all_logits: bool = True,
) -> Segment:
    """Returns `rows` made-up rows behind `context` cached tokens, for timing or sizing a pass.

    With `as_guesses`, the rows after the first are a chain of guesses. Without `all_logits`, only
    the last row gets logits. The pass overwrites the cache's first blocks and its first state, so
    they must be unused.
    """
    return Segment(
        blocks=range(blocks_for(context + rows)),
        first_slot=context,
        # The tokens vary, so that a mixture of experts reads as many experts as it would in use.
        token_ids=[row % vocab_size for row in range(rows)],
        parents=range(-1, rows - 2) if as_guesses else (),
        logits_indices=range(rows) if all_logits else (rows - 1,),
        state=0,
    )


@dataclass(frozen=True)
class Batch:
    """The input of one forward pass: the sequences' new rows, laid end to end with no padding.

    Each sequence's rows and slots are laid out as `Segment` describes.
    """

    token_ids: Ints  # [rows]
    positions: Ints  # [rows]
    query_lens: Ints  # [sequences], how many rows each adds
    first_slots: Ints  # [sequences], the slot of each one's first new row
    # Each sequence's whole tree, including the nodes that earlier passes have cached.
    trees: PackedTrees
    # [sequences, width]. Entries past a sequence's last slot are never read.
    block_tables: Ints
    # The rows whose logits are wanted, in the order in which they are returned.
    logits_indices: Ints = field(default_factory=lambda: NO_INTS)
    # [sequences]. Each one's index from pass to pass, by which a GPU keeps its block table.
    seqs: Ints | None = None
    # Like `block_tables`, for the layers with windows if the cache has a pool for them.
    window_tables: Ints | None = None
    # What the delta nets of a recurrent model read and write.
    states: StateAccess | None = None
    # [rows]. Token ids that a GPU has chosen and the host has not read, which replace `token_ids`.
    # Only a pass on the Triton kernels takes them.
    unread_token_ids: torch.Tensor | None = None

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> Self:
        width = max((len(segment.blocks) for segment in segments), default=0)
        block_tables = np.zeros((len(segments), width), np.int32)
        for table, segment in zip(block_tables, segments, strict=True):
            if segment.end_slot > len(segment.blocks) * BLOCK_SLOTS:
                raise ValueError("a segment's rows run past its blocks")
            table[: len(segment.blocks)] = segment.blocks
        query_lens = _joined([len(segment.token_ids)] for segment in segments)
        first_slots = _joined([segment.first_slot] for segment in segments)
        trees = PackedTrees.of([_tree_of(segment) for segment in segments])
        states = _joined([segment.state] for segment in segments)
        trunks = first_slots + query_lens - trees.sizes
        return cls(
            token_ids=_joined(segment.token_ids for segment in segments),
            positions=_joined(segment.positions() for segment in segments),
            query_lens=query_lens,
            first_slots=first_slots,
            trees=trees,
            block_tables=block_tables,
            logits_indices=_joined(
                [first_row + row for row in segment.logits_indices]
                for first_row, segment in zip(starts_of(query_lens), segments, strict=True)
            ),
            states=StateAccess.in_place(states, first_slots, trunks, len(trees.parents)),
        )

    @property
    def end_slots(self) -> Ints:
        return self.first_slots + self.query_lens

    @property
    def trunks(self) -> Ints:
        """The number of slots before each sequence's tree."""
        return self.end_slots - self.trees.sizes

    def with_logits_for(self, owners: Ints, offsets: Ints) -> Self:
        """Asks for the logits of node `offsets[i]` in the tree of sequence `owners[i]`, in that order.

        An offset of -1 is the trunk's last token. Each must be one of this pass's rows.
        """
        first_node_rows = self.query_lens.cumsum() - self.trees.sizes
        return replace(self, logits_indices=first_node_rows[owners] + offsets)

    def with_logits_for_trees(self, do_sample: Bools) -> Self:
        """Asks for the logits of the trunk's last token and all guesses, where `do_sample` is true."""
        owners, offsets = spread((self.trees.sizes + 1) * do_sample)
        return self.with_logits_for(owners, offsets - 1)

    def with_window_tables(self, block_count: int) -> Self:
        """Returns the batch with tables for a window pool of `block_count` blocks, if that is not 0.

        A batch that was made from segments has none. Its own blocks are wrapped around into the
        pool, which must therefore be unused. Block 0 stays apart from all others.
        """
        if not block_count or self.window_tables is not None:
            return self
        wrapped = (self.block_tables - 1) % (block_count - 1) + 1
        return replace(self, window_tables=np.where(self.block_tables, wrapped, 0))

    def in_window_pool(self, block_count: int) -> Self:
        """Returns the batch as the layers see it that have a window pool of `block_count` blocks."""
        if not block_count:
            return self
        tables = self.with_window_tables(block_count).window_tables
        assert tables is not None
        return replace(self, block_tables=tables)

    def check_blocks(self) -> None:
        """Raises if the block tables are too narrow. Native kernels would write out of bounds."""
        if self.end_slots.max(initial=0) > self.block_tables.shape[1] * BLOCK_SLOTS:
            raise ValueError("a sequence's rows run past its blocks")

    @cached_property
    def segments(self) -> list[Segment]:
        """The same batch as a Python object for each sequence. It is too slow for a fast path."""
        segments = []
        for index, first_row in enumerate(starts_of(self.query_lens).tolist()):
            first_slot = int(self.first_slots[index])
            rows = int(self.query_lens[index])
            wanted = np.unique(self.logits_indices) - first_row
            segments.append(
                Segment(
                    blocks=self.block_tables[index, : blocks_for(first_slot + rows)].tolist(),
                    first_slot=first_slot,
                    token_ids=self.token_ids[first_row : first_row + rows].tolist(),
                    parents=self.trees.tree(index)[1],
                    logits_indices=wanted[(wanted >= 0) & (wanted < rows)].tolist(),
                )
            )
        return segments


def _joined(lists: Iterable[Iterable[int]]) -> Ints:
    return np.fromiter(chain.from_iterable(lists), np.int64)


def _tree_of(segment: Segment) -> tuple[list[int], Sequence[int]]:
    """Returns a segment's guesses and their parents. A cached node's token is not needed, and is 0."""
    nodes = len(segment.parents)
    padded = [0] * nodes + list(segment.token_ids)
    return padded[len(padded) - nodes :], segment.parents
