"""Forests as arrays, against trees as plain lists of paths."""

import math
import random

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from draftwire.errors import InvalidFieldError
from draftwire.v1.verifier_pb2 import Window
from draftwire_speculation.forest import Forest, likeliest_first
from draftwire_speculation.pricing import best_size
from tests.support.bench import Tree, checked

TOKENS = st.lists(st.integers(0, 2), max_size=5)
TREES = 4


def paths(forest):
    found = []
    for token, parent in zip(forest.token_ids.tolist(), forest.parents.tolist(), strict=True):
        found.append((*(found[parent] if parent >= 0 else ()), token))
    return found


def listed(forest):
    """Returns each node as (tree, path, probability), and checks its depth."""
    assert forest.depths.tolist() == [len(path) - 1 for path in paths(forest)]
    return list(zip(forest.tree_ids.tolist(), paths(forest), forest.p_given_parent, strict=True))


def random_forest(rng):
    """Returns a forest whose trees are interleaved. Some are deep, and some empty."""
    nodes = {}
    for _ in range(rng.choice([0, 5, 60])):
        tree, path = rng.choice([(rng.randrange(TREES), ()), *list(nodes)[-rng.choice([2, 60]) :]])
        nodes.setdefault((tree, (*path, rng.randrange(3))), len(nodes))
    return Forest(
        tree_ids=np.array([tree for tree, _ in nodes], int),
        parents=np.array([nodes.get((tree, path[:-1]), -1) for tree, path in nodes], int),
        token_ids=np.array([path[-1] for _, path in nodes], int),
        depths=np.array([len(path) - 1 for _, path in nodes], int),
        p_given_parent=np.array([rng.choice([0, 1, 1, rng.random()]) for _ in nodes], float),
    )


@pytest.mark.parametrize("seed", range(40))
def test_a_forest_behaves_as_its_trees_do(seed):
    rng = random.Random(seed)
    forest = random_forest(rng)
    nodes = listed(forest)

    p_of = {(tree, path): p for tree, path, p in nodes}
    p_paths = [
        math.prod(p_of[tree, path[: depth + 1]] for depth in range(len(path)))
        for tree, path, _ in nodes
    ]
    assert forest.p_path() == pytest.approx(p_paths)

    # Sorting keeps each parent ahead of its children, or `listed` could not follow it.
    by_tree = forest.take(likeliest_first(forest.tree_ids, forest.p_path()))
    assert sorted(listed(by_tree)) == sorted(nodes)
    packed = by_tree.pack(TREES)
    unpacked = Forest.unpack(packed.sizes, packed.token_ids, packed.parents, by_tree.p_given_parent)
    assert listed(unpacked) == listed(by_tree)

    committed = np.array([rng.choices(range(3), k=3) for _ in range(TREES)])
    counts = np.array(rng.choices(range(4), k=TREES))
    expected = [
        (tree, path[counts[tree] :], p)
        for tree, path, p in nodes
        if path[counts[tree] :] and path[: counts[tree]] == tuple(committed[tree, : counts[tree]])
    ]
    assert listed(forest.follow(committed, counts)) == expected
    assert listed(forest.keep(forest.tree_ids != 1)) == [node for node in nodes if node[0] != 1]
    assert listed(forest) == nodes


@given(st.lists(TOKENS), TOKENS)
def test_following_keeps_exactly_the_paths_that_begin_with_the_committed_tokens(
    branches, committed
):
    every = sorted(
        {tuple(branch[:end]) for branch in branches for end in range(1, len(branch) + 1)}
    )
    tree = Tree(
        [path[-1] for path in every], [every.index(p[:-1]) if p[:-1] else -1 for p in every]
    )
    count = len(committed)
    expected = [path[count:] for path in every if path[:count] == tuple(committed) and path[count:]]
    forest = checked(tree.at(0), 1, 0).guesses
    assert paths(forest.follow(np.array([[*committed, 0]]), np.array([count]))) == expected


@given(TOKENS, st.lists(st.integers(-2, 4), max_size=5), st.lists(st.floats(width=32), max_size=2))
def test_any_window_is_a_sound_tree_or_is_refused_by_field(token_ids, parents, confidences):
    window = Window(token_ids=token_ids, parents=parents, confidences=confidences)
    try:
        forest, refusal = checked(window, 1, 0).guesses, "window."
    except InvalidFieldError as error:
        forest, refusal = Forest.empty(), str(error)
    assert refusal.startswith("window.")
    assert len(set(paths(forest))) == len(forest)
    assert all(0 <= p_path <= 1 for p_path in forest.p_path())


def test_the_best_count_can_lie_beyond_a_step_in_cost():
    p_paths = np.array([[0.5, 0.4, 0.4, 0.4], [0.5, 0.3, 0.3, 0.3]])
    assert [best_size(row, np.array([0.0, 0, 1, 1, 1])) for row in p_paths] == [4, 1]


@given(st.lists(st.sampled_from([0.7, 0.8, 0.9, 1.0]), min_size=1, max_size=12))
@example([0.9, 0.9, 0.8, 0.8, 1.0])
def test_rounding_never_makes_a_guess_likelier_than_its_parent(confidences):
    window = Window(token_ids=range(len(confidences)), confidences=confidences)
    p_paths = checked(window, 1, 0).guesses.p_path().tolist()
    assert p_paths == sorted(p_paths, reverse=True)


def test_a_guess_that_has_lost_its_parent_is_never_verified():
    chain = checked(Window(token_ids=[4, 5, 6]), 1, 0).guesses
    with pytest.raises(ValueError, match="lost its parent"):
        chain.take(np.array([0, 2])).pack(1)
