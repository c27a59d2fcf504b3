"""Ranks what follows the nodes of the head's trees, one level at a time, for each kind of head.

Every ranking adds the request's own noise and applies its sampling options, as the target will.
"""

from __future__ import annotations

import abc
from dataclasses import replace

import numpy as np
import torch

from draftwire_accept import InputBatch
from draftwire_accept.interface import Backend
from draftwire_accept.ragged import NO_INTS, Bools, Ints, PackedTrees, spread
from draftwire_engine.block_tables import BlockTables
from draftwire_engine.devices import indices_on
from draftwire_engine.heads.runners import BlockRunner, HeadRunner, StepRunner
from draftwire_speculation.forest import Forest, ranks_within
from draftwire_verifier.core.head.candidates import CANDIDATES, Candidates, Ranking
from draftwire_verifier.core.head.context import (
    CommittedRows,
    empty_batch,
    guess_batch,
    reserve_slots,
)

NODES_A_LEVEL = 3
"""The most nodes of one tree that are expanded at each depth."""

# The most steps of an autoregressive head for one tree.
_MAX_STEPS = 32


class Expander(abc.ABC):
    """Serves one draft at a time: `start`, and then `expand` for each further level.

    Tree i of a draft belongs to the i-th sequence of its `start`.
    """

    max_depth: int
    # The rows of the head's largest pass, for each request.
    rows_each: int
    # Whether `start` caches the rows that it is given. If not, the caller must have done so.
    caches_rows = False

    def __init__(
        self, tables: BlockTables, inputs: InputBatch, backend: Backend, vocab_size: int
    ) -> None:
        self._tables = tables
        self._inputs = inputs
        self._backend = backend
        self._vocab_size = vocab_size
        self._seqs = NO_INTS
        # The nodes that have been expanded in this draft, in that order.
        self._expanded = NO_INTS

    @abc.abstractmethod
    def reserve(self, seqs: Ints, depth: int) -> Bools:
        """Takes spare blocks for the candidates at `depth`, and returns which sequences have them."""

    @abc.abstractmethod
    def start(self, rows: CommittedRows) -> Ranking:
        """Ranks what follows each sequence's newest token."""

    @abc.abstractmethod
    def expand(self, trees: Candidates, nodes: Ints) -> Ranking:
        """Ranks what follows some of the deepest nodes, which ascend and are sorted by tree."""

    def _begin(self, seqs: Ints) -> PackedTrees:
        self._seqs = seqs
        self._expanded = NO_INTS
        return PackedTrees.empty(len(seqs))

    def _paths_to(self, trees: Candidates, nodes: Ints) -> tuple[Ints, PackedTrees, Ints, Ints]:
        """Returns the sequences of `nodes`, and their trees of expanded nodes, which end with these.

        The last two results locate each of `nodes`: its tree among those, and its place in it.
        """
        self._expanded = np.concatenate((self._expanded, nodes))
        active, owners = np.unique(trees.tree_ids[nodes], return_inverse=True)
        new_tree_ids = np.full(len(self._seqs), -1)
        new_tree_ids[active] = np.arange(len(active))
        tree_ids = new_tree_ids[trees.tree_ids[self._expanded]]
        order = tree_ids.argsort(kind="stable")[np.count_nonzero(tree_ids < 0) :]
        expanded: Forest = trees.as_forest(self._expanded[order])
        expanded.tree_ids = tree_ids[order]
        packed = expanded.pack(len(active))
        offsets = (packed.sizes - np.bincount(owners))[owners] + ranks_within(owners)
        return self._seqs[active], packed, owners, offsets

    def _rank(
        self,
        logits: torch.Tensor,
        seqs: Ints,
        trees: PackedTrees,
        owners: Ints,
        offsets: Ints | int,
    ) -> Ranking:
        """`logits` has a row for node `offsets[i]` of tree `owners[i]`, with -1 for its root."""
        sampling = self._inputs.describe(seqs, trees, self._vocab_size)
        rows = sampling.first_rows[owners] + 1 + offsets
        logits = logits[:, : self._vocab_size]
        return Ranking(*self._backend.rank_batch(logits, sampling, rows, CANDIDATES))


class StepExpander(Expander):
    """For EAGLE-3 and MTP: each level is a step of the head, on its own output for the level above.

    A guess's entry lies past the committed ones, so the next pass's true entry overwrites it.
    """

    max_depth = _MAX_STEPS
    rows_each = NODES_A_LEVEL
    caches_rows = True

    def __init__(
        self,
        runner: StepRunner,
        tables: BlockTables,
        inputs: InputBatch,
        backend: Backend,
        vocab_size: int,
    ) -> None:
        super().__init__(tables, inputs, backend, vocab_size)
        self._runner = runner
        # The nodes of the last step, and the head's output for each.
        self._last_nodes = NO_INTS
        self._features = torch.empty(0)

    def reserve(self, seqs: Ints, depth: int) -> Bools:
        return reserve_slots(self._tables, seqs, depth * NODES_A_LEVEL)

    def start(self, rows: CommittedRows) -> Ranking:
        roots = self._begin(rows.seqs)
        logits, self._features = rows.run(self._runner, self._tables)
        return self._rank(logits, rows.seqs, roots, np.arange(len(rows.seqs)), -1)

    def expand(self, trees: Candidates, nodes: Ints) -> Ranking:
        parent_rows = trees.tree_ids[nodes]
        if len(self._expanded):
            parent_rows = self._last_nodes.searchsorted(trees.parents[nodes])
        self._last_nodes = nodes
        seqs, packed, owners, offsets = self._paths_to(trees, nodes)
        num_cached = packed.sizes - np.bincount(owners)
        batch = guess_batch(self._tables, seqs, packed, num_cached)
        features = self._features[indices_on(self._features.device, parent_rows)]
        logits, self._features = self._runner.step(batch.with_logits_for(owners, offsets), features)
        return self._rank(logits, seqs, packed, owners, offsets)


