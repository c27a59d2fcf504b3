"""The compiled loops that change trees of guesses. `GuessTrees` calls them, and says what they do.

`sizes` has each tree's number of nodes, and `weights` is the calibration's.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from draftwire_accept.ragged import Bools, Floats, Ints
from draftwire_speculation.forest import Source
from draftwire_speculation.jit import FloatTable, IntTable, TokenTable, inner, kernel
from draftwire_speculation.nodes import Nodes

LONGEST_MATCH = 16
"""A match of more tokens than this is no better evidence."""

# The indices of `calibration.Features`.
_CONSTANT, _LOGPROB, _IS_FIRST, _IS_MATCH, _LOG_MATCH, _TEXT_CONSTANT, _TEXT_LOG_MATCH = range(7)
# A noisy log-probability grows with temperature. The bounds keep one hot request from throwing the
# weights, which all requests share.
_LOWEST_LOGPROB = -12.0
_HIGHEST_LOGPROB = 6.0
_MAX_SCORE = 50.0
_LEARNING_RATE = 0.02
# A batch's gradient is scaled down to that of this many tokens, or a step could overshoot.
_MAX_TOKENS_A_STEP = 16
# A continuation ends where its path becomes less likely than this.
_NEGLIGIBLE = 0.004
_DRAFT_MODEL = int(Source.DRAFT_MODEL)


@inner
def _reset(node: Any, token_id: int, parent: int, depth: int) -> None:
    node["token_id"] = token_id
    node["parent"] = parent
    node["first_child"] = -1
    node["next_sibling"] = -1
    node["depth"] = depth
    node["match_length"] = 0
    node["cache_offset"] = -1
    for feature in range(len(node["features"])):
        node["features"][feature] = 0
    node["p_given_parent"] = 1
    node["p_path"] = 1
    node["ends"] = False
    node["forbidden"] = False
    node["expanded"] = False
    node["looked_up"] = False
    node["offered"] = False
    node["in_pass"] = False


@inner
def _link(nodes: Nodes, index: int) -> None:
    parent = nodes[nodes[index]["parent"]]
    nodes[index]["next_sibling"] = parent["first_child"]
    parent["first_child"] = index


@inner
def _add_child(
    nodes: Nodes, sizes: Ints, ending_ids: IntTable, parent: int, token_id: int, source: int
) -> int:
    """Returns the new node, or -1 if its tree is full."""
    width = len(nodes) // len(sizes)
    seq = parent // width
    if sizes[seq] == width:
        return -1
    index: int = seq * width + sizes[seq]
    sizes[seq] += 1
    _reset(nodes[index], token_id, parent, nodes[parent]["depth"] + 1)
    nodes[index]["source"] = source
    _link(nodes, index)
    for ending_id in ending_ids[seq]:
        nodes[index]["ends"] |= ending_id == token_id
    return index


@inner
def _child_with(nodes: Nodes, parent: int, token_id: int) -> int:
    child: int = nodes[parent]["first_child"]
    while child >= 0 and nodes[child]["token_id"] != token_id:
        child = nodes[child]["next_sibling"]
    return child


@inner
def _weigh(node: Any, weights: Floats) -> None:
    score = 0.0
    for feature in range(len(weights)):
        score += weights[feature] * node["features"][feature]
    node["odds"] = math.exp(min(score, _MAX_SCORE))


@inner
def _set_match(node: Any, is_ranked: bool, length: int, weights: Floats) -> None:
    """Records that `length` tokens of earlier text suggest the node, and updates its odds."""
    node["match_length"] = length
    features = node["features"]
    log_length = math.log(min(max(length, 1), LONGEST_MATCH))
    features[_IS_MATCH] = is_ranked and length > 0
    features[_LOG_MATCH] = log_length if is_ranked else 0.0
    features[_TEXT_CONSTANT] = not is_ranked
    features[_TEXT_LOG_MATCH] = 0.0 if is_ranked else log_length
    _weigh(node, weights)


@inner
def _set_rank(node: Any, noisy_logprob: float, is_first: bool, weights: Floats) -> None:
    features = node["features"]
    features[_CONSTANT] = 1
    features[_LOGPROB] = min(max(noisy_logprob, _LOWEST_LOGPROB), _HIGHEST_LOGPROB)
    features[_IS_FIRST] = is_first
    _set_match(node, True, node["match_length"], weights)


@inner
def _total_odds(nodes: Nodes, parent: int) -> float:
    """Returns the softmax's denominator. "None of them" has odds of 1, and a forbidden guess none."""
    total = 1.0
    child = nodes[parent]["first_child"]
    while child >= 0:
        total += 0.0 if nodes[child]["forbidden"] else nodes[child]["odds"]
        child = nodes[child]["next_sibling"]
    return total


