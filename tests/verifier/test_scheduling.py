"""Which rows run in a pass."""

import pytest

from draftwire_engine import devices
from draftwire_verifier.batch_limits import with_batch_limits
from tests.support.bench import Bench, Tree, chain
from tests.support.passes import observe_passes
from tests.support.services import verifier_config
from tests.support.tiny import PROMPT
from tests.verifier.planning import Planner, cpu_costs, cpu_pass

GREEDY = {"temperature": 0, "ignore_eos": True}
LONG_PROMPT = [3 + index % 83 for index in range(400)]


def likely(*confidences):
    return Tree(range(len(confidences)), range(-1, len(confidences) - 1), confidences)


def test_a_late_window_is_followed_and_one_that_was_left_is_dropped():
    on = Planner()
    seq = on.decoding(max_wait=1)
    on.commit(seq, [7, 8])
    on.offer(seq, Tree([9, 7, 8, 3, 4, 5], [-1, -1, 1, 0, 2, 4]), position=4)
    late = on.sequences.window_was_late[seq]
    assert (on.window(seq), late, on.wait_left(seq, 0)) == (Tree([4, 5], [-1, 0]), True, 0)
    on.commit(seq, [4])
    assert (on.window(seq), on.wait_left(seq, 0)) == (Tree([5], [-1]), 0)
    on.commit(seq, [6])
    on.offer(seq, chain([4, 5, 1]), position=6)
    assert (on.window(seq).token_ids, on.wait_left(seq, 0.25)) == ([], 0.75)


def test_only_a_current_empty_window_ends_the_wait():
    on = Planner()
    seq = on.queue(max_wait=1)
    on.plan()
    assert on.wait_left(seq, 0) == 0  # never before the first token
    on.commit(seq, [7])
    on.offer(seq, Tree(), position=4)
    assert on.wait_left(seq, 0) == 1
    on.offer(seq, Tree(), position=5)
    assert on.wait_left(seq, 0) == 0


def test_a_waiting_stream_holds_up_no_one_and_runs_when_its_time_is_up():
    on = Planner()
    waiting = on.decoding(max_wait=1)
    other = on.decoding()
    assert on.plan(now=0.5).seqs.tolist() == [other]
    assert on.plan(now=1).seqs.tolist() == [waiting, other]


def test_rows_go_to_the_likeliest_nodes_across_requests():
    on = Planner(max_rows=6)
    on.decoding(window=likely(0.9, 0.9, 0.9, 0.5))
    on.decoding(window=likely(0.8, 0.3, 0.9))
    assert on.plan().guesses.sizes.tolist() == [3, 1]


@pytest.mark.parametrize(("streams", "nodes"), [(1, 4), (16, 0)])
def test_an_automatic_window_shrinks_as_rows_stop_being_free(streams, nodes):
    on = Planner()
    for _ in range(streams):
        on.decoding(window=likely(*[0.7] * 10))
    assert set(on.plan().guesses.sizes) == {nodes}


def test_a_fixed_window_is_verified_whatever_it_costs_its_own_request():
    on = Planner()
    on.decoding(window=likely(*[0.1] * 256), max_draft_tokens=256)
    assert on.plan().guesses.sizes[0] == 256
    on.decoding()
    # Beside another request, a pass stays within 2 s.
    assert on.plan().guesses.sizes[0] in (97, 98)


def test_guesses_never_preempt():
    on = Planner(blocks=2)
    first = on.decoding(14, window=chain(range(10)))
    second = on.decoding()
    assert on.plan().guesses.sizes.tolist() == [2, 0]
    assert on.running.tolist() == [first, second]


def test_a_long_prefill_is_chunked_to_a_few_passes_and_lets_a_short_one_by():
    on = Planner()
    on.decoding()
    on.queue(5000)
    on.queue(5)
    plan = on.plan()
    assert cpu_pass(plan.trunk_rows.sum()) <= 4 * cpu_pass(1)
    assert plan.do_sample.tolist() == [True, False, True]
    assert plan.trunk_rows[1] > 8


def test_requests_queue_in_order_past_the_cache_and_the_running_limit():
    for on in (Planner(blocks=6), Planner(max_running=2)):
        seqs = [on.queue(length) for length in (20, 20, 20, 1)]
        on.plan()
        assert (on.running.tolist(), list(on.queued)) == (seqs[:2], seqs[2:])


