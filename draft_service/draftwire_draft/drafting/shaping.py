"""Chooses which guesses to send and which to grow, by the rule in `draftwire_speculation.pricing`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from draftwire_accept.ragged import Bools, Floats, Ints
from draftwire_draft.drafting.streams import Streams
from draftwire_speculation.forest import MAX_NODES, along_paths, likeliest_first, ranks_within
from draftwire_speculation.guess_trees import GuessTrees
from draftwire_speculation.pricing import best_sizes

# How many of a tree's nodes one step of the model expands.
_NODES_A_STEP = 3
_NODES_A_STEP_AHEAD = 6
# The probability that a model's first choice gets when it turns out well.
_GOOD_GUESS = 0.9
# Nothing less likely than this is drafted ahead.
_AHEAD_FLOOR = 0.01


class Selection(NamedTuple):
    """The guesses that are worth verifying, for each of some windows."""

    nodes: Ints  # by window, and the likeliest first
    owners: Ints  # each node's window
    surpluses: Floats  # each window's expected tokens, less the cost of its rows
    p_paths: Floats  # [windows, n]: the probabilities of all that was considered, falling


class Growth(NamedTuple):
    """The nodes that the model should expand next."""

    nodes: Ints
    gains: Floats  # for each sequence, the tokens that its window should gain
    is_growing: Bools  # for each sequence, whether any of `nodes` is its


def _select(streams: Streams, seqs: Ints, nodes: Ints, owners: Ints, p_paths: Floats) -> Selection:
    """Takes the best of `nodes` for each window. Window i is priced as sequence `seqs[i]`."""
    order = likeliest_first(owners, p_paths)
    ranks = ranks_within(owners[order])
    width = min(ranks.max(initial=0) + 1, MAX_NODES)
    order = order[ranks < width]
    ranks = ranks[ranks < width]
    owners = owners[order]
    table = np.zeros((len(seqs), width))
    table[owners, ranks] = p_paths[order]
    sizes, surpluses = best_sizes(table, streams.window_costs[seqs, : width + 1])
    is_taken = ranks < sizes[owners]
    return Selection(nodes[order[is_taken]], owners[is_taken], surpluses, table)


def windows_of(trees: GuessTrees, streams: Streams, seqs: Ints) -> Selection:
    """Returns each sequence's window as its tree stands. `seqs` must ascend."""
    nodes = trees.nodes
    could_pay = nodes.p_paths >= streams.cheapest_guess[nodes.trees]
    guesses = (could_pay & trees.of(seqs) & (nodes.parents >= 0)).nonzero()[0]
    owners = seqs.searchsorted(nodes.trees[guesses])
    return _select(streams, seqs, guesses, owners, nodes.p_paths[guesses])


def next_growth(
    trees: GuessTrees, streams: Streams, seqs: Ints, model_depths: Ints, acceptance: float
) -> Growth:
    """Returns the nodes whose children could enter a window, and what expanding them should gain.

    A node that a text proposer continues with confidence has little to gain, so the model is not run
    while the lookup keeps hitting. `model_depths` is the deepest that the model can go for each.
    """
    nodes = trees.nodes
    window = windows_of(trees, streams, seqs)
    leaves = np.concatenate((trees.roots(seqs), window.nodes))
    leaves = leaves[~nodes.expanded[leaves]]
    owners = seqs.searchsorted(nodes.trees[leaves])
    is_open = trees.can_grow(leaves) & (nodes.depths[leaves] <= model_depths[owners])
    covered = np.bincount(nodes.parents + 1, nodes.p_given_parent, len(nodes) + 1)[leaves + 1]
    hoped_for = nodes.p_paths[leaves] * (1 - covered) * _GOOD_GUESS * is_open

    # Each window is priced again, with a good child for each of its best few leaves.
    order = likeliest_first(owners, hoped_for)
    ranks = ranks_within(owners[order])
    is_best = (ranks < _NODES_A_STEP) & (hoped_for[order] > 0)
    best = order[is_best]
    children = np.zeros((len(seqs), _NODES_A_STEP))
    children[owners[best], ranks[is_best]] = hoped_for[best]
    table = -np.sort(-np.concatenate((window.p_paths, children), axis=1))[:, :MAX_NODES]
    sizes, surpluses = best_sizes(table, streams.window_costs[seqs, : table.shape[1] + 1])
    last_taken = np.where(sizes > 0, table[np.arange(len(seqs)), sizes - 1], np.inf)
    chosen = best[hoped_for[best] >= last_taken[owners[best]]]

    gains = (surpluses - window.surpluses) * (acceptance / _GOOD_GUESS)
    return Growth(leaves[chosen], gains, np.bincount(owners[chosen], minlength=len(seqs)) > 0)


def ahead_growth(trees: GuessTrees, seqs: Ints, model_depths: Ints) -> Ints:
    """Returns the likeliest unexpanded nodes anywhere, below the running pass's outcomes too."""
    nodes = trees.nodes
    trees.roots(seqs)
    leaves = (trees.of(seqs) & ~nodes.expanded & (nodes.p_paths >= _AHEAD_FLOOR)).nonzero()[0]
    owners = seqs.searchsorted(nodes.trees[leaves])
    leaves = leaves[trees.can_grow(leaves) & (nodes.depths[leaves] <= model_depths[owners])]
    leaves = leaves[likeliest_first(nodes.trees[leaves], nodes.p_paths[leaves])]
    return leaves[ranks_within(nodes.trees[leaves]) < _NODES_A_STEP_AHEAD]


def ahead_windows(trees: GuessTrees, streams: Streams, seqs: Ints, worth_of_waiting: float) -> Ints:
    """Returns the running pass's guesses, and a window below each of its likely outcomes.

    An outcome is a token that the pass may commit after the guesses that it accepts. A usable guess
    ends the verifier's wait, so an outcome's window is sent only if its surplus is at least
    `worth_of_waiting`. The nodes are sorted by sequence.
    """
    nodes = trees.nodes
    is_ours = trees.of(seqs)
    is_verified = nodes.in_pass | (nodes.parents < 0)
    is_outcome = is_ours & ~is_verified & is_verified[nodes.parents]
    outcomes = (is_outcome & (nodes.p_paths >= _AHEAD_FLOOR)).nonzero()[0]
    outcomes = outcomes[likeliest_first(nodes.trees[outcomes], nodes.p_paths[outcomes])]

    # A path has at most one outcome, so the sum along it names that one.
    marks = np.zeros(len(nodes), np.int64)
    marks[outcomes] = 1 + np.arange(len(outcomes))
    outcome_above = along_paths(nodes.parents, marks, np.add) - 1
    below = ((outcome_above >= 0) & ~is_outcome & (nodes.p_paths > 0)).nonzero()[0]
    owners = outcome_above[below]
    p_given_outcome = nodes.p_paths[below] / nodes.p_paths[outcomes[owners]]
    windows = _select(streams, nodes.trees[outcomes], below, owners, p_given_outcome)

    sizes = np.bincount(windows.owners, minlength=len(outcomes))
    is_worthwhile = (sizes > 0) & (windows.surpluses >= worth_of_waiting)
    chosen = np.concatenate(
        (
            (is_ours & nodes.in_pass & (nodes.parents >= 0)).nonzero()[0],
            outcomes[is_worthwhile],
            windows.nodes[is_worthwhile[windows.owners]],
        )
    )
    chosen = chosen[nodes.trees[chosen].argsort(kind="stable")]
    return chosen[ranks_within(nodes.trees[chosen]) < MAX_NODES]