@inner
def _num_likelier_siblings(nodes: Nodes, index: int) -> int:
    count = 0
    sibling = nodes[nodes[index]["parent"]]["first_child"]
    while sibling >= 0:
        is_likelier = (nodes[sibling]["odds"], index) > (nodes[index]["odds"], sibling)
        count += is_likelier and not nodes[sibling]["forbidden"]
        sibling = nodes[sibling]["next_sibling"]
    return count


@inner
def _rescore(nodes: Nodes, sizes: Ints, seq: int, max_branches: int) -> None:
    root = seq * (len(nodes) // len(sizes))
    for parent in range(root, root + sizes[seq]):
        total = _total_odds(nodes, parent)
        child = nodes[parent]["first_child"]
        while child >= 0:
            node = nodes[child]
            is_extra = max_branches > 0 and _num_likelier_siblings(nodes, child) >= max_branches
            node["p_given_parent"] = 0.0 if node["forbidden"] or is_extra else node["odds"] / total
            node["p_path"] = nodes[parent]["p_path"] * node["p_given_parent"]
            child = node["next_sibling"]


@kernel
def rescore(nodes: Nodes, sizes: Ints, changed: Ints, max_branches: int) -> None:
    """Computes the probabilities in the trees of the `changed` nodes. 0 branches is no limit."""
    previous = -1
    for index in changed:
        seq = index // (len(nodes) // len(sizes))
        if seq != previous:
            _rescore(nodes, sizes, seq, max_branches)
        previous = seq


@kernel
def plant(nodes: Nodes, sizes: Ints, seq: int, token_id: int) -> None:
    """Replaces a tree with a bare root."""
    _reset(nodes[seq * (len(nodes) // len(sizes))], token_id, -1, 0)
    sizes[seq] = 1


@kernel
def add_candidates(
    nodes: Nodes,
    sizes: Ints,
    weights: Floats,
    ending_ids: IntTable,
    parents: Ints,
    token_ids: IntTable,
    noisy_logprobs: FloatTable,
) -> None:
    for row, parent in enumerate(parents):
        nodes[parent]["expanded"] = True
        # Children from the text proposers keep their subtrees. One that the model did not rank is
        # taken to be a little worse than its last candidate.
        child = nodes[parent]["first_child"]
        while child >= 0:
            _set_rank(nodes[child], noisy_logprobs[row, -1] - 1, False, weights)
            child = nodes[child]["next_sibling"]
        for rank, logprob in enumerate(noisy_logprobs[row]):
            if logprob == -math.inf:
                break
            child = _child_with(nodes, parent, token_ids[row, rank])
            if child < 0:
                child = _add_child(
                    nodes, sizes, ending_ids, parent, token_ids[row, rank], _DRAFT_MODEL
                )
            if child >= 0:
                _set_rank(nodes[child], logprob, rank == 0, weights)


@inner
def _longest_match_below(nodes: Nodes, parent: int) -> int:
    longest = 0
    child = nodes[parent]["first_child"]
    while child >= 0:
        longest = max(longest, nodes[child]["match_length"])
        child = nodes[child]["next_sibling"]
    return longest


@kernel
def add_continuations(
    nodes: Nodes,
    sizes: Ints,
    weights: Floats,
    ending_ids: IntTable,
    max_depths: Ints,
    parents: Ints,
    token_ids: IntTable,
    counts: Ints,
    match_lengths: Ints,
    source: int,
) -> None:
    for row, top in enumerate(parents):
        if _longest_match_below(nodes, top) >= match_lengths[row]:
            continue
        parent = top
        p_path = nodes[top]["p_path"]
        room = max_depths[top // (len(nodes) // len(sizes))] - nodes[top]["depth"]
        for offset in range(min(counts[row], room)):
            child = _child_with(nodes, parent, token_ids[row, offset])
            if child < 0:
                child = _add_child(nodes, sizes, ending_ids, parent, token_ids[row, offset], source)
            if child < 0:
                break
            node = nodes[child]
            length = max(match_lengths[row] + offset, node["match_length"])
            _set_match(node, nodes[parent]["expanded"], length, weights)
            # Only the end of a chain needs another look.
            nodes[parent]["looked_up"] = True
            p_path *= node["odds"] / _total_odds(nodes, parent)
            if node["ends"] or p_path < _NEGLIGIBLE:
                break
            parent = child


@inner
def _add_gradient(nodes: Nodes, parent: int, chosen: int, gradient: Floats) -> None:
    """Adds the gradient of the log-likelihood that the target chose `chosen`, or none for -1."""
    total = _total_odds(nodes, parent)
    child = nodes[parent]["first_child"]
    while child >= 0:
        node = nodes[child]
        if not node["forbidden"]:
            error = (child == chosen) - node["odds"] / total
            for feature in range(len(gradient)):
                gradient[feature] += error * node["features"][feature]
        child = node["next_sibling"]


@inner
def _move_root(nodes: Nodes, sizes: Ints, seq: int, new_root: int, weights: Floats) -> None:
    """Keeps only the subtree of `new_root`, and packs it at the front."""
    root = seq * (len(nodes) // len(sizes))
    new_index = np.full(sizes[seq], -1)
    steps = nodes[new_root]["depth"]
    end = root
    for index in range(new_root, root + sizes[seq]):
        parent = -1 if index == new_root else new_index[nodes[index]["parent"] - root]
        if parent < 0 and index != new_root:
            continue
        nodes[end] = nodes[index]
        node = nodes[end]
        node["parent"] = parent
        node["first_child"] = -1
        node["depth"] -= steps
        node["cache_offset"] = -1
        if parent >= 0:
            _link(nodes, end)
            _weigh(node, weights)
        new_index[index - root] = end
        end += 1
    nodes[root]["p_path"] = 1
    sizes[seq] = end - root


@kernel
def advance(
    nodes: Nodes,
    sizes: Ints,
    weights: Floats,
    seqs: Ints,
    token_ids: IntTable,
    counts: Ints,
    max_branches: int,
) -> tuple[int, int]:
    gradient = np.zeros(len(weights))
    num_taught = num_ranked = num_first_right = 0
    for row, seq in enumerate(seqs):
        reached = seq * (len(nodes) // len(sizes))
        for token_id in token_ids[row, : counts[row]]:
            chosen = _child_with(nodes, reached, token_id)
            _add_gradient(nodes, reached, chosen, gradient)
            num_taught += nodes[reached]["first_child"] >= 0
            if nodes[reached]["expanded"]:
                num_ranked += 1
                num_first_right += chosen >= 0 and nodes[chosen]["features"][_IS_FIRST] > 0
            reached = chosen
            if reached < 0:
                break
        if reached < 0:
            plant(nodes, sizes, seq, token_ids[row, counts[row] - 1])
        else:
            _move_root(nodes, sizes, seq, reached, weights)
            _rescore(nodes, sizes, seq, max_branches)
    rate = _LEARNING_RATE * min(1.0, _MAX_TOKENS_A_STEP / max(num_taught, 1))
    for feature in range(len(weights)):
        weights[feature] += rate * gradient[feature]
    return num_ranked, num_first_right


@kernel
def take_unseen(
    nodes: Nodes, sizes: Ints, max_depths: Ints, seqs: Ints, is_wanted: Bools, floor: float
) -> Ints:
    found = []
    for seq in seqs:
        root = seq * (len(nodes) // len(sizes))
        for index in range(root, root + sizes[seq] * is_wanted[seq]):
            node = nodes[index]
            can_grow = node["depth"] < max_depths[seq] and not node["ends"]
            if can_grow and node["p_path"] >= floor and not node["looked_up"]:
                node["looked_up"] = True
                found.append(index)
    return np.array(found)


@kernel
def suffixes(
    nodes: Nodes, token_ids: TokenTable, lengths: Ints, last_nodes: Ints, count: int
) -> IntTable:
    table = np.full((len(last_nodes), count), -1)
    for row, last_node in enumerate(last_nodes):
        seq = last_node // (len(nodes) // len(lengths))
        node = nodes[last_node]
        position = lengths[seq] + node["depth"] - 1
        for column in range(count - 1, max(count - 2 - position, -1), -1):
            if node["depth"] > 0:
                table[row, column] = node["token_id"]
                node = nodes[node["parent"]]
            else:
                table[row, column] = token_ids[seq, position]
            position -= 1
    return table