def test_chunks_keep_their_time_at_any_depth():
    # At the prompt's end, attention costs a row five times what the weights do.
    seconds_per_context_token = 1.4e-5
    on = Planner(costs=cpu_costs(seconds_per_context_token=seconds_per_context_token))
    seq = on.queue(7000)
    times = []
    while (computed := on.tables.num_computed[seq]) < 7000:
        plan = on.plan()
        (rows,) = plan.trunk_rows
        attended = sum(range(computed, computed + rows))
        times.append(cpu_pass(rows) + attended * seconds_per_context_token)
        on.tables.mark_computed(plan.seqs, computed + plan.trunk_rows)
    assert max(times) <= 2
    assert min(times[:-1]) > 1.8


@pytest.mark.parametrize("suffix", [0, 5])
def test_requests_that_arrive_together_prefill_their_prefix_once(target, oracle, suffix):
    bench = Bench(target, max_batch_rows=100)
    rows = []
    observe_passes(bench.target.runner, lambda segments: rows.extend(s.token_ids for s in segments))
    prompts = [LONG_PROMPT[:330] + [10 + choice] * suffix for choice in range(8)]
    options = [{"seed": 1, "choice": choice, "ignore_eos": True} for choice in range(8)]
    runs = [bench.submit(p, max_tokens=3, **o) for p, o in zip(prompts, options, strict=True)]
    bench.finish()
    # Each computes what follows the last shared block, and two of its output tokens.
    assert sum(map(len, rows)) == 320 + 8 * (10 + suffix + 2)
    assert [run.verdicts[0].cached_tokens for run in runs] == [0] + [320] * 7
    for run, prompt, sampling in zip(runs, prompts, options, strict=True):
        assert run.output == oracle.generate(prompt, 3, **sampling)


def test_a_prefix_is_still_prefilled_if_its_first_request_is_cancelled(target, oracle):
    bench = Bench(target, max_batch_rows=100)
    first, second, salted = (
        bench.submit(LONG_PROMPT, max_tokens=3, cache_salt=salt, **GREEDY) for salt in "aab"
    )
    bench.step()
    bench.engine.cancel([first.request.request_id])
    bench.runs.remove(first)
    bench.finish()
    assert second.output == salted.output == oracle.generate(LONG_PROMPT, 3, **GREEDY)
    assert 0 == salted.verdicts[0].cached_tokens < second.verdicts[0].cached_tokens < 100


def test_any_number_of_requests_may_come_and_go_during_one_pass(target, oracle):
    bench = Bench(target, max_running=1, max_queued=1)
    run = bench.submit(PROMPT, max_tokens=3, **GREEDY)

    def churn(segments):
        for _ in range(20):
            bench.engine.cancel([bench.submit(PROMPT).request.request_id])
            bench.runs.pop()

    observe_passes(bench.target.runner, churn)
    bench.finish()
    assert run.output == oracle.generate(PROMPT, 3, **GREEDY)
    assert not bench.engine.sequences.seq_of


@pytest.mark.parametrize(
    ("gibibytes", "running", "rows", "chosen"),
    [
        (None, None, None, (64, 1024)),
        (24, None, None, (256, 2048)),
        (80, None, None, (1024, 8192)),
        (192, 8, 16, (8, 16)),
        (192, 8, None, (8, 8192)),
        (192, None, 512, (512, 512)),
        (24, 4096, None, (4096, 4096)),
    ],
)
def test_default_limits_follow_the_gpus_memory_and_flags_win(gibibytes, running, rows, chosen):
    config = verifier_config("m", max_running=running, max_batch_rows=rows)
    config = with_batch_limits(config, gibibytes and gibibytes << 30)
    assert (config.max_running, config.max_batch_rows) == chosen


def test_the_host_waits_for_each_chunk_of_a_prompt_before_it_plans_the_next(bench, monkeypatch):
    events = []
    monkeypatch.setattr(devices, "synchronize", lambda device: events.append("wait"))
    with observe_passes(bench.engine.runner, lambda segments: events.append("pass")):
        bench.generate(LONG_PROMPT, max_tokens=1, cache_salt="chunks")
    assert len(events) > 1
    assert events == ["pass", "wait"] * (len(events) // 2) + ["pass"]
