"""Chooses which guesses to send and which to grow, by the rule in `draftwire_speculation.pricing`.

These are compiled loops. They take the `nodes` and `sizes` of `GuessTrees`, and the `window_costs` of
`Streams`. Lists of nodes are sorted by sequence, in the order of `seqs`.
"""

from __future__ import annotations

import math

import numpy as np

from draftwire_accept.ragged import Bools, Floats, Ints
from draftwire_speculation.jit import FloatTable, inner, kernel
from draftwire_speculation.nodes import Nodes

# How many of a tree's nodes one step of the model expands.
_NODES_A_STEP = 3
_NODES_A_STEP_AHEAD = 6
# The probability that a model's first choice gets when it turns out well.
_GOOD_GUESS = 0.9
# Nothing less likely than this is drafted ahead.
_AHEAD_FLOOR = 0.01
# Nothing less likely than this is sent, even into a row that costs nothing.
_LEAST_PROBABILITY = 1e-12


@inner
def _insert_sorted(values: list[float], items: list[int], value: float, item: int) -> None:
    """Keeps `values` rising, and `items` in step with it. Of equals, the older comes later."""
    values.append(value)
    items.append(item)
    index = len(values) - 1
    while index > 0 and values[index - 1] >= value:
        values[index] = values[index - 1]
        items[index] = items[index - 1]
        index -= 1
    values[index] = value
    items[index] = item


@inner
def _empty_lists() -> tuple[list[float], list[int]]:
    """Returns lists whose element types Numba can infer."""
    return [0.0 for _ in range(0)], [0 for _ in range(0)]


@inner
def _likeliest(nodes: Nodes, top: int, costs: Floats) -> tuple[list[float], list[int]]:
    """Returns the guesses below `top` that could be worth a row, the likeliest first.

    The probabilities are given that `top` is accepted.
    """
    limit = 0
    cheapest = math.inf
    while limit + 1 < len(costs) and costs[limit + 1] < math.inf:
        cheapest = min(cheapest, costs[limit + 1] - costs[limit])
        limit += 1
    p_paths, guesses = _empty_lists()
    frontier_p_paths, frontier = _empty_lists()
    parent = top
    while len(guesses) < limit:
        child = nodes[parent]["first_child"]
        while child >= 0:
            p_path = nodes[child]["p_path"] / nodes[top]["p_path"]
            if p_path >= max(cheapest, _LEAST_PROBABILITY):
                _insert_sorted(frontier_p_paths, frontier, p_path, child)
            child = nodes[child]["next_sibling"]
        if not frontier:
            break
        parent = frontier.pop()
        guesses.append(parent)
        p_paths.append(frontier_p_paths.pop())
    return p_paths, guesses


@inner
def _best_size(p_paths: list[float], costs: Floats) -> tuple[int, float]:
    """Returns how many of the falling `p_paths` have the largest surplus, and that surplus."""
    best_size = 0
    best_surplus = tokens = 0.0
    for size in range(1, min(len(p_paths) + 1, len(costs))):
        tokens += p_paths[size - 1]
        if tokens - costs[size] > best_surplus:
            best_size = size
            best_surplus = tokens - costs[size]
    return best_size, best_surplus


