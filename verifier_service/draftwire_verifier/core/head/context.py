"""Keeps the head's cache level with the target's, from the hidden states of each pass."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from draftwire_accept import InputBatch
from draftwire_accept.ragged import Bools, Ints, PackedTrees, spread, starts_of
from draftwire_engine.batch import Batch
from draftwire_engine.block_tables import BlockTables
from draftwire_engine.devices import indices_on
from draftwire_engine.heads.runners import HeadRunner, StepRunner
from draftwire_verifier.core.commit import Commit
from draftwire_verifier.core.scheduler import Plan

# The backlog is written when its passes have this many rows, which makes a write's fixed cost small.
_BACKLOG_ROWS = 256


@dataclass(frozen=True)
class CommittedRows:
    """The rows of a pass that are now context: its committed tokens, and then the accepted guesses."""

    hidden_states: torch.Tensor  # of the whole pass, rejected guesses included
    seqs: Ints  # [sequences]
    counts: Ints  # [sequences]
    indices: Ints  # [rows], into `hidden_states`
    positions: Ints  # [rows]
    next_ids: Ints  # [rows], the token after each

    @classmethod
    def of(
        cls,
        hidden_states: torch.Tensor,
        plan: Plan,
        commit: Commit | None,
        tables: BlockTables,
        inputs: InputBatch,
    ) -> Self:
        """`tables` and `inputs` must already have the pass's results."""
        counts = plan.trunk_rows.copy()
        if commit:
            counts[plan.do_sample] += commit.num_accepted
        owners, offsets = spread(counts)
        positions = (tables.num_computed[plan.seqs] - counts)[owners] + offsets
        indices = starts_of(plan.trunk_rows + plan.guesses.sizes)[owners] + offsets
        if commit and commit.num_accepted.any():
            depths = offsets - plan.trunk_rows[owners]
            is_guess = depths >= 0
            depths = depths[is_guess]
            sampled = (plan.do_sample.cumsum() - 1)[owners[is_guess]]
            indices[is_guess] += commit.acceptance.nodes[sampled, depths] - depths
        # A request that has just ended may have no next token. Nothing will read that entry.
        next_ids = inputs.token_ids[plan.seqs[owners], positions + 1]
        return cls(hidden_states, plan.seqs, counts, indices, positions, next_ids)

    def keep(self, kept: Bools) -> Self:
        """Returns the rows of some of the sequences."""
        if kept.all():
            return self
        rows = kept.repeat(self.counts)
        return replace(
            self,
            seqs=self.seqs[kept],
            counts=self.counts[kept],
            indices=self.indices[rows],
            positions=self.positions[rows],
            next_ids=self.next_ids[rows],
        )

    def run(self, runner: StepRunner, tables: BlockTables) -> tuple[torch.Tensor, torch.Tensor]:
        """Steps the head over the rows. Returns the logits and features of each sequence's last."""
        batch = replace(
            empty_batch(tables, self.seqs),
            token_ids=self.next_ids,
            positions=self.positions,
            query_lens=self.counts,
            first_slots=self.positions[starts_of(self.counts)],
            logits_indices=self.counts.cumsum() - 1,
        )
        taps = self.hidden_states[indices_on(runner.cache.device, self.indices)]
        return runner.step(batch, runner.project(taps))


def reserve_slots(tables: BlockTables, seqs: Ints, count: int) -> Bools:
    """Takes spare blocks for `count` entries past the committed ones. Returns which sequences have them.

    A head's entries go by the main pool alone. So this and `guess_batch` pass over the pools that
    subclasses add for the target's windows and recurrent states.
    """
    return BlockTables.grow(tables, seqs, tables.num_computed[seqs] + count)


def guess_batch(
    tables: BlockTables, seqs: Ints, trees: PackedTrees, num_cached: Ints | None = None
) -> Batch:
    """Lays out the guesses that follow the first `num_cached` of each tree."""
    return BlockTables.batch(tables, seqs, np.zeros_like(seqs), trees, num_cached)


def empty_batch(tables: BlockTables, seqs: Ints) -> Batch:
    """Returns a batch that has the sequences' block tables, and no rows yet."""
    return guess_batch(tables, seqs, PackedTrees.empty(len(seqs)))


class Backlog:
    """Writes the cache entries of rows that no draft starts from, many passes' worth at a time.

    Every request needs them, even a plain one, since another may take its blocks as a prefix. They
    need only be there when the head next runs, so a head that rests costs a pass next to nothing.
    """

    def __init__(self, runner: HeadRunner, tables: BlockTables) -> None:
        self._runner = runner
        self._tables = tables
        self._passes: list[tuple[CommittedRows, Ints]] = []  # with each row's physical slot
        self._num_rows = 0

    @property
    def is_full(self) -> bool:
        return self._num_rows >= _BACKLOG_ROWS

    def add(self, rows: CommittedRows) -> None:
        """The sequences must still have their blocks."""
        if not len(rows.seqs):
            return
        if isinstance(self._runner, StepRunner) and not self._runner.can_store:
            rows.run(self._runner, self._tables)
            return
        slots = self._tables.slot_mapping(rows.seqs.repeat(rows.counts), rows.positions)
        self._passes.append((rows, slots))
        self._num_rows += len(rows.hidden_states)

    def write(self) -> None:
        if not self._passes:
            return
        passes = [rows for rows, _ in self._passes]
        slots = np.concatenate([slots for _, slots in self._passes])
        self._passes = []
        self._num_rows = 0
        # A block may have changed hands meanwhile, and then its last owner's entries count.
        slots, from_end = np.unique(slots[::-1], return_index=True)
        kept = -1 - from_end
        first_rows = starts_of(np.array([len(rows.hidden_states) for rows in passes]))
        indices = [rows.indices + first for rows, first in zip(passes, first_rows, strict=True)]
        hidden_states = torch.cat([rows.hidden_states for rows in passes])
        self._runner.store(
            hidden_states[indices_on(hidden_states.device, np.concatenate(indices)[kept])],
            np.concatenate([rows.next_ids for rows in passes])[kept],
            np.concatenate([rows.positions for rows in passes])[kept],
            slots,
        )
