"""Requests that come, go, guess and share prefixes in a small cache, on each kind of pool."""

import asyncio
import random
from dataclasses import replace

import pytest
import torch

from tests.hybrid.test_delta_nets import text
from tests.services.test_families import EXACT_DRAFT, SAMPLED, assert_is_stock
from tests.support.bench import Bench, right_for, second_siblings
from tests.support.oracle import Oracle
from tests.support.services import eventually, serve
from tests.verifier.test_async_scheduling import EagerDevice

# Each cache holds about a dozen blocks, and its model's windows cross a block or two.
MODELS = {
    "qwen3_5_text": ({}, 100_000),
    "gemma3_text": ({"sliding_window": 20}, 100_000),
    "llama4_text": ({"attention_chunk_size": 24}, 100_000),
    "mistral": ({"sliding_window": 20}, 70_000),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, zoo):
    settings, cache_size = MODELS[request.param]
    folder = zoo.model(request.param, dtype=torch.bfloat16, **settings)
    bench = Bench(folder, cache_size=cache_size, max_running=4, max_batch_rows=40)
    assert any(vars(bench.target.runner.cache.pools).values())
    return bench, EagerDevice(bench), Oracle(folder)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))]
)
def test_every_request_gets_stock_tokens_and_nothing_is_left_held(model, seed):
    bench, device, stock = model
    rng = random.Random(seed)
    cases = []
    for index in range(4):
        prompt = text(rng.choice((16, 35, 48)), seed) + text(rng.randrange(20), index)
        options = {"max_tokens": rng.randint(20, 40), "seed": index, **SAMPLED}
        alone = bench.generate(prompt, cache_salt=f"alone {seed} {index}", **options)
        assert_is_stock(stock, prompt, alone.output, options["max_tokens"], index)
        cases.append((prompt, options, alone.output))
    assert device.launched_ahead

    runs = []
    for index, (prompt, options, truth) in enumerate(cases * 2):
        drafter = rng.choice((None, right_for(truth, 2, 4), second_siblings(truth, 3)))
        runs.append((bench.submit(prompt, drafter, max_draft_tokens=6, **options), truth))
        for _ in range(rng.randrange(6)):
            bench.step()
        device.fails_ahead |= index == 5
    bench.finish()
    device.fails_ahead = False
    # A request that is alone in the pass that fails is taken to be its cause.
    assert sum(bool(run.error) for run, _ in runs) <= 1
    for run, truth in runs:
        assert run.output == (truth[: len(run.output)] if run.error else truth)
    assert any(run.verdicts[-1].cached_tokens for run, _ in runs)
    assert bench.scheduler.tables.usage == 0


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text"])
async def test_a_draft_with_too_small_a_cache_for_all_streams_is_never_wrong(zoo, family):
    folder = zoo.model(family, dtype=torch.bfloat16, **MODELS[family][0])
    settings = {"draft_cache_size": 70_000, "max_branches": 1, **EXACT_DRAFT}
    prompts = [text(40, seed) for seed in range(6)]
    options = {"max_tokens": 30, "max_draft_tokens": 3, "seed": 0, **SAMPLED}
    async with serve(folder, folder, **settings) as services:
        tables = services.draft.drafter.model.tables
        assert tables.vacancies < len(prompts)
        replies = await asyncio.gather(*(services.client.generate(p, **options) for p in prompts))
        await eventually(lambda: tables.usage == 0)
    tables.check_integrity()
    stock = Oracle(folder)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_is_stock(stock, prompt, reply.token_ids, 30, seed=0)
        assert reply.finish.accepted_tokens == reply.finish.drafted_tokens
    assert any(reply.finish.accepted_tokens for reply in replies)


def test_two_groups_take_turns_with_their_passes_launched_ahead(model, monkeypatch):
    bench, device, _ = model
    options = {"max_tokens": 22, "seed": 5, **SAMPLED}
    prompts = [text(10, seed) for seed in range(2)]
    truths = [bench.generate(prompt, **options).output for prompt in prompts]
    add = bench.engine.add
    monkeypatch.setattr(bench.engine.pacer, "_should_take_turns", lambda *_: True)
    monkeypatch.setattr(bench.engine, "add", lambda request: add(replace(request, max_wait=20)))
    device.launched_ahead = 0
    runs = [
        bench.submit(prompt, second_siblings(truth, 2), max_draft_tokens=4, **options)
        for prompt, truth in zip(prompts, truths, strict=True)
    ]
    bench.finish()
    assert [run.output for run in runs] == truths
    assert device.launched_ahead > 4
    assert all(max(run.accepted) == 2 for run in runs)
