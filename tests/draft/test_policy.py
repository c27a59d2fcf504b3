"""Never slower than plain. The clock is simulated, so nothing here is timed."""

import statistics

import pytest

from tests.support.simulation import Simulation
from tests.support.tiny import PROMPT

OPTIONS = {"temperature": 0, "ignore_eos": True, "repetition_penalty": 1.5}


def speed_up(simulation, streams=1, max_tokens=200, **options):
    prompts = [[*PROMPT, 10 + index] for index in range(streams)]
    options = {**OPTIONS, "max_tokens": max_tokens, **options}
    plain, plain_seconds = simulation.run(prompts, max_draft_tokens=0, **options)
    runs, seconds = simulation.run(prompts, **options)
    assert [run.output for run in runs] == [run.output for run in plain]
    return plain_seconds / seconds, runs


def verified(runs):
    return sum(verdict.verified_nodes for run in runs for verdict in run.verdicts)


def test_a_useless_draft_is_switched_off(zoo, target):
    simulation = Simulation(target, zoo.model(seed=9), lookup=False)
    assert speed_up(simulation, max_tokens=400)[0] > 0.95
    assert speed_up(simulation, max_tokens=400)[0] > 0.98


def test_a_perfect_draft_slower_than_a_pass_is_not_waited_for(target):
    simulation = Simulation(target, target, step_seconds=0.15, lookup=False)
    assert speed_up(simulation)[0] > 0.97


def test_speculation_leaves_under_load_and_comes_back(target, good_draft):
    simulation = Simulation(target, good_draft, lookup=False)
    alone = speed_up(simulation)[0]
    assert alone > 1.5
    simulation.draft_rows = 0
    ratio, runs = speed_up(simulation, streams=16, max_tokens=40)
    assert ratio > 0.97
    assert verified(runs) < 40
    assert simulation.draft_rows < 150  # only once the batch has thinned out
    assert speed_up(simulation)[0] > 0.97 * alone


def test_the_automatic_window_is_as_good_as_the_best_fixed_one(target, good_draft):
    def settled(size):
        simulation = Simulation(target, good_draft, lookup=False)
        options = {} if size is None else {"max_draft_tokens": size}
        simulation.run([PROMPT], max_tokens=400, **OPTIONS, **options)
        return simulation.run([PROMPT[::-1]], max_tokens=400, **OPTIONS, **options)[1]

    assert settled(None) < 1.03 * min(settled(size) for size in (2, 4, 6))


def test_a_probe_finds_a_draft_that_has_become_good(target, good_draft):
    simulation = Simulation(target, good_draft, lookup=False)
    for _ in range(500):
        simulation.drafter.policy.acceptance.add(0)
    speed_up(simulation, max_tokens=300)
    assert speed_up(simulation)[0] > 1.4


def test_two_streams_share_their_passes(target, good_draft):
    ratio, (first, second) = speed_up(Simulation(target, good_draft, lookup=False), streams=2)
    assert ratio > 1.2
    assert first.verdicts[10].timings.forward_pass == second.verdicts[10].timings.forward_pass


@pytest.mark.parametrize("with_model", [False, True])
def test_the_lookup_carries_a_repeating_text_while_the_model_rests(target, good_draft, with_model):
    simulation = Simulation(target, good_draft if with_model else None)
    ratio, _ = speed_up(simulation, max_tokens=400, logit_bias={50: 100})
    assert ratio > 3
    assert simulation.draft_rows < 250


def test_windows_drafted_ahead_start_the_next_pass_without_a_round_trip(target, good_draft):
    def share_without_wait(draft_ahead):
        simulation = Simulation(
            target,
            good_draft,
            step_seconds=1e-4,
            round_trip=0.05,
            shares_hardware=False,
            lookup=False,
            draft_ahead=draft_ahead,
        )
        _, (run,) = speed_up(simulation)
        return sum(not verdict.needs_window for verdict in run.verdicts) / len(run.verdicts)

    assert share_without_wait("off") < 0.1
    assert share_without_wait("on") > 0.5


def on_accelerators(target, draft, pass_ms, row_ms, **settings):
    return Simulation(
        target,
        draft,
        step_seconds=1e-3,
        rows_a_step=256,
        round_trip=1e-3,
        host_seconds=3e-4,
        pass_seconds=lambda rows: (pass_ms + row_ms * rows) / 1e3,
        shares_hardware=False,
        **settings,
    )


@pytest.mark.parametrize("streams", [1, 8, 48])
@pytest.mark.parametrize(("pass_ms", "row_ms"), [(2, 0.1), (5, 0.03)])
def test_at_a_gpus_pace_speculation_is_never_slower_than_plain(
    target, good_draft, streams, pass_ms, row_ms
):
    simulation = on_accelerators(target, good_draft, pass_ms, row_ms)
    speed_up(simulation, streams, max_tokens=30)
    assert speed_up(simulation, streams, max_tokens=100)[0] > 0.97


def test_two_groups_take_turns_when_drafting_is_slower_than_a_second_pass(target):
    simulation = on_accelerators(target, target, pass_ms=2, row_ms=0.05, lookup=False)
    prompts = [[*PROMPT, 10 + index] for index in range(16)]
    simulation.run(prompts, max_tokens=100, max_draft_tokens=4, **OPTIONS)
    assert statistics.median(simulation.rows_by_pass) == 8 * 5
