"""Bad words and thinking budgets give the oracle's tokens under any window. Priority orders the queue."""

import itertools

import pytest

from draftwire.errors import InvalidFieldError
from draftwire.v1.verifier_pb2 import VerifyStart
from draftwire_verifier.api.admission import admit
from draftwire_verifier.core.token_rules import ThinkingBudget, TokenRules
from tests.support.bench import Run, right_for, second_siblings, start_message
from tests.support.oracle import select
from tests.support.tiny import PROMPT, VOCABULARY
from tests.verifier.planning import Planner

LENGTH = 24
REQUEST_IDS = itertools.count(10**6)
SAMPLING = {"seed": 3, "temperature": 0.7}


def generate(bench, rules, drafter=None, output=(), **options):
    options = {"max_tokens": LENGTH, "ignore_eos": True, **SAMPLING, **options}
    start = start_message(PROMPT, output, max_draft_tokens=8 if drafter else 0, **options)
    start.MergeFrom(VerifyStart(**rules))
    request = admit(next(REQUEST_IDS), start, bench.target.info, frozenset())
    bench.engine.add(request)
    run = Run(request, drafter)
    bench.runs.append(run)
    bench.finish()
    return run


def truth_of(oracle, masked_after):
    output = []
    while len(output) < LENGTH:
        logits = oracle.logits([*PROMPT, *output])[-1]
        output.append(select(logits, PROMPT, output, masked=masked_after(output), **SAMPLING))
    return output


@pytest.fixture(scope="module")
def free(oracle):
    return truth_of(oracle, lambda output: ())


def assert_exact(bench, rules, truth, free):
    assert truth != free
    for drafter in (None, right_for(free, 6, 6), second_siblings(truth, 4)):
        assert generate(bench, rules, drafter).output == truth
    assert max(generate(bench, rules, right_for(truth, 7, 7)).accepted) == 7
    for cut in range(1, LENGTH, 2):
        assert generate(bench, rules, output=truth[:cut]).output == truth[cut:]


def test_the_token_that_would_complete_a_bad_word_is_masked(bench, oracle, free):
    words = []

    def masked_after(output):
        return [word[-1] for word in words if [*output, word[-1]][-len(word) :] == word]

    # Each word is taken from the reply that the earlier ones left, so that each has an effect.
    truth = free
    for place in (slice(2, 5), slice(8, 10), slice(13, 14), slice(16, 20)):
        words.append(truth[place])
        truth = truth_of(oracle, masked_after)
    # A word that begins in the prompt is not in the output.
    words.append([PROMPT[-1], truth[0]])
    assert_exact(bench, {"bad_words": [{"token_ids": word} for word in words]}, truth, free)


@pytest.mark.parametrize(("opening", "budget"), [(slice(0), 0), (slice(0), 5), (slice(1, 3), 4)])
def test_reasoning_is_closed_at_its_budget(bench, oracle, free, opening, budget):
    close = [token for token in range(3, VOCABULARY) if token not in free][:2]
    forced = dict(enumerate(close, opening.stop + budget))

    def masked_after(output):
        return set(range(VOCABULARY)) - {forced[len(output)]} if len(output) in forced else ()

    limit = {"max_tokens": budget, "open_token_ids": free[opening], "close_token_ids": close}
    assert_exact(bench, {"thinking_budget": limit}, truth_of(oracle, masked_after), free)


def test_reasoning_that_is_closed_or_never_opened_is_left_alone(bench, free):
    for limit in (
        {"max_tokens": 6, "close_token_ids": free[3:5]},
        {"max_tokens": 2, "open_token_ids": free[5:7], "close_token_ids": [3]},
    ):
        assert generate(bench, {"thinking_budget": limit}, right_for(free, 8, 8)).output == free


def test_closing_waits_until_the_grammar_and_the_bad_words_allow_it():
    rules = TokenRules([(6, 2)], ThinkingBudget(0, (), (2,)), [])
    grammar_masks = {-1: bytes([0b1100_0000]), 0: bytes([0b0000_0110]), 1: bytes([0b0000_0110])}
    masks = rules.restrict(grammar_masks, [6, 7], [-1, -1], vocab_size=8)
    assert masks == {-1: bytes([0b1100_0000]), 0: bytes([0b0000_0010]), 1: bytes([0b0000_0100])}


def test_bad_words_that_leave_no_token_fail_their_request(bench, free):
    words = [{"token_ids": [free[0], token]} for token in range(VOCABULARY)]
    run = generate(bench, {"bad_words": words})
    assert (run.output, run.error.field) == (free[:1], "bad_words")


@pytest.mark.parametrize(
    "rules",
    [
        {"bad_words": [{}]},
        {"bad_words": [{"token_ids": [VOCABULARY]}]},
        {"bad_words": [{"token_ids": [3] * 65}]},
        {"bad_words": [{"token_ids": [3]}] * 513},
        {"thinking_budget": {}},
        {"thinking_budget": {"max_tokens": -1, "close_token_ids": [3]}},
        {"thinking_budget": {"open_token_ids": [-1], "close_token_ids": [3]}},
    ],
)
def test_malformed_rules_are_refused(bench, rules):
    with pytest.raises(InvalidFieldError, match=f"^{next(iter(rules))}"):
        generate(bench, rules)


def test_the_queue_is_ordered_by_priority_and_then_by_arrival():
    on = Planner(max_running=3)
    seqs = [on.queue(priority=priority) for priority in (0, 2**62, -1, 0, -1)]
    on.plan()
    assert on.running.tolist() == [seqs[2], seqs[4], seqs[0]]
    assert list(on.queued) == [seqs[3], seqs[1]]


def test_the_least_urgent_request_is_preempted_even_if_it_is_the_oldest():
    on = Planner(blocks=3)
    old = on.decoding(16, priority=1)
    young = on.queue(16)
    on.plan()
    later = on.queue(16, priority=1)
    on.tables.mark_computed(on.running, on.sequences.inputs.lengths[on.running])
    on.commit(old, [7])
    on.commit(young, [7])
    assert on.plan().seqs.tolist() == [young]
    assert list(on.queued) == [old, later]
