"""The drafting loop's bookkeeping, on the simulated clock."""

import random

import pytest

from draftwire.durations import to_seconds
from tests.support.passes import observe_passes
from tests.support.simulation import Simulation
from tests.support.tiny import PROMPT, VOCABULARY

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.mark.parametrize("draft_ahead", ["off", "on"])
def test_large_trees_over_repeating_prompts_keep_the_cache_in_order(zoo, target, draft_ahead):
    simulation = Simulation(
        target, zoo.model(noise=0.3), step_seconds=1e-5, draft_ahead=draft_ahead
    )
    for seed in range(25):
        rng = random.Random(seed)
        prompts = [[rng.randrange(3, VOCABULARY) for _ in range(rng.randint(2, 6))] * 5]
        (run,), _ = simulation.run(prompts, max_tokens=20, max_draft_tokens=64, **GREEDY)
        assert (
            run.output
            == simulation.run(prompts, max_tokens=20, max_draft_tokens=0, **GREEDY)[0][0].output
        )
    simulation.drafter.step()
    simulation.drafter.model.tables.allocator.check_integrity([])


def test_a_long_prompt_with_a_fixed_window_is_prefilled_a_chunk_at_a_time(target, good_draft):
    simulation = Simulation(target, good_draft, lookup=False)
    run = simulation.submit(PROMPT * 50, max_draft_tokens=4, **GREEDY)
    rows = []
    observe_passes(
        simulation.drafter.model.runner,
        lambda segments: rows.append(sum(len(segment.token_ids) for segment in segments)),
    )
    simulation.run_until(lambda runs: len(run.verdicts) >= 2)
    assert max(rows) < 80
    assert run.verdicts[1].verified_nodes == 4


def test_queued_requests_do_not_take_the_draft_cache_from_a_running_one(target):
    def passes(queued):
        simulation = Simulation(
            target, target, lookup=False, max_running=1, draft_cache_size=24 * 8192
        )
        for index in range(queued + 1):
            simulation.submit(
                [10 + index, *PROMPT * 3], max_tokens=250, max_draft_tokens=4, **GREEDY
            )
        return len(simulation.run_until(lambda runs: runs[0].done)[0].verdicts)

    assert passes(queued=12) == passes(queued=0)


@pytest.mark.drafting_fails
def test_one_streams_failure_ends_drafting_for_that_stream_alone(target, good_draft):
    simulation = Simulation(target, good_draft, lookup=False)
    drafter = simulation.drafter
    rank_batch = drafter.model.runner.backend.rank_batch

    def fail_on_bias(logits, sampling, rows, count):
        if any(request.params.logit_bias for request in sampling.as_requests()):
            raise IndexError("this request only")
        return rank_batch(logits, sampling, rows, count)

    drafter.model.runner.backend.rank_batch = fail_on_bias
    options = {"max_tokens": 30, "max_draft_tokens": 3, **GREEDY}
    sound = simulation.submit(PROMPT, **options)
    simulation.submit(PROMPT, logit_bias={5: 1}, **options)
    simulation.run_until(lambda runs: sound.done)
    assert simulation.failed == [2]
    assert all(verdict.verified_nodes for verdict in sound.verdicts[1:-1])


def test_a_huge_window_takes_bounded_work_and_does_not_hold_up_its_neighbours(target, good_draft):
    simulation = Simulation(
        target, good_draft, pass_seconds=lambda rows: 0.01, rows_a_step=999, shares_hardware=False
    )
    huge = simulation.submit(PROMPT, max_tokens=300, max_draft_tokens=256, temperature=2, seed=1)
    small = simulation.submit(PROMPT[::-1], max_tokens=40, max_draft_tokens=2, **GREEDY)
    simulation.run_until(lambda runs: small.done)

    def longest_wait(run):
        return max(to_seconds(verdict.timings.before_pass) for verdict in run.verdicts)

    assert max(verdict.verified_nodes for verdict in huge.verdicts) > 200
    # A step takes 5 ms.
    assert longest_wait(small) < 12 * 0.005 < longest_wait(huge) < 36 * 0.005
