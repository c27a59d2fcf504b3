"""Requests that come, go, guess and share prefixes in a small cache, on each kind of pool."""

import random
from dataclasses import replace

import pytest
import torch

from tests.hybrid.test_delta_nets import text
from tests.services.test_families import SAMPLED, assert_is_stock
from tests.support.bench import Bench, right_for, second_siblings
from tests.support.oracle import Oracle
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
    assert [run.output for run, _ in runs] == [truth for _, truth in runs]
    assert any(run.verdicts[-1].cached_tokens for run, _ in runs)
    assert bench.scheduler.tables.usage == 0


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
