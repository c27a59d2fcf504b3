"""Models with gated delta nets: their states, their guesses' records, and their saved prefixes."""

import random

import pytest
import torch

from draftwire_engine.batch import Segment
from draftwire_engine.cpu import library
from draftwire_engine.runner import Runner
from tests.engine.test_models import IDS, assert_equals_stock, load
from tests.services.test_families import EXACT_DRAFT, SAMPLED, assert_is_stock
from tests.support.bench import Bench, chain, right_for, second_siblings, wrong
from tests.support.cluster import disturbed
from tests.support.oracle import Oracle
from tests.support.passes import Intercept
from tests.support.services import serve
from tests.support.tiny import HYBRID_FAMILIES, PROMPT


def text(length, seed=0):
    return random.Random(seed).choices(range(3, 90), k=length)


@pytest.fixture(scope="module")
def folder(zoo):
    return zoo.model("qwen3_5_text", dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def stock(folder):
    return Oracle(folder)


@pytest.fixture(scope="module")
def bench(folder):
    return Bench(folder, max_running=8)


def cached_tokens(run):
    return run.verdicts[-1].cached_tokens


def logprobs(run):
    return [entry.logprob for verdict in run.verdicts for entry in verdict.logprobs]


@pytest.mark.parametrize("family", HYBRID_FAMILIES)
def test_the_logits_equal_stock(zoo, family):
    folder = zoo.model(family, dtype=torch.bfloat16)
    model = load(folder)
    assert model.fast_paths["delta_net"]
    assert_equals_stock(model, folder)


def test_the_logits_equal_stock_on_torch_alone(folder, monkeypatch):
    monkeypatch.setenv(library.OVERRIDE, "torch")
    assert_equals_stock(load(folder), folder)


def test_guesses_leave_no_trace_in_the_state(folder):
    runner = Runner(load(folder), 1 << 20, 8)
    states = runner.cache.states

    def state_after(guesses, parents):
        runner.forward([Segment([0], 0, IDS[:5] + guesses, parents, state=0)])
        history = slice(states.spec.history)
        parts = [(layer.states[0], layer.inputs[history]) for layer in states.layers.values()]
        return torch.cat([tensor.flatten() for part in parts for tensor in part])

    first = state_after([7, 8, 9], (-1, -1, 1))
    assert first.any()
    assert torch.equal(first, state_after([20, 21, 22], (-1, 0, 1)))
    torch.testing.assert_close(first, state_after([], ()))


def test_a_batch_that_would_write_past_the_states_or_the_records_is_refused(folder):
    runner = Runner(load(folder), 1 << 16, 2)
    pools = runner.cache.pools
    with pytest.raises(ValueError, match="state lies past"):
        runner.forward([Segment([0], 0, [5], state=pools.states)])
    guesses = pools.records + 1
    with pytest.raises(ValueError, match="more guesses than"):
        runner.forward([Segment([0], 0, [5] * (1 + guesses), [-1] * guesses)])


def test_a_guess_that_overflows_spoils_only_its_descendants(zoo):
    folder = zoo.model("qwen3_5_text", nan_token=96)
    runner = Runner(load(folder), 1 << 20, 8)
    tree = Segment([0], 0, [*IDS[:3], 96, 7, IDS[3]], (-1, 0, -1), range(6), state=0)
    logits = runner.forward([tree])
    assert logits[3:5].isnan().all()
    expected = Oracle(folder).logits(IDS[:4])
    torch.testing.assert_close(logits[[0, 1, 2, 5]], expected, rtol=1e-4, atol=2e-4)


def test_the_same_text_comes_under_different_patterns_of_rejection(bench, stock):
    prompt = text(70)
    options = {"max_tokens": 40, "seed": 1, "top_logprobs": 1, **SAMPLED}
    plain = bench.generate(prompt, **options)
    truth = plain.output
    assert_is_stock(stock, prompt, truth, 40, seed=1)
    drafters = [right_for(truth, correct, 4) for correct in (0, 1, 3, 4)]
    drafters += [second_siblings(truth, 3), right_for(truth, 35, 35)]
    runs = [
        bench.submit(prompt, drafter, max_draft_tokens=40, cache_salt=str(index), **options)
        for index, drafter in enumerate(drafters)
    ]
    bench.finish()
    assert [max(run.accepted) for run in runs] == [0, 1, 3, 4, 3, 35]
    for run in runs:
        assert run.output == truth
        assert logprobs(run) == pytest.approx(logprobs(plain), abs=2e-4)


def test_after_second_siblings_a_cached_turn_equals_a_cold_one(bench, stock):
    prompt = text(20, seed=2)
    options = {"seed": 2, "top_logprobs": 1, **SAMPLED}
    truth = bench.generate(prompt, max_tokens=35, cache_salt="truth", **options).output
    # The boundaries at 32 and 48 are both crossed inside an accepted path.
    drafter = second_siblings(truth, 4)
    first = bench.generate(prompt, drafter, max_tokens=35, max_draft_tokens=8, **options)
    assert (first.output, set(first.accepted)) == (truth, {4})

    turn = [*prompt, *truth, *PROMPT]
    cached = bench.generate(turn, max_tokens=8, **options)
    cold = bench.generate(turn, max_tokens=8, cache_salt="cold", **options)
    assert (cached_tokens(cached), cached_tokens(cold)) == (48, 0)
    assert cached.output == cold.output
    assert logprobs(cached) == pytest.approx(logprobs(cold), abs=2e-4)
    assert_is_stock(stock, turn, cached.output, 8, seed=2)


def test_states_are_left_at_the_prompts_end_and_where_prompts_part(bench, stock):
    shared = text(40, seed=3)

    def cached_for(prompt, max_tokens=2):
        run = bench.generate(prompt, max_tokens=max_tokens, seed=0, **SAMPLED)
        assert_is_stock(stock, prompt, run.output, max_tokens, seed=0)
        return cached_tokens(run)

    assert cached_for(shared + text(30, seed=4), max_tokens=45) == 0
    assert cached_for(shared + text(30, seed=4)) == 64
    # The second prompt finds blocks and no state, and leaves one for the third.
    assert cached_for(shared + text(30, seed=5)) == 0
    assert cached_for(shared + text(30, seed=6)) == 32


def test_a_long_reply_leaves_only_two_states(bench):
    pool = bench.scheduler.tables.state_pool
    before = set(pool._block_of)
    bench.generate(text(20, seed=7), max_tokens=70, seed=0, **SAMPLED)
    assert len(set(pool._block_of) - before) == 2


def test_choices_of_one_prompt_share_its_prefill(bench, stock):
    prompt = text(50, seed=8)
    runs = [bench.submit(prompt, max_tokens=3, seed=seed, **SAMPLED) for seed in range(3)]
    bench.finish()
    assert [cached_tokens(run) for run in runs] == [0, 48, 48]
    for seed, run in enumerate(runs):
        assert_is_stock(stock, prompt, run.output, 3, seed)


def test_a_pass_that_fails_after_advancing_the_states_loses_only_the_request_at_fault(bench, stock):
    prompts = [text(30, seed) for seed in (9, 10, 11)]
    runs = [bench.submit(prompt, max_tokens=12, seed=0, **SAMPLED) for prompt in prompts]
    while len(runs[1].output) < 5:
        bench.step()
    fatal = (runs[1].length, runs[1].output[-1])

    def fail_afterwards(segments, run):
        logits = run()
        if fatal in [(segment.end_slot, segment.token_ids[-1]) for segment in segments]:
            raise MemoryError
        return logits

    with Intercept(bench.engine.runner, fail_afterwards):
        bench.finish()
    assert [bool(run.error) for run in runs] == [False, True, False]
    for index in (0, 2):
        assert_is_stock(stock, prompts[index], runs[index].output, 12, seed=0)


def test_guesses_are_cut_to_the_records_that_are_left(folder, stock):
    bench = Bench(folder, cache_size=60_000, max_running=2)
    assert bench.target.runner.cache.pools.records == 8
    truth = bench.generate(PROMPT, max_tokens=24, seed=0, **SAMPLED).output
    options = {"max_tokens": 24, "max_draft_tokens": 20, "seed": 0, **SAMPLED}
    right = bench.generate(PROMPT, right_for(truth, 20, 20), **options)
    assert (right.output, max(right.accepted)) == (truth, 8)
    never_right = bench.generate(
        PROMPT, lambda output: chain([wrong(truth[len(output)])]), **options
    )
    assert never_right.output == truth
    assert bench.scheduler.tables.records.available == 8


async def test_a_draft_that_grows_trees_over_several_steps_guesses_from_the_right_state(folder):
    """The target's choice is the draft's first at every node, so each pass accepts a deepest path."""
    async with serve(folder, folder, **EXACT_DRAFT) as services:
        options = {"max_tokens": 40, "max_draft_tokens": 12, "seed": 3, **SAMPLED}
        reply = await services.client.generate(text(40), **options)
        drafter = services.draft.drafter
        drafter.model.tables.check_integrity()
    assert_is_stock(Oracle(folder), text(40), reply.token_ids, 40, seed=3)
    assert reply.finish.accepted_tokens >= 30


async def test_a_reply_moves_to_another_verifier_unchanged(cluster, folder, stock):
    verifiers = [await cluster.verifier(folder) for _ in range(2)]
    client = await cluster.client(await cluster.draft(*verifiers, model=folder), resume_timeout=0)

    async def strike():
        (victim,) = (verifier for verifier in verifiers if verifier.busy)
        victim.network.close()

    options = {"max_tokens": 80, "max_draft_tokens": 2, "seed": 4, **SAMPLED}
    reply = await disturbed(client.stream(PROMPT, **options), strike)
    assert_is_stock(stock, PROMPT, reply.token_ids, 80, seed=4)
    assert reply.finish.failovers == 1
