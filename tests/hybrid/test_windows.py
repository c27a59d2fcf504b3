"""Layers with a sliding window or chunks free the blocks behind them."""

import pytest
import torch

from draftwire_engine.cache.blocks import BLOCK_SLOTS
from draftwire_engine.cpu import library
from tests.hybrid.test_delta_nets import cached_tokens, text
from tests.services.test_families import EXACT_DRAFT, SAMPLED, assert_is_stock
from tests.support.bench import Bench, second_siblings
from tests.support.oracle import Oracle
from tests.support.services import serve


def held_window_blocks(bench):
    pool = bench.scheduler.tables.window_pool
    return pool.block_count - 1 - pool.available


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        *((family, None) for family in ("gemma2", "gemma4_text", "gpt_oss", "llama4_text")),
        *((family, "torch") for family in ("mistral", "gemma3_text")),
    ],
)
def test_a_long_request_holds_one_window_and_gives_stock_tokens(zoo, monkeypatch, family, kernels):
    if kernels:
        monkeypatch.setenv(library.OVERRIDE, kernels)
    folder = zoo.model(family, dtype=torch.bfloat16)
    bench = Bench(folder, max_running=2, max_batch_rows=32)
    prompt = text(100)
    options = {"max_tokens": 24, "seed": 0, **SAMPLED}
    truth = bench.generate(prompt, **options).output
    assert_is_stock(Oracle(folder), prompt, truth, 24, seed=0)
    run = bench.submit(prompt, second_siblings(truth, 3), max_draft_tokens=6, **options)
    while bench.step():
        assert held_window_blocks(bench) <= 2
    assert (run.output, cached_tokens(run), max(run.accepted)) == (truth, 96, 3)


def test_a_prefix_counts_only_as_far_as_its_window_is_still_cached(zoo):
    folder = zoo.model("gemma3_text", dtype=torch.bfloat16, sliding_window=20)
    bench = Bench(folder, max_running=2)
    tables = bench.scheduler.tables
    prompt = text(100)
    options = {"max_tokens": 4, "seed": 0, **SAMPLED}
    truth = bench.generate(prompt, **options).output
    digests = list(tables.window_pool._block_of)

    def cached_without(*blocks):
        for block in blocks:
            tables.window_pool.discard(digests[block])
        run = bench.generate(prompt, **options)
        assert run.output == truth
        return cached_tokens(run) // BLOCK_SLOTS

    # The window at a block boundary reaches two blocks back.
    assert cached_without(0, 1) == 6
    assert cached_without(4) == 4
    assert cached_without(5, 3) == 0


def test_a_request_is_preempted_when_the_windows_run_out_and_keeps_its_tokens(zoo):
    folder = zoo.model("mistral", dtype=torch.bfloat16, sliding_window=40)
    bench = Bench(folder, cache_size=7 * 8192, max_running=2)
    prompts = [text(10, seed) for seed in range(2)]
    runs = [bench.submit(prompt, max_tokens=110, seed=0, **SAMPLED) for prompt in prompts]
    bench.finish()
    assert runs[1].verdicts[-1].preemptions
    for prompt, run in zip(prompts, runs, strict=True):
        assert_is_stock(Oracle(folder), prompt, run.output, 110, seed=0)


async def test_a_model_with_only_windows_serves_and_drafts_past_its_caches_size(zoo):
    folder = zoo.model("mistral", dtype=torch.bfloat16)
    sizes = {"cache_size": 6 * 8192, "draft_cache_size": 6 * 8192, "max_branches": 1}
    async with serve(folder, folder, **sizes, **EXACT_DRAFT) as services:
        assert services.verifier.engine.runner.model.fused
        options = {"max_tokens": 101, "max_draft_tokens": 4, "seed": 0, **SAMPLED}
        reply = await services.client.generate(text(300), **options)
    assert_is_stock(Oracle(folder), text(300), reply.token_ids, 101, seed=0)
    assert reply.finish.accepted_tokens == reply.finish.drafted_tokens == 80
