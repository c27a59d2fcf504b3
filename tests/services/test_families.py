"""Each recent family as the target and as its own draft, against stock transformers."""

import asyncio

import pytest
import torch

from draftwire_engine.cache.blocks import BLOCK_SLOTS
from draftwire_engine.cache.sizing import SidePools, bytes_for
from tests.engine.test_models import load
from tests.support.bench import Bench, second_siblings
from tests.support.oracle import Oracle, select
from tests.support.services import serve
from tests.support.tiny import HYBRID_FAMILIES, PROMPT, RECENT_FAMILIES

# Two blocks and more, so it is longer than every window and chunk.
LONG_PROMPT = [(7 * index + 3) % 90 + 3 for index in range(37)]
SAMPLED = {"temperature": 0.8, "ignore_eos": True}
EXACT_DRAFT = {"draft_quantization": "none", "lookup": False, "draft_ahead": "off"}


def assert_is_stock(oracle, prompt, output, length, seed):
    """One stock pass over the whole text checks each token, given those before it."""
    logits = oracle.logits([*prompt, *output])[len(prompt) - 1 :]
    expected = [
        select(logits[index], prompt, output[:index], seed=seed, temperature=0.8)
        for index in range(length)
    ]
    assert output == expected


@pytest.fixture(params=RECENT_FAMILIES | HYBRID_FAMILIES)
def folder(request, zoo):
    return zoo.model(request.param, dtype=torch.bfloat16)


async def test_as_its_own_draft_every_guess_is_accepted_and_the_ids_are_stock(folder):
    oracle = Oracle(folder)
    async with serve(folder, folder, max_branches=1, **EXACT_DRAFT) as services:

        async def generate(prompt, seed, guesses):
            reply = await services.client.generate(
                prompt, max_tokens=21, max_draft_tokens=guesses, seed=seed, **SAMPLED
            )
            assert_is_stock(oracle, prompt, reply.token_ids, 21, seed)
            finish = reply.finish
            assert finish.accepted_tokens == finish.drafted_tokens == 4 * guesses
            return finish

        assert (await generate(LONG_PROMPT, 0, 4)).cached_tokens == 0
        batch = generate(LONG_PROMPT, 1, 4), generate(PROMPT, 2, 4), generate(LONG_PROMPT, 3, 0)
        cached = [finish.cached_tokens for finish in await asyncio.gather(*batch)]
        assert cached == [2 * BLOCK_SLOTS, 0, 2 * BLOCK_SLOTS]


@pytest.mark.parametrize("family", RECENT_FAMILIES | HYBRID_FAMILIES)
def test_trees_chunked_prefill_and_preemption_keep_the_ids(zoo, family):
    # All of Phi-3's layers have a window. With a short one, its cache would never fill.
    settings = {"sliding_window": 40} if family == "phi3" else {}
    folder = zoo.model(family, dtype=torch.bfloat16, **settings)
    oracle = Oracle(folder)
    # Each request needs four blocks in the end, and no prompt fits in one pass.
    spec = load(folder).cache_spec
    cache_size = bytes_for(spec, 6, SidePools(states=2, records=8))
    bench = Bench(folder, cache_size=cache_size, max_batch_rows=20, max_running=2)
    prompts = [LONG_PROMPT[start : start + 22] for start in range(2)]
    options = {"max_tokens": 42, "seed": 0, **SAMPLED}
    truths = [bench.generate(prompt, cache_salt="alone", **options).output for prompt in prompts]
    for prompt, truth in zip(prompts, truths, strict=True):
        assert_is_stock(oracle, prompt, truth, 42, seed=0)
    runs = [
        bench.submit(prompt, second_siblings(truth, 3), **options)
        for prompt, truth in zip(prompts, truths, strict=True)
    ]
    bench.finish()
    assert [run.output for run in runs] == truths
    assert max(count for run in runs for count in run.accepted) == 3
    assert bench.engine.sequences.preemptions.any()
