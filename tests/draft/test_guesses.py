"""The trees of guesses, the lookup and the calibration."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftwire.v1.verifier_pb2 import Runtime
from draftwire_accept import InputBatch, SamplingParams
from draftwire_draft.drafting import shaping
from draftwire_draft.drafting.streams import Streams
from draftwire_serving.wire import share_hardware
from draftwire_speculation.calibration import LONGEST_MATCH, Calibration, candidate_features
from draftwire_speculation.guess_trees import GuessTrees
from draftwire_speculation.proposer import ProposalContext
from draftwire_speculation.proposers.lookup import LookupProposer

ONE = np.array([0])


def lookup_over(*texts, ending_ids=(), max_depth=8):
    inputs = InputBatch(len(texts))
    lookup = LookupProposer(inputs)
    trees = GuessTrees(inputs)
    for text in texts:
        seq = inputs.add(SamplingParams(), text, len(text), ending_ids)
        lookup.add_sequence(seq, ProposalContext(vocab_size=100))
    trees.max_depths[:] = max_depth
    return lookup, trees


def match_after(token_ids, guessed):
    """Returns the token that the lookup suggests after the guesses, and the length of its match."""
    lookup, trees = lookup_over(token_ids)
    node = trees.roots(ONE)
    for token_id in guessed:
        trees.add_candidates(node, np.array([[token_id]]), np.zeros((1, 1)))
        node = np.array([len(trees.nodes) - 1])
    lookup.propose(trees, node)
    nodes = trees.nodes
    children = (nodes.parents == node).nonzero()[0]
    return next(((nodes.token_ids[child], nodes.match_lengths[child]) for child in children), None)


def paths(trees):
    return [tuple(trees.path_to(node)) for node in (trees.nodes.parents >= 0).nonzero()[0]]


def candidates(*noisy_logprobs):
    """The features and parents of one node's children."""
    ranks = np.arange(len(noisy_logprobs))
    return candidate_features(np.array(noisy_logprobs), ranks == 0), np.zeros_like(ranks)


def test_the_lookup_prefers_a_longer_match_to_a_newer_one():
    assert match_after([1, 2, 3, 9, 7, 3, 8, 1, 2], [3]) == (9, 3)
    assert match_after([1, 2, 3], []) is None


def test_the_lookup_never_guesses_from_another_requests_text():
    lookup, trees = lookup_over([1, 2, 3, 4, 1, 2], [9, 8, 7, 6, 1, 2])
    lookup.propose(trees, trees.roots(np.arange(2)))
    assert set(trees.nodes.trees[trees.nodes.parents >= 0]) == {0}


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
    lookup.propose(trees, trees.roots(ONE))
    trees.add_candidates(trees.roots(ONE), np.array([[9, 3]]), np.array([[-0.7, -0.9]]))
    window = shaping.windows_of(trees, Streams(1), ONE).nodes
    chances = trees.nodes.p_paths[window].tolist()
    assert set(paths(trees)) == {(3,), (3, 4), (3, 4, 5), (9,)}
    assert len(chances) == 4
    assert chances == sorted(chances, reverse=True)
    assert not trees.can_grow((trees.nodes.token_ids == 9).nonzero()[0]).any()
    trees.inputs.append(ONE, np.array([[3]]), ONE + 1)
    assert trees.advance(ONE, ONE + 1).tolist() == [False]
    assert paths(trees) == [(4,), (4, 5)]


def test_confidence_moves_towards_what_the_target_does():
    evidence = candidates(-0.6, -0.9)
    for chosen, low, high in ((1, 0.9, 1), (2, 0, 0.2), (7, 0, 0.2)):
        calibration = Calibration()
        for _ in range(600):
            calibration.learn(*evidence, np.array([1, 2]) == chosen, num_tokens=1)
        assert low < calibration.p_given_parent(*evidence)[0] < high


def test_services_compete_only_when_they_need_the_same_processors():
    def on(processors, used):
        return Runtime(processors=processors, processors_used=used)

    assert share_hardware(on("ab", 2), on("ab", 2))
    assert not share_hardware(on("a", 1), on("b", 1))
    assert not share_hardware(on("abcd", 2), on("abcd", 2))


def test_a_very_hot_request_does_not_spoil_the_confidences_of_others():
    usual = candidates(-0.6, -0.9)
    calibration = Calibration()
    before = calibration.p_given_parent(*usual)
    for token in [1, 2, 1, 1] * 25:
        calibration.learn(*candidates(9e6, 8e6), np.array([1, 2]) == token, num_tokens=1)
    assert calibration.p_given_parent(*usual) == pytest.approx(before, abs=0.15)
