"""A prompt's logprobs equal stock transformers', however its prefill is scheduled."""

import random

import numpy as np
import pytest
import torch

from draftwire_verifier.core.prompt_logprobs import MAX_SCORED_ROWS
from tests.heads import agreeing
from tests.support.bench import Bench, right_for
from tests.support.oracle import Oracle
from tests.support.passes import Intercept, observe_passes
from tests.support.tiny import PROMPT, VOCABULARY

GREEDY = {"temperature": 0, "ignore_eos": True}


def random_prompt(seed, length):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


def assert_equals_stock(run, oracle, num_top):
    prompt = run.request.token_ids
    pieces = run.prompt_logprobs
    lengths = [len(piece.ranks) for piece in pieces]
    assert [piece.position for piece in pieces] == np.cumsum([1, *lengths[:-1]]).tolist()
    token_ids = np.concatenate([piece.token_ids for piece in pieces])
    values = np.concatenate([piece.values for piece in pieces])
    ranks = np.concatenate([piece.ranks for piece in pieces])

    stock = oracle.logits(prompt)[:-1].log_softmax(-1).numpy()
    assert token_ids[:, 0].tolist() == prompt[1:]
    assert values == pytest.approx(np.take_along_axis(stock, token_ids, 1), abs=2e-3)
    assert values[:, 1:] == pytest.approx(-np.sort(-stock)[:, :num_top], abs=2e-3)
    assert ((stock > values[:, :1] + 2e-3).sum(1) < ranks).all()
    assert ((stock > values[:, :1] - 2e-3).sum(1) >= ranks).all()


@pytest.mark.parametrize(("length", "num_top"), [(2, 0), (16, 1), (17, 20), (70, 3)])
def test_a_cached_prompt_is_scored_like_a_new_one(bench, oracle, length, num_top):
    prompt = random_prompt(length, length)
    for _ in range(2):
        run = bench.generate(prompt, max_tokens=3, prompt_logprobs=num_top, **GREEDY)
        assert_equals_stock(run, oracle, num_top)
        assert run.output == oracle.generate(prompt, 3, **GREEDY)
    # What it computed still serves the requests that want no logprobs.
    later = bench.generate(prompt, max_tokens=1)
    assert later.verdicts[0].cached_tokens == (length - 1) // 16 * 16
    assert not later.prompt_logprobs


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gemma3_text", "draft head"])
def test_states_windows_and_heads_do_not_change_the_scores(zoo, tmp_path, kind):
    folder, head = (
        agreeing.build(zoo, tmp_path) if kind == "draft head" else (zoo.model(kind), None)
    )
    bench = Bench(folder, draft_head=head, max_batch_rows=24, max_running=4)
    oracle = Oracle(folder)
    prompt = random_prompt(0, 70)
    truth = bench.generate(prompt, max_tokens=6, **GREEDY).output
    runs = [bench.submit(prompt, max_tokens=6, prompt_logprobs=2, **GREEDY) for _ in range(2)]
    bench.finish()
    for run in runs:
        assert_equals_stock(run, oracle, 2)
        assert run.output == truth


def test_a_prompt_of_one_token_has_no_logprob(bench):
    run = bench.generate([5], max_tokens=1, prompt_logprobs=2)
    assert (run.prompt_logprobs, len(run.output)) == ([], 1)


def test_prompts_share_passes_with_others_and_few_rows_get_logits(bench, oracle):
    truth = oracle.generate(PROMPT, 30, **GREEDY)
    decoding = bench.submit(PROMPT, right_for(truth, 2, 3), max_tokens=30, **GREEDY)
    bench.step()
    shared = random_prompt(1, 100)
    scored = [
        bench.submit([*shared, *random_prompt(seed, 130)], max_tokens=1, prompt_logprobs=2)
        for seed in range(3)
    ]
    plain = bench.submit([*shared, 7], max_tokens=4, **GREEDY)
    bench.finish()
    for run in scored:
        assert_equals_stock(run, oracle, 2)
    assert decoding.output == truth
    assert plain.output == oracle.generate([*shared, 7], 4, **GREEDY)

    wanted = []
    for seed in range(3):
        bench.submit(random_prompt(seed, 200), max_tokens=1, prompt_logprobs=0)
    with observe_passes(
        bench.engine.runner, lambda parts: wanted.append(sum(len(s.logits_indices) for s in parts))
    ):
        bench.finish()
    assert sum(wanted) == 600
    assert max(wanted) <= MAX_SCORED_ROWS + 3


def test_a_preempted_request_reports_each_token_once(target, oracle):
    bench = Bench(target, max_batch_rows=16, max_running=4)
    allocator = bench.scheduler.tables.allocator
    older = bench.submit(random_prompt(1, 14), max_tokens=8, **GREEDY)
    bench.step()
    scored = bench.submit(random_prompt(2, 120), max_tokens=2, prompt_logprobs=1, **GREEDY)
    bench.step()
    bench.step()
    # With no block to spare, the older request's next one must come from the younger.
    spare = allocator._empty[:]
    allocator._empty.clear()
    bench.engine.step()
    allocator._empty += spare
    assert 0 < sum(len(piece.ranks) for piece in scored.prompt_logprobs) < 119
    bench.finish()
    assert scored.verdicts[-1].preemptions == 1
    assert_equals_stock(scored, oracle, 1)
    assert older.output == oracle.generate(random_prompt(1, 14), 8, **GREEDY)


def test_nan_in_a_prompts_logits_fails_only_that_request(bench, oracle):
    healthy = bench.submit(random_prompt(3, 9), max_tokens=1, prompt_logprobs=1)
    poisoned = bench.submit(random_prompt(4, 5), max_tokens=1, prompt_logprobs=1)

    def poison(segments, run):
        logits = run()
        if list(segments[-1].token_ids) == poisoned.request.token_ids:
            logits[-1] = torch.nan
        return logits

    with Intercept(bench.engine.runner, poison):
        bench.finish()
    assert poisoned.error
    assert not poisoned.prompt_logprobs
    assert_equals_stock(healthy, oracle, 1)
