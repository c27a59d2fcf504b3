"""What the verifier expects a step to cost, and how it learns."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from draftwire_engine.model import Miniature
from draftwire_verifier.core.cost_model import CostModel
from draftwire_verifier.core.profiling import denoise, measure_costs
from tests.support.bench import Tree
from tests.verifier.planning import Planner, cpu_costs, cpu_pass


def test_costs_follow_the_passes_and_shrug_off_one_bad_measurement():
    costs = CostModel({1: 0.1, 2: 0.9, 4: 0.1, 8: 0.2})
    assert [costs.pass_seconds(rows) for rows in (2, 6, 16)] == pytest.approx([0.1, 0.15, 0.4])
    for _ in range(50):
        costs.observe_pass(4, 0.3)
    assert costs.pass_seconds(4) == pytest.approx(0.3, rel=0.01)


def test_denoising_recovers_the_curve_and_keeps_a_real_step():
    rng = random.Random(0)
    truth = {rows: cpu_pass(rows) for rows in (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16)}
    noisy = {rows: [s, *(s * rng.uniform(0.9, 1.3) for _ in range(3))] for rows, s in truth.items()}
    table = denoise(noisy)
    assert table[5] / table[1] == pytest.approx(truth[5] / truth[1], abs=0.08)
    assert denoise(noisy | {7: [0.3, 0.31, 0.32, 0.33]})[7] == 0.3


def test_host_time_is_learned_for_each_request_and_lowers_the_expected_rate():
    costs = cpu_costs()
    before = costs.tokens_per_second(4)
    for _ in range(100):
        costs.observe_host(2, 0.052)
    assert costs.step_seconds(4, 4) == pytest.approx(0.104 + 0.104, rel=0.01)
    assert costs.tokens_per_second(4) == pytest.approx(before / 2, rel=0.01)
    assert costs.outlook(4).step_seconds[0] == costs.step_seconds(4, 4)


def test_one_stall_of_the_host_moves_its_estimate_little():
    costs = cpu_costs()
    costs.observe_host(1, 60)
    assert costs.step_seconds(1, 1) < 1.2 * cpu_pass(1)


def test_a_deep_context_makes_guesses_dearer():
    def window_size(context):
        on = Planner(costs=cpu_costs(seconds_per_context_token=1e-5))
        on.cost_model.observe_pass(1, cpu_pass(1) + 1e-5 * context, context)
        assert on.cost_model.pass_seconds(4) == pytest.approx(cpu_pass(4) + 4e-5 * context)
        on.decoding(window=Tree(range(10), range(-1, 9), [0.7] * 10))
        return on.plan().guesses.sizes[0]

    assert (window_size(0), window_size(5000)) == (4, 1)


def test_a_replayed_pass_costs_its_graphs_size_and_guesses_fill_the_graph():
    costs = cpu_costs(graph_sizes=(1, 8, 16))
    expected = [cpu_pass(rows) for rows in (1, 8, 8, 16, 16, 17)]
    assert costs.pass_seconds(np.array([1, 2, 8, 9, 16, 17])) == pytest.approx(expected)
    on = Planner(costs=costs)
    on.decoding(window=Tree(range(20), range(-1, 19), [0.7] * 20))
    assert on.plan().guesses.sizes[0] == 7


@pytest.mark.parametrize(
    ("seconds", "stalled_pass", "counts"),
    [(0.001, None, [4, 4]), (0.2, None, [1, 1]), (0.2, 4, [1, 2])],
)
def test_slow_passes_are_timed_once_unless_they_were_disturbed(seconds, stalled_pass, counts):
    timed_rows = []

    def time_pass(segments):
        rows = len(segments[0].token_ids)
        timed_rows.append(rows)
        return seconds * max(1, rows / 4) * (2 if len(timed_rows) == stalled_pass else 1)

    runner = SimpleNamespace(
        model=SimpleNamespace(vocab_size=100, context_length=8192, miniature=None),
        cache=SimpleNamespace(block_count=512),
        graph_sizes=(),
        time_pass=time_pass,
    )
    costs = measure_costs(runner, max_rows=1024)
    assert [timed_rows.count(2), timed_rows.count(3)] == counts
    for rows in (1, 3, 6, 12, 100):
        assert costs.pass_seconds(rows) == pytest.approx(seconds * max(1, rows / 4), rel=0.05)


@pytest.mark.parametrize("miniature", [None, Miniature(forward=None, share=1 / 8)])
def test_start_up_measures_rows_and_depth(miniature):
    def true_seconds(rows, context):
        return cpu_pass(rows) + 1e-5 * rows * context

    def time_pass(segments):
        return true_seconds(len(segments[0].token_ids), segments[0].first_slot)

    runner = SimpleNamespace(
        model=SimpleNamespace(vocab_size=100, context_length=8192, miniature=miniature),
        cache=SimpleNamespace(block_count=512),
        graph_sizes=(),
        time_pass=None if miniature else time_pass,
        time_miniature=lambda segments: time_pass(segments) * miniature.share,
    )
    costs = measure_costs(runner, max_rows=1024)
    for rows, context in ((1, 0), (6, 100), (500, 7000)):
        assert costs.pass_seconds(rows, context) == pytest.approx(true_seconds(rows, context))
