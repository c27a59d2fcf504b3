"""A head that is built to agree with its target is accepted, unless something is off by one."""

import logging
from dataclasses import replace

import pytest

from draftwire_speculation.forest import Source
from draftwire_verifier.core.cost_model import CostModel
from draftwire_verifier.core.head.context import CommittedRows
from tests.heads import agreeing
from tests.heads.checkpoints import FIXTURES
from tests.support.bench import Bench, chain, right_for
from tests.support.tiny import PROMPT

SAMPLED = {"temperature": 1, "seed": 5, "ignore_eos": True}
LEAST_TOKENS_A_PASS = 3.7


def tokens_a_pass(run):
    """Nothing can guess the first token, so its pass is left out."""
    return (len(run.output) - 1) / (len(run.verdicts) - 1)


def counting(bench, key, max_draft_tokens=3, **options):
    options = SAMPLED | options
    run = bench.generate(
        agreeing.prompt(key), max_tokens=161, max_draft_tokens=max_draft_tokens, **options
    )
    steps = range(1, 162)
    expected = [count * agreeing.STEPS[key] % agreeing.STATES for count in steps]
    assert agreeing.states_of(run.output) == expected
    return run


@pytest.mark.parametrize("fuse", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_window_of_3_gives_nearly_4_tokens_a_pass_from_a_cached_prefix_too(agreeing_pair, fuse):
    target, head = agreeing_pair
    bench = Bench(target, draft_head=head, fuse=fuse)
    # A plain request leaves the head's entries in the prefix cache too.
    plain = counting(bench, key=0, max_draft_tokens=0)
    assert len(set(plain.output)) == 2 * agreeing.STATES
    assert {verdict.verified_nodes for verdict in plain.verdicts} == {0}
    runs = [
        counting(bench, key=0),
        counting(bench, key=0, cache_salt="cold"),
        # Its first block has the same tokens, but the head's entries in it are not the same.
        counting(bench, key=1),
        counting(bench, key=1, temperature=0),
    ]
    assert runs[0].output == runs[1].output == plain.output
    assert [run.verdicts[0].cached_tokens for run in runs] == [32, 0, 0, 32]
    assert min(map(tokens_a_pass, runs)) >= LEAST_TOKENS_A_PASS


@pytest.mark.parametrize("tap", [agreeing.TAP - 1, agreeing.TAP + 1])
def test_a_tap_that_is_off_by_one_layer_fails(agreeing_pair, tap):
    target, head = agreeing_pair
    bench = Bench(target, draft_head=head, draft_head_taps=str(tap))
    assert tokens_a_pass(counting(bench, key=0)) < 1.5


@pytest.mark.parametrize("column", ["hidden_states", "next_ids"])
def test_a_tap_or_a_token_that_is_off_by_one_position_fails(agreeing_pair, column, monkeypatch):
    right = CommittedRows.of

    def shifted(*arguments):
        rows = right(*arguments)
        values = getattr(rows, column)
        return replace(rows, **{column: values[[-1, *range(len(values) - 1)]]})

    monkeypatch.setattr(CommittedRows, "of", shifted)
    target, head = agreeing_pair
    assert tokens_a_pass(counting(Bench(target, draft_head=head), key=0)) < 2


def test_acceptance_survives_preemption_and_a_resume(agreeing_pair):
    target, head = agreeing_pair
    bench = Bench(target, draft_head=head, cache_size=18 * 20480)
    options = SAMPLED | {"max_tokens": 161, "max_draft_tokens": 3}
    runs = [bench.submit(agreeing.prompt(key), **options) for key in (0, 1)]
    bench.finish()
    assert runs[1].verdicts[-1].preemptions > 0
    # This is what a verifier gets after a failover.
    resumed = bench.generate(
        agreeing.prompt(1), output=runs[1].output[:50], cache_salt="new", **options
    )
    assert resumed.output == runs[1].output[50:]
    assert min(map(tokens_a_pass, [*runs, resumed])) >= LEAST_TOKENS_A_PASS - 0.1


def test_a_head_agrees_in_16_bits(agreeing_pair):
    target, head = agreeing_pair
    run = counting(Bench(target, draft_head=head, dtype="bfloat16"), key=1, temperature=0)
    assert tokens_a_pass(run) >= LEAST_TOKENS_A_PASS


def test_the_depth_can_be_capped(agreeing_pair):
    target, head = agreeing_pair
    run = counting(Bench(target, draft_head=head, draft_head_depth=2), key=0, max_draft_tokens=8)
    assert max(run.accepted) == 2


class Clock:
    """Makes a pass take 10 ms and a draft 2 ms, whatever they really take."""

    def __init__(self, bench, row_seconds=1e-5):
        self.now = 0.0
        self.drafts = 0
        engine = bench.engine
        table = {rows: 0.01 + row_seconds * rows for rows in (1, 16, 256)}
        bench.scheduler.cost_model = CostModel(table)
        engine._clock = engine.head._clock = engine.head._grower._clock = lambda: self.now
        launch = engine.runner.launch
        start = engine.head._expander.start

        def timed_launch(batch):
            self.now += 0.01 + row_seconds * len(batch.token_ids)
            return launch(batch)

        def timed_start(rows):
            self.now += 0.002
            self.drafts += 1
            return start(rows)

        engine.runner.launch = timed_launch
        engine.head._expander.start = timed_start


def test_the_automatic_window_goes_deep_with_a_good_head(agreeing_pair):
    target, head = agreeing_pair
    bench = Bench(target, draft_head=head)
    Clock(bench)
    assert tokens_a_pass(counting(bench, key=0, max_draft_tokens=None)) > 8
    assert bench.scheduler.cost_model.outlook(1).head_speedup > 4


def test_a_useless_head_rests_and_costs_under_3_percent(fitting_target, caplog):
    bench = Bench(fitting_target, draft_head=str(FIXTURES / "eagle3"))
    clock = Clock(bench)
    with caplog.at_level(logging.INFO):
        run = bench.generate(PROMPT[:6], max_tokens=400, temperature=0, ignore_eos=True)
    assert "Not using the draft head" in caplog.text
    assert clock.now < 1.03 * 0.01 * len(run.output)
    assert bench.scheduler.cost_model.outlook(1).head_speedup == 1


def test_a_head_rests_beside_a_better_drafter_and_returns_without_it(agreeing_pair):
    target, head = agreeing_pair
    bench = Bench(target, draft_head=head, draft_head_depth=3)
    options = SAMPLED | {"max_tokens": 600}
    truth = bench.generate(agreeing.prompt(0), max_draft_tokens=0, **options).output
    Clock(bench)
    assisted = bench.generate(agreeing.prompt(0), right_for(truth, 6, 6), **options)
    assert bench.engine.head.policy.is_resting
    alone = bench.generate(agreeing.prompt(0), **options)
    assert assisted.output == alone.output == truth
    assert not bench.engine.head.policy.is_resting
    assert tokens_a_pass(alone) > 2.5


def test_the_head_carries_on_where_the_drafters_window_ends(agreeing_pair):
    target, head = agreeing_pair
    bench = Bench(target, draft_head=head)
    truth = counting(bench, key=0).output

    def two_ahead(output):
        return replace(
            chain(truth[len(output) :][:2]), confidences=[0.9] * len(truth[len(output) :][:2])
        )

    run = bench.generate(
        agreeing.prompt(0), two_ahead, max_tokens=63, max_draft_tokens=5, **SAMPLED
    )
    assert run.output == truth[:63]
    sources = {tuple(verdict.accepted_sources) for verdict in run.verdicts[1:]}
    assert sources == {(Source.OTHER,) * 2 + (Source.HEAD,) * 3}


def test_a_head_that_fails_is_switched_off_and_no_request_is_lost(agreeing_pair, caplog):
    target, head = agreeing_pair
    bench = Bench(target, draft_head=head)

    def out_of_memory(*_):
        raise MemoryError

    bench.engine.head.runner.forward = out_of_memory
    assert tokens_a_pass(counting(bench, key=0)) == 1
    assert caplog.text.count("The draft head failed") == 1
    caplog.clear()
