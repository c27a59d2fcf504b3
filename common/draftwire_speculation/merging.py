"""Merges two sources' trees of guesses into one tree for each request."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from draftwire_accept.ragged import Floats, Ints
from draftwire_speculation.forest import Forest

# No source is taken to be surer than this that one of a node's children is right.
_LEAST_DOUBT = 1e-3
_TOKEN_BITS = 31


def merge(first: Forest, second: Forest) -> Forest:
    """Returns the nodes of `first`, and then those of `second` whose paths `first` lacks.

    Each source gives a guess odds against "none of these siblings", and the odds add up. So a guess
    that both make becomes likelier, rival guesses share their chance, and the rest keep theirs.
    """
    if not (len(first) and len(second)):
        return first if len(first) else second
    new_index = _twins(first, second)
    is_new = new_index < 0
    new_index[is_new] = len(first) + np.arange(np.count_nonzero(is_new))
    added = second.take(is_new.nonzero()[0])
    added.parents = np.where(second.parents < 0, -1, new_index[second.parents])[is_new]

    merged = replace(first)
    merged.extend(added)
    odds = np.zeros(len(merged))
    odds[: len(first)] = _odds(first)
    odds[new_index] += _odds(second)
    merged.p_given_parent = odds / (1 + _sum_over_siblings(merged, odds))
    return merged


def _families(forest: Forest) -> Ints:
    """Returns a number that siblings share: their parent, or for top nodes one past all nodes."""
    return np.where(forest.parents < 0, len(forest) + forest.tree_ids, forest.parents)


def _sum_over_siblings(forest: Forest, values: Floats) -> Floats:
    families = _families(forest)
    return np.bincount(families, values).astype(float)[families]


def _odds(forest: Forest) -> Floats:
    doubt = 1 - _sum_over_siblings(forest, forest.p_given_parent)
    odds: Floats = forest.p_given_parent / np.maximum(doubt, _LEAST_DOUBT)
    return odds


def _twins(first: Forest, second: Forest) -> Ints:
    """Returns, for each node of `second`, the node of `first` that has the same path, or -1."""
    edges = _families(first) << _TOKEN_BITS | first.token_ids
    order = edges.argsort()
    twins = np.full(len(second), -1)
    nodes = (second.parents < 0).nonzero()[0]
    families = len(first) + second.tree_ids[nodes]
    # Each round goes one level down, below the nodes that have just found a twin.
    while len(nodes):
        wanted = families << _TOKEN_BITS | second.token_ids[nodes]
        places = order[np.minimum(edges.searchsorted(wanted, sorter=order), len(first) - 1)]
        twins[nodes] = np.where(edges[places] == wanted, places, -1)
        is_below = (second.depths == second.depths[nodes[0]] + 1) & (twins[second.parents] >= 0)
        nodes = is_below.nonzero()[0]
        families = twins[second.parents[nodes]]
    return twins
