"""The benchmark's own logic. Nothing here is timed."""

import pytest
import torch

from benchmarks import simulated_device
from benchmarks.figures import against_plain
from benchmarks.proxy import Proxy
from benchmarks.simulated import Simulation
from benchmarks.steady_state import Recording, SteadyState
from benchmarks.timing import interleave
from draftwire import AsyncClient
from draftwire.v1.generation_pb2 import GenerateResponse, GenerationFinish
from draftwire_cli.evaluate.measure import Timing
from draftwire_engine.batch import Batch, Segment
from tests.support.tiny import PROMPT


def timing(output, seconds):
    return Timing(
        5, [output], 0, 10, 10 + seconds, len(output) - 1, [GenerationFinish(target_passes=2)]
    )


def test_rates_count_from_the_first_token_and_a_different_output_shows():
    figures = against_plain(
        {
            "plain": [timing([1, 2, 3], 2)],
            "fast": [timing([1, 2, 3], 1)],
            "wrong": [timing([1, 2, 4], 1)],
        }
    )
    assert (figures["plain: tokens/s"], figures["fast / plain"]) == (1, 2)
    assert (figures["fast: ids equal plain"], figures["wrong: ids equal plain"]) == (True, False)


def test_sides_take_turns_in_a_rotating_order():
    order = []
    interleave(
        {name: lambda item, name=name: order.append(f"{name}{item}") for name in "ab"}, [1, 2]
    )
    assert order == ["a1", "b1", "b2", "a2"]


async def test_the_delaying_proxy_carries_a_generation(pair, oracle):
    with Proxy(pair.draft.address, 0.02) as far:
        async with AsyncClient(far.address) as client:
            reply = await client.generate(PROMPT, max_tokens=8, temperature=0, ignore_eos=True)
    assert reply.token_ids == oracle.generate(PROMPT, 8, temperature=0, ignore_eos=True)


def recording(*arrivals):
    messages = [
        GenerateResponse(token_ids=ids, accepted_tokens=len(ids) - 1) for _, ids in arrivals
    ]
    return Recording([time for time, _ in arrivals], [m.SerializeToString() for m in messages])


def test_a_steady_rate_leaves_out_the_start_and_counts_a_stall_at_the_end():
    steady = recording((1, [1] * 50), (9, [2]), (14, [3, 4]), (21, [5, 6, 7, 8]), (22, [9] * 50))
    stalled = recording((10, [1]), (11, [2]), (30, [3]))
    run = SteadyState.of([steady, stalled], start=10, end=20, cpu_shares={})
    assert run.tokens_per_second == pytest.approx(6 / 12 + 2 / 20)
    assert run.accepted_share == pytest.approx(4 / 12 / run.tokens_per_second)


def test_runs_agree_only_if_their_common_tokens_do():
    def run(*later):
        return SteadyState.of([recording((0, [1]), (2, later))], 0, 1, {})

    assert run(2, 3).agrees_with(run(2))
    assert run(2).agrees_with(run(2, 3))
    assert not run(2, 3).agrees_with(run(2, 4, 5))


def test_the_simulated_draft_is_right_as_often_as_it_says():
    truth = simulated_device.logits_by_state(20, is_draft=False).argmax(1, keepdim=True)
    best = simulated_device.logits_by_state(20, is_draft=True).exp().topk(2)
    hit_rates = (best.indices == truth).float().mean(0)
    assert hit_rates.cumsum(0).tolist() == pytest.approx([0.77, 0.86], abs=0.01)
    assert best.values.mean(0).tolist() == pytest.approx(hit_rates.tolist(), abs=0.01)


def test_a_simulated_pass_takes_its_full_time_after_the_one_before_it(monkeypatch):
    class Clock:
        now = 100.0

        def perf_counter(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    clock = Clock()
    monkeypatch.setattr(simulated_device, "time", clock)
    states = torch.arange(simulated_device.STATES)[:, None]
    device = simulated_device.SimulatedDevice(8, 0.5, states)
    batch = Batch.of([Segment([0], 3, [4, 5], logits_indices=[1])])
    first = device.launch(batch)
    clock.sleep(2)
    second = device.launch(batch)
    assert first.result().logits.tolist() == [[(5 * 7919 + 4 * 104729) % 65521]]
    assert clock.now == 109
    second.result()
    assert clock.now == 118
    clock.sleep(20)
    device.launch(batch).result()
    assert clock.now == 147


@pytest.mark.slow
def test_the_simulated_case_runs_the_services_and_compares_their_outputs():
    figures = Simulation(["8b"], [1], seconds=0.5).run(repeats=1)
    assert figures["8b x 1, speculative: ids equal plain"] is True
