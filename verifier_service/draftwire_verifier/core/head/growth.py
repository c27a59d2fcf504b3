"""Grows the head's trees level by level, for as long as another level is worth its time."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from draftwire_accept.ragged import Bools, Floats, Ints
from draftwire_speculation.forest import likeliest_first, ranks_within
from draftwire_speculation.pricing import PRICED_GUESSES, Outlook
from draftwire_verifier.core.head.candidates import Calibration, Candidates
from draftwire_verifier.core.head.context import CommittedRows
from draftwire_verifier.core.head.expanders import NODES_A_LEVEL, Expander
from draftwire_verifier.core.head.policy import Estimate
from draftwire_verifier.core.sequences import AUTOMATIC, Sequences

# A node is expanded only if its best child should gain this many tokens more than its row costs.
_LEAST_GAIN = 0.02
# A row's price is averaged over this many rows, since a pass's cost rises in steps.
_PRICED_TOGETHER = 4


class TreeGrower:
    """Chooses the nodes to expand, by the rule in `draftwire_speculation.pricing`."""

    def __init__(
        self,
        expander: Expander,
        sequences: Sequences,
        max_depth: int | None,
        clock: Callable[[], float],
    ) -> None:
        self.calibration = Calibration()
        # How often the head's first choice is right.
        self.acceptance = Estimate(0.7, weight=4, memory=100)
        self._level_seconds = Estimate(0.0, weight=0, memory=16)
        self._expander = expander
        self._sequences = sequences
        self._max_depth = min(expander.max_depth, max_depth or expander.max_depth)
        self._clock = clock

    def max_depths(self, seqs: Ints) -> Ints:
        """Returns the most guesses on one path that could be verified and become output."""
        sequences = self._sequences
        room = sequences.max_lengths[seqs] - sequences.inputs.lengths[seqs] - 1
        sizes = sequences.max_draft_tokens[seqs]
        depths: Ints = np.minimum(room, np.where(sizes == AUTOMATIC, PRICED_GUESSES, sizes))
        return np.minimum(depths, self._max_depth)

    def grow(self, rows: CommittedRows, outlook: Outlook) -> Candidates:
        """Returns a tree for each of the rows' sequences, whose id is its `seq`."""
        seqs = rows.seqs
        max_depths = self.max_depths(seqs)
        trees = Candidates.none()
        roots = np.full(len(seqs), -1)
        self.calibration.add_level(
            trees, np.arange(len(seqs)), roots, 0, self._expander.start(rows)
        )
        for depth in range(1, max_depths.max()):
            started = self._clock()
            nodes = self._worth_expanding(trees, seqs, depth < max_depths, depth, outlook)
            if not len(nodes):
                break
            ranking = self._expander.expand(trees, nodes)
            self.calibration.add_level(trees, trees.tree_ids[nodes], nodes, depth, ranking)
            self._level_seconds.add_seconds(self._clock() - started)
        trees.tree_ids = seqs[trees.tree_ids]
        return trees

    def _worth_expanding(
        self, trees: Candidates, seqs: Ints, can_grow: Bools, depth: int, outlook: Outlook
    ) -> Ints:
        """Returns the deepest nodes whose children, at `depth`, should be ranked now."""
        nodes = ((trees.depths == depth - 1) & can_grow[trees.tree_ids]).nonzero()[0]
        nodes = nodes[likeliest_first(trees.tree_ids[nodes], trees.p_paths[nodes])]
        nodes = np.sort(nodes[ranks_within(trees.tree_ids[nodes]) < NODES_A_LEVEL])
        node_seqs = seqs[trees.tree_ids[nodes]]
        gains = trees.p_paths[nodes] * self.acceptance.mean - _row_price(outlook, depth)
        sizes = self._sequences.max_draft_tokens[node_seqs]
        is_fixed = sizes != AUTOMATIC
        is_wanted = gains > _LEAST_GAIN
        if is_fixed.any():
            # A fixed window takes its likeliest nodes at any price, and a child comes after its parent.
            is_wanted = np.where(is_fixed, _ranks_in_trees(trees)[nodes] < sizes - 1, is_wanted)
        is_wanted &= ~self._sequences.inputs.ends_with(node_seqs, trees.token_ids[nodes])

        all_streams_rate = outlook.running_requests * outlook.tokens_per_second
        pays = gains[is_wanted].sum() > all_streams_rate * self._level_seconds.mean
        if not (pays or is_fixed[is_wanted].any()):
            # Only a level that runs is timed, so one that once looked slow must look faster in time.
            self._level_seconds.fade()
            return nodes[:0]
        has_room: Bools = self._expander.reserve(node_seqs[is_wanted], depth)
        wanted: Ints = nodes[is_wanted][has_room]
        return wanted


def _row_price(outlook: Outlook, guesses: int) -> float:
    """Returns what one more guess costs in tokens, in a window that has so many already."""
    guesses = min(guesses, PRICED_GUESSES - _PRICED_TOGETHER)
    costs: Floats = outlook.window_costs[guesses : guesses + _PRICED_TOGETHER + 1]
    return float(((costs[1:] - costs[0]) / np.arange(1, len(costs))).min())


def _ranks_in_trees(trees: Candidates) -> Ints:
    """Numbers each tree's nodes from its likeliest."""
    order = likeliest_first(trees.tree_ids, trees.p_paths)
    ranks = np.empty_like(order)
    ranks[order] = ranks_within(trees.tree_ids[order])
    return ranks