class BlockExpander(Expander):
    """For a head that fills a block in one pass. All nodes of one depth share that row of the block."""

    def __init__(
        self,
        runner: BlockRunner,
        tables: BlockTables,
        inputs: InputBatch,
        backend: Backend,
        vocab_size: int,
    ) -> None:
        super().__init__(tables, inputs, backend, vocab_size)
        self.max_depth = runner.config.num_guesses
        self.rows_each = max(runner.config.block_size, NODES_A_LEVEL)
        self._runner = runner

    def reserve(self, seqs: Ints, depth: int) -> Bools:
        if depth:
            return np.ones(len(seqs), bool)
        return reserve_slots(self._tables, seqs, self._runner.config.block_size)

    def _fill(self, seqs: Ints) -> tuple[Ints, torch.Tensor, torch.Tensor]:
        """Returns the newest tokens, and the states and logits of the blocks that follow them."""
        positions = self._tables.num_computed[seqs]
        newest_ids = self._inputs.token_ids[seqs, positions].astype(np.int64)
        batch = replace(
            empty_batch(self._tables, seqs),
            token_ids=newest_ids,
            positions=positions,
            query_lens=np.ones_like(seqs),
        )
        return newest_ids, *self._runner.fill(batch)

    def _rows_below(self, trees: Candidates, nodes: Ints) -> Ints:
        rows: Ints = trees.tree_ids[nodes] * self.max_depth + trees.depths[nodes] + 1
        return rows


class DFlashExpander(BlockExpander):
    """No row depends on the tokens before it, so one call ranks them all, and a level is a look-up."""

    def start(self, rows: CommittedRows) -> Ranking:
        newest_ids, _, logits = self._fill(rows.seqs)
        # The noise needs only each row's position, so any chain of tokens will do.
        sizes = np.full(len(rows.seqs), self.max_depth - 1)
        owners, depths = spread(sizes)
        chains = PackedTrees(sizes, newest_ids[owners], depths - 1, depths)
        owners, depths = spread(sizes + 1)
        logits = self._runner.logits_after(logits, NO_INTS)
        self._ranking = self._rank(logits, rows.seqs, chains, owners, depths - 1)
        return self._look_up(np.flatnonzero(depths == 0))

    def expand(self, trees: Candidates, nodes: Ints) -> Ranking:
        return self._look_up(self._rows_below(trees, nodes))

    def _look_up(self, rows: Ints) -> Ranking:
        return Ranking(self._ranking.token_ids[rows], self._ranking.noisy_logprobs[rows])


class DSparkExpander(BlockExpander):
    """Each node corrects its row's logits by its own token, so each level is ranked by itself."""

    def start(self, rows: CommittedRows) -> Ranking:
        roots = self._begin(rows.seqs)
        newest_ids, self._states, self._logits = self._fill(rows.seqs)
        owners = np.arange(len(rows.seqs))
        return self._rank_after(newest_ids, owners * self.max_depth, rows.seqs, roots, owners, -1)

    def expand(self, trees: Candidates, nodes: Ints) -> Ranking:
        rows = self._rows_below(trees, nodes)
        return self._rank_after(trees.token_ids[nodes], rows, *self._paths_to(trees, nodes))

    def _rank_after(
        self,
        previous_ids: Ints,
        rows: Ints,
        seqs: Ints,
        trees: PackedTrees,
        owners: Ints,
        offsets: Ints | int,
    ) -> Ranking:
        indices = indices_on(self._logits.device, rows)
        logits = self._runner.logits_after(self._logits[indices], previous_ids)
        if not self._runner.config.has_confidence:
            return self._rank(logits, seqs, trees, owners, offsets)
        confidences = self._runner.confidence(self._states[indices], previous_ids)
        ranking = self._rank(logits, seqs, trees, owners, offsets)
        return ranking._replace(confidences=confidences.float().cpu().numpy())


def expander_for(
    runner: HeadRunner, tables: BlockTables, inputs: InputBatch, backend: Backend, vocab_size: int
) -> Expander:
    if isinstance(runner, StepRunner):
        return StepExpander(runner, tables, inputs, backend, vocab_size)
    assert isinstance(runner, BlockRunner)
    kind = DSparkExpander if runner.config.markov_rank else DFlashExpander
    return kind(runner, tables, inputs, backend, vocab_size)
