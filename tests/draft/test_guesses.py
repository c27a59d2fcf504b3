import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftwire.v1.verifier_pb2 import Runtime
from draftwire_accept import Candidate
from draftwire_serving.wire import share_hardware
from draftwire_speculation.calibration import Calibration, Evidence
from draftwire_speculation.guess_tree import GuessTree, as_tree
from draftwire_speculation.proposers.lookup import Lookup, Match
from draftwire_speculation.tree import Tree


def indexed(token_ids):
    lookup = Lookup(token_ids)
    lookup.catch_up()
    return lookup


def test_the_lookup_prefers_a_longer_match_to_a_newer_one():
    assert indexed([1, 2, 3, 9, 7, 3, 8, 1, 2]).after([3]) == Match(9, 3)
    assert indexed([1, 2, 3]).after([]) is None


@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=40), st.lists(st.integers(0, 3), max_size=4)
)
def test_a_match_is_always_real(token_ids, guessed):
    text, match = bytes(token_ids + guessed), indexed(token_ids).after(guessed)
    assert bool(match) == (text[-1] in token_ids[:-1])
    assert not match or text[-match.length :] + bytes([match.token_id]) in bytes(token_ids)


def test_lookup_and_model_guesses_merge_into_one_tree_that_survives_a_commit():
    token_ids = [1, 2, 3, 4, 5, 1, 2]
    tree = GuessTree(Calibration(), Lookup(token_ids), frozenset({9}), max_branches=8)
    tree.refresh(max_depth=3)
    tree.expand({tree.root: [Candidate(9, -0.7), Candidate(3, -0.9)]})
    window = Tree.from_window(as_tree(tree.root.likeliest()).to_window(7))
    assert {guess.path for guess in tree.root.descendants()} == {(3,), (3, 4), (3, 4, 5), (9,)}
    assert window.chances() == sorted(window.chances(), reverse=True)
    assert not tree.is_open(tree.root.children[9])
    assert tree.advance([3]) == [False]
    assert [guess.path for guess in tree.root.descendants()] == [(4,), (4, 5)]


def test_confidence_moves_towards_what_the_target_does():
    evidence = Evidence([Candidate(1, -0.6), Candidate(2, -0.9)])
    for chosen, low, high in ((1, 0.9, 1), (2, 0, 0.2), (7, 0, 0.2)):
        calibration = Calibration()
        for _ in range(600):
            calibration.learn(evidence, chosen)
        assert low < calibration.confidences(evidence)[1] < high


def test_services_compete_only_when_they_need_the_same_processors():
    def on(processors, used):
        return Runtime(processors=processors, processors_used=used)

    assert share_hardware(on("ab", 2), on("ab", 2))
    assert not share_hardware(on("a", 1), on("b", 1))
    assert not share_hardware(on("abcd", 2), on("abcd", 2))


def test_a_very_hot_request_does_not_spoil_the_confidences_of_others():
    usual, calibration = Evidence([Candidate(1, -0.6), Candidate(2, -0.9)]), Calibration()
    before = calibration.confidences(usual)
    for token in [1, 2, 1, 1] * 25:
        calibration.learn(Evidence([Candidate(1, 9e6), Candidate(2, 8e6)]), token)
    assert calibration.confidences(usual) == pytest.approx(before, abs=0.15)