@kernel
def windows_of(
    nodes: Nodes, sizes: Ints, window_costs: FloatTable, seqs: Ints
) -> tuple[Ints, Floats, Floats]:
    """Returns the windows' guesses, and for each sequence its expected tokens and its surplus."""
    _, chosen = _empty_lists()
    expected_tokens = np.zeros(len(seqs))
    surpluses = np.zeros(len(seqs))
    for row, seq in enumerate(seqs):
        p_paths, guesses = _likeliest(nodes, seq * (len(nodes) // len(sizes)), window_costs[seq])
        size, surpluses[row] = _best_size(p_paths, window_costs[seq])
        expected_tokens[row] = surpluses[row] + window_costs[seq, size]
        for rank in range(size):
            chosen.append(guesses[rank])
    return np.array(chosen), expected_tokens, surpluses


@inner
def _hoped_for(nodes: Nodes, leaf: int) -> float:
    """Returns the `p_path` of a good new child, given what the text proposers have covered."""
    uncovered = 1.0
    child = nodes[leaf]["first_child"]
    while child >= 0:
        uncovered -= nodes[child]["p_given_parent"]
        child = nodes[child]["next_sibling"]
    p_path: float = nodes[leaf]["p_path"] * uncovered * _GOOD_GUESS
    return p_path


@kernel
def next_growth(
    nodes: Nodes,
    sizes: Ints,
    window_costs: FloatTable,
    seqs: Ints,
    max_depths: Ints,
    must_measure: Bools,
    acceptance: float,
) -> tuple[Ints, Floats]:
    """Returns the nodes whose children could enter a window, and the tokens that each window should gain.

    A node that a text proposer continues with confidence has little to gain, so the model is not run
    while the lookup keeps hitting. A root is always chosen where `must_measure`, with an infinite gain.
    """
    _, chosen = _empty_lists()
    gains = np.zeros(len(seqs))
    for row, seq in enumerate(seqs):
        root = seq * (len(nodes) // len(sizes))
        p_paths, guesses = _likeliest(nodes, root, window_costs[seq])
        size, surplus = _best_size(p_paths, window_costs[seq])
        hopes, leaves = _empty_lists()
        for rank in range(-1, size):
            leaf = guesses[rank] if rank >= 0 else root
            node = nodes[leaf]
            if node["depth"] < max_depths[row] and not (node["expanded"] or node["ends"]):
                _insert_sorted(hopes, leaves, _hoped_for(nodes, leaf), leaf)

        # The window is priced again with a good child for each of its best few leaves.
        best_surplus = surplus
        num_chosen = len(chosen)
        for _ in range(min(len(leaves), _NODES_A_STEP)):
            _insert_falling(p_paths, hopes.pop())
            _, new_surplus = _best_size(p_paths, window_costs[seq])
            if new_surplus <= best_surplus:
                break
            best_surplus = new_surplus
            chosen.append(leaves.pop())
        gains[row] = (best_surplus - surplus) * acceptance / _GOOD_GUESS
        if must_measure[row] and max_depths[row] > 0 and not nodes[root]["expanded"]:
            gains[row] = math.inf
            if len(chosen) == num_chosen:
                chosen.append(root)
    return np.array(chosen), gains


@inner
def _insert_falling(values: list[float], value: float) -> None:
    values.append(value)
    index = len(values) - 1
    while index > 0 and values[index - 1] < value:
        values[index] = values[index - 1]
        index -= 1
    values[index] = value


@kernel
def is_copying(nodes: Nodes, sizes: Ints, seqs: Ints, sure: float) -> Bools:
    """Returns where the text alone is `sure` of the next token, so that the model can sit out."""
    copying = np.zeros(len(seqs), np.bool_)
    for row, seq in enumerate(seqs):
        root = nodes[seq * (len(nodes) // len(sizes))]
        child = -1 if root["expanded"] else root["first_child"]
        while child >= 0:
            copying[row] |= nodes[child]["p_path"] > sure
            child = nodes[child]["next_sibling"]
    return copying


@kernel
def ahead_growth(nodes: Nodes, sizes: Ints, seqs: Ints, max_depths: Ints) -> Ints:
    """Returns the likeliest unexpanded nodes anywhere, below the running pass's outcomes too."""
    _, chosen = _empty_lists()
    for row, seq in enumerate(seqs):
        root = seq * (len(nodes) // len(sizes))
        p_paths, leaves = _empty_lists()
        for index in range(root, root + sizes[seq]):
            node = nodes[index]
            is_open = node["depth"] < max_depths[row] and not (node["expanded"] or node["ends"])
            if is_open and node["p_path"] >= _AHEAD_FLOOR:
                _insert_sorted(p_paths, leaves, node["p_path"], index)
        for _ in range(min(len(leaves), _NODES_A_STEP_AHEAD)):
            chosen.append(leaves.pop())
    return np.array(chosen)


@kernel
def ahead_windows(
    nodes: Nodes, sizes: Ints, window_costs: FloatTable, seqs: Ints, worth_of_waiting: float
) -> Ints:
    """Returns the running pass's guesses, and a window below each of its likely outcomes.

    An outcome is a token that the pass may commit after the guesses that it accepts. A usable guess
    ends the verifier's wait, so an outcome's window is sent only if its surplus is at least
    `worth_of_waiting`.
    """
    max_nodes = window_costs.shape[1] - 1
    _, chosen = _empty_lists()
    for seq in seqs:
        root = seq * (len(nodes) // len(sizes))
        first = len(chosen)
        outcome_p_paths, outcomes = _empty_lists()
        for index in range(root + 1, root + sizes[seq]):
            node = nodes[index]
            if node["in_pass"]:
                chosen.append(index)
            elif node["p_path"] >= _AHEAD_FLOOR and (
                node["parent"] == root or nodes[node["parent"]]["in_pass"]
            ):
                _insert_sorted(outcome_p_paths, outcomes, node["p_path"], index)
        while outcomes:
            outcome = outcomes.pop()
            p_paths, guesses = _likeliest(nodes, outcome, window_costs[seq])
            size, surplus = _best_size(p_paths, window_costs[seq])
            if size and surplus >= worth_of_waiting and len(chosen) - first + size < max_nodes:
                chosen.append(outcome)
                for rank in range(size):
                    chosen.append(guesses[rank])
    return np.array(chosen)


@kernel
def mark_in_pass(nodes: Nodes, sizes: Ints, seqs: Ints, guesses: Ints) -> None:
    """Notes that the running pass verifies those of `guesses` that have been offered, and no others."""
    for seq in seqs:
        root = seq * (len(nodes) // len(sizes))
        for index in range(root, root + sizes[seq]):
            nodes[index]["in_pass"] = False
    for guess in guesses:
        nodes[guess]["in_pass"] = nodes[guess]["offered"]


@kernel
def offer(
    nodes: Nodes, sizes: Ints, seqs: Ints, guesses: Ints
) -> tuple[Ints, Ints, Ints, Ints, Floats]:
    """Marks `guesses` as the newest windows of `seqs`, and returns them as the columns of a `Forest`."""
    width = len(nodes) // len(sizes)
    trees, parents, token_ids, depths = np.zeros((4, len(guesses)), np.int64)
    p_given_parent = np.zeros(len(guesses))
    new_index = np.full(width, -1)
    end = 0
    for row, seq in enumerate(seqs):
        root = seq * width
        for index in range(root, root + sizes[seq]):
            nodes[index]["offered"] = False
        while end < len(guesses) and guesses[end] // width == seq:
            node = nodes[guesses[end]]
            node["offered"] = True
            new_index[guesses[end] - root] = end
            trees[end] = row
            parents[end] = new_index[node["parent"] - root]
            token_ids[end] = node["token_id"]
            depths[end] = node["depth"] - 1
            p_given_parent[end] = node["p_given_parent"]
            end += 1
    return trees, parents, token_ids, depths, p_given_parent
