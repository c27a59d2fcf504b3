import random

import pytest
from draftwire_speculation.tree import Tree
from draftwire_verifier.core.sequence import Hint, Request

from draftwire_accept import SamplingParams
from draftwire_engine.cache.blocks import BlockAllocator
from draftwire_verifier.core.cost_model import PassCosts, denoise
from draftwire_verifier.core.scheduler import Scheduler
from tests.support.bench import chain
from tests.support.simulation import pass_seconds


def costs():
    return PassCosts({rows: pass_seconds(rows) for rows in range(1, 33)})


def scheduler(blocks=1000, max_running=64, max_rows=512):
    return Scheduler(BlockAllocator(blocks), costs(), max_running, max_rows)


def request(length=4, **fields):
    return Request(SamplingParams(), [1] * length, length, 10_000, frozenset(), print, **fields)


def decoding(on, length=4, **fields):
    """A request whose prompt has been computed, up to its last token."""
    new = request(length, **fields)
    assert on.allocator.open(new.table, new.token_ids)
    new.table.computed = length - 1
    on.running.append(new)
    return new


def likely(*confidences):
    return Tree(range(len(confidences)), range(-1, len(confidences) - 1), confidences)


def test_a_late_window_is_followed_and_one_that_was_left_is_dropped():
    own = request(max_wait=1)
    own.commit([7, 8], now=0)
    own.offer(Hint(4, Tree([9, 7, 8, 3, 4, 5], [-1, -1, 1, 0, 2, 4])))
    assert (own.window, own.late, own.wait_left(0)) == (Tree([4, 5], [-1, 0]), True, 0)
    own.commit([4], now=0)
    assert (own.window, own.wait_left(0)) == (Tree([5], [-1]), 0)
    own.commit([6], now=0)
    own.offer(Hint(6, chain([4, 5, 1])))
    assert (len(own.window), own.wait_left(0.25)) == (0, 0.75)


def test_only_a_current_empty_window_ends_the_wait():
    own = request(max_wait=1)
    assert own.wait_left(0) == 0  # never before the first token
    own.commit([7], now=0)
    own.offer(Hint(4, Tree()))
    assert own.wait_left(0) == 1
    own.offer(Hint(5, Tree()))
    assert own.wait_left(0) == 0


def test_a_waiting_stream_holds_up_no_one_and_runs_when_its_time_is_up():
    on = scheduler()
    waiting, other = decoding(on, max_wait=1, waiting=True), decoding(on)
    assert [work.request for work in on.schedule(now=0.5)] == [other]
    assert [work.request for work in on.schedule(now=1)] == [waiting, other]


def test_rows_go_to_the_likeliest_nodes_across_requests():
    on = scheduler(max_rows=6)
    decoding(on, window=likely(0.9, 0.9, 0.9, 0.5))
    decoding(on, window=likely(0.8, 0.3, 0.9))
    assert [len(work.tree) for work in on.schedule(0)] == [3, 1]


@pytest.mark.parametrize(("streams", "nodes"), [(1, 4), (16, 0)])
def test_an_automatic_window_shrinks_as_rows_stop_being_free(streams, nodes):
    on = scheduler()
    for _ in range(streams):
        decoding(on, window=likely(*[0.7] * 10))
    assert {len(work.tree) for work in on.schedule(0)} == {nodes}


def test_a_fixed_window_is_verified_whatever_it_costs_its_own_request():
    on = scheduler()
    decoding(on, window=likely(*[0.1] * 256), node_limit=256)
    assert len(on.schedule(0)[0].tree) == 256
    decoding(on)
    assert len(on.schedule(0)[0].tree) in (
        97,
        98,
    )  # beside another request, a pass stays within 2 s


def test_guesses_never_preempt():
    on = scheduler(blocks=2)
    first, second = decoding(on, 14, window=chain(range(10))), decoding(on)
    assert [len(work.tree) for work in on.schedule(0)] == [2, 0]
    assert on.running == [first, second]


def test_a_long_prefill_is_chunked_to_a_few_passes_and_lets_a_short_one_by():
    on = scheduler()
    decoding(on)
    on.queued += [request(5000), request(5)]
    plan = on.schedule(0)
    assert pass_seconds(sum(work.trunk_rows for work in plan)) <= 4 * pass_seconds(1)
    assert [work.chooses for work in plan] == [True, False, True]
    assert plan[1].trunk_rows > 8


def test_requests_queue_in_order_past_the_cache_and_the_running_limit():
    for on in (scheduler(blocks=6), scheduler(max_running=2)):
        requests = [request(20), request(20), request(20), request(1)]
        on.queued += requests
        on.schedule(0)
        assert (on.running, list(on.queued)) == (requests[:2], requests[2:])


def test_costs_follow_the_passes_and_shrug_off_one_bad_measurement():
    table = PassCosts({1: 0.1, 2: 0.9, 4: 0.1, 8: 0.2})
    assert [table.seconds(rows) for rows in (2, 6, 16)] == pytest.approx([0.1, 0.15, 0.4])
    for _ in range(50):
        table.observe_pass(4, 0.3)
    assert table.seconds(4) == pytest.approx(0.3, rel=0.01)


def test_denoising_recovers_the_curve_and_keeps_a_real_step():
    rng = random.Random(0)
    truth = {rows: pass_seconds(rows) for rows in (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16)}
    noisy = {rows: [s, *(s * rng.uniform(0.9, 1.3) for _ in range(3))] for rows, s in truth.items()}
    table = denoise(noisy)
    assert table[5] / table[1] == pytest.approx(truth[5] / truth[1], abs=0.08)
    assert denoise(noisy | {7: [0.3, 0.31, 0.32, 0.33]})[7] == 0.3


def test_a_pass_waits_briefly_for_a_prompt_drafter_and_not_for_a_slow_or_silent_one():
    on = scheduler()
    prompt, slow, silent, plain = (decoding(on, max_wait=wait) for wait in (20, 20, 20, 0))
    for own in on.running:
        own.waiting = True
    on.costs = PassCosts({1: 1.0, 64: 1.0})
    for own, seconds in ((prompt, 0.01), (slow, 0.5)):
        own.offer(Hint(len(own.token_ids), Tree(), arrived=own.last_commit + seconds))
    for own in (prompt, slow, silent, plain):
        own.commit([5], now=100)
    assert on.stragglers(now=100) == ([prompt], 0.15)
