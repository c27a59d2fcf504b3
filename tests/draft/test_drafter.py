"""The drafting loop's bookkeeping, on the simulated clock."""

import random

import pytest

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
    simulation.drafter.model.allocator.check_integrity([])


def test_a_long_prompt_with_a_fixed_window_is_prefilled_a_chunk_at_a_time(target, good_draft):
    simulation = Simulation(target, good_draft, lookup=False)
    run = simulation.submit(PROMPT * 50, max_draft_tokens=4, **GREEDY)
    while not run.verdicts:
        simulation.engine.step()
    while len(run.verdicts) < 2:
        simulation.draft_rows = 0
        simulation.drafter.step()
        assert simulation.draft_rows < 80
        simulation.engine.step()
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
