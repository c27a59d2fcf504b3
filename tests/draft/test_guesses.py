"""The trees of guesses, the lookup and the calibration."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftwire.v1.verifier_pb2 import Runtime
from draftwire_accept import InputBatch, SamplingParams
from draftwire_draft.drafting import shaping
from draftwire_serving.wire import share_hardware
from draftwire_speculation.guess_trees import GuessTrees
from draftwire_speculation.pricing import best_size
from draftwire_speculation.proposer import ProposalContext
from draftwire_speculation.proposers.lookup import LookupProposer
from draftwire_speculation.tree_kernels import LONGEST_MATCH

# The first sequence, and its tree's root.
ONE = np.array([0])
ROOT = np.array([0])


def lookup_over(*texts, ending_ids=(), max_depth=8):
    inputs = InputBatch(len(texts))
    lookup = LookupProposer(inputs)
    trees = GuessTrees(inputs)
    for text in texts:
        seq = inputs.add(SamplingParams(), text, len(text))
        trees.add_sequence(seq, ending_ids)
        lookup.add_sequence(seq, ProposalContext(vocab_size=100))
    trees.max_depths[:] = max_depth
    return lookup, trees


def match_after(token_ids, guessed):
    """Returns the token that the lookup suggests after the guesses, and the length of its match."""
    lookup, trees = lookup_over(token_ids)
    node = ROOT
    for token_id in guessed:
        trees.add_candidates(node, np.array([[token_id]]), np.zeros((1, 1)))
        node = np.array([trees.indices(0)[-1]])
    lookup.propose(trees, node)
    tree = trees.tree(0)
    children = tree[tree["parent"] == node]
    return next(((child["token_id"], child["match_length"]) for child in children), None)


def paths(trees):
    return [tuple(trees.path_to(node)) for node in trees.indices(0)[1:]]


def confidences(trees, noisy_logprobs):
    """Ranks tokens 1 and 2 below a bare root, and returns the probabilities that they get."""
    trees.clear(0)
    trees.add_candidates(ROOT, np.array([[1, 2]]), np.array([noisy_logprobs]))
    return trees.tree(0)["p_given_parent"][1:].tolist()


def commit(trees, token_id):
    trees.inputs.append(ONE, np.array([[token_id]]), ONE + 1)
    return trees.advance(ONE, np.array([[token_id]]), ONE + 1)


def test_the_lookup_prefers_a_longer_match_to_a_newer_one():
    assert match_after([1, 2, 3, 9, 7, 3, 8, 1, 2], [3]) == (9, 3)
    assert match_after([1, 2, 3], []) is None


def test_the_lookup_never_guesses_from_another_requests_text():
    lookup, trees = lookup_over([1, 2, 3, 4, 1, 2], [9, 8, 7, 6, 1, 2])
    lookup.propose(trees, np.array([trees.indices(seq)[0] for seq in range(2)]))
    assert trees.sizes[0] > trees.sizes[1] == 1


@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=40), st.lists(st.integers(0, 3), max_size=4)
)
def test_a_match_is_always_real(token_ids, guessed):
    text = bytes(token_ids + guessed)
    match = match_after(token_ids, guessed)
    assert bool(match) == (text[-1] in token_ids[:-1])
    if match:
        token_id, length = match
        assert length <= LONGEST_MATCH
        assert text[-length:] + bytes([token_id]) in bytes(token_ids)


def test_lookup_and_model_guesses_merge_into_one_tree_that_survives_a_commit():
    lookup, trees = lookup_over([1, 2, 3, 4, 5, 1, 2], ending_ids=[9], max_depth=3)
    lookup.propose(trees, ROOT)
    trees.add_candidates(ROOT, np.array([[9, 3]]), np.array([[-0.7, -0.9]]))
    window, _, _ = shaping.windows_of(trees.nodes, trees.sizes, np.zeros((1, 9)), ONE)
    chances = trees.nodes["p_path"][window].tolist()
    assert set(paths(trees)) == {(3,), (3, 4), (3, 4, 5), (9,)}
    assert len(chances) == 4
    assert chances == sorted(chances, reverse=True)
    assert trees.tree(0)["token_id"][trees.tree(0)["ends"]].tolist() == [9]
    # One token was ranked, and the first choice was wrong.
    assert commit(trees, 3) == (1, 0)
    assert paths(trees) == [(4,), (4, 5)]


def test_confidence_moves_towards_what_the_target_does():
    for chosen, low, high in ((1, 0.9, 1), (2, 0, 0.2), (7, 0, 0.2)):
        _, trees = lookup_over([5])
        for _ in range(600):
            confidences(trees, [-0.6, -0.9])
            commit(trees, chosen)
        assert low < confidences(trees, [-0.6, -0.9])[0] < high


@pytest.mark.parametrize("seed", range(20))
def test_a_window_is_the_best_set_of_guesses_at_any_prices(seed):
    rng = np.random.default_rng(seed)
    lookup, trees = lookup_over(rng.integers(4, size=30).tolist(), max_depth=6)
    for _ in range(8):
        tree = trees.tree(0)
        leaf = rng.choice((~tree["expanded"]).nonzero()[0], 1)
        lookup.propose(trees, leaf)
        logprobs = np.log(np.sort(rng.dirichlet(np.ones(3) / 2))[::-1])
        trees.add_candidates(leaf, rng.permutation(6)[None, :3], logprobs[None])
        if rng.random() < 0.2:
            commit(trees, trees.path_to(1)[0])
    costs = np.r_[0, rng.exponential(0.1, 12).cumsum()]
    window, _, (surplus,) = shaping.windows_of(trees.nodes, trees.sizes, costs[None], ONE)

    tree = trees.tree(0)
    guesses = tree[1:]
    assert guesses["p_path"] == pytest.approx(
        tree["p_path"][guesses["parent"]] * guesses["p_given_parent"]
    )
    likeliest = np.sort(guesses["p_path"])[::-1][:12]
    assert len(window) == best_size(likeliest, costs[: len(likeliest) + 1])
    assert surplus == pytest.approx(likeliest[: len(window)].sum() - costs[len(window)])
    assert set(tree["parent"][window]) <= {0, *window}


def test_services_compete_only_when_they_need_the_same_processors():
    def on(processors, used):
        return Runtime(processors=processors, processors_used=used)

    assert share_hardware(on("ab", 2), on("ab", 2))
    assert not share_hardware(on("a", 1), on("b", 1))
    assert not share_hardware(on("abcd", 2), on("abcd", 2))


def test_a_very_hot_request_does_not_spoil_the_confidences_of_others():
    _, trees = lookup_over([5])
    before = confidences(trees, [-0.6, -0.9])
    for token in [1, 2, 1, 1] * 25:
        confidences(trees, [9e6, 8e6])
        commit(trees, token)
    assert confidences(trees, [-0.6, -0.9]) == pytest.approx(before, abs=0.15)
