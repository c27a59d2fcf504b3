from draftwire_speculation.tree import Tree, worthwhile
from hypothesis import given
from hypothesis import strategies as st

from draftwire.errors import InvalidFieldError
from draftwire.v1.verifier_pb2 import Window

TOKENS = st.lists(st.integers(0, 2), max_size=5)


def paths(tree):
    found = []
    for token, parent in zip(tree.token_ids, tree.parents, strict=True):
        found.append((*(found[parent] if parent >= 0 else ()), token))
    return found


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
    assert paths(Tree.from_window(tree.to_window(0)).follow(committed)) == expected


@given(TOKENS, st.lists(st.integers(-2, 4), max_size=5), st.lists(st.floats(width=32), max_size=2))
def test_any_window_is_a_sound_tree_or_is_refused_by_field(token_ids, parents, confidences):
    try:
        tree, refusal = (
            Tree.from_window(Window(token_ids=token_ids, parents=parents, confidences=confidences)),
            "window.",
        )
    except InvalidFieldError as error:
        tree, refusal = Tree(), str(error)
    assert refusal.startswith("window.")
    assert len(set(paths(tree))) == len(tree)
    assert all(0 <= chance <= 1 for chance in tree.chances())


def test_the_best_count_can_lie_beyond_a_step_in_cost():
    assert worthwhile([0.5, 0.4, 0.4, 0.4], [1, 1, 2, 2, 2], tokens_per_second=1) == 4
    assert worthwhile([0.5, 0.3, 0.3, 0.3], [1, 1, 2, 2, 2], tokens_per_second=1) == 1
