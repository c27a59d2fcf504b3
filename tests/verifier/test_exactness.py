"""No window changes the output."""

import random

import pytest
import torch

from draftwire import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from draftwire_engine.cpu import library
from tests.support.bench import Bench, Tree, chain, right_for, second_siblings
from tests.support.oracle import Oracle
from tests.support.passes import observe_passes
from tests.support.tiny import EOS, PROMPT, TOKENS, VOCABULARY

GREEDY = {"temperature": 0, "ignore_eos": True}
OPTIONS = [
    GREEDY,
    {"temperature": 1, "seed": 2**63 + 5, "choice": 2, "ignore_eos": True},
    {"temperature": 0.8, "seed": 1, "top_k": 20, "top_p": 0.9, "min_p": 0.02, "ignore_eos": True},
    {**GREEDY, "repetition_penalty": 1.4, "presence_penalty": 0.6, "frequency_penalty": 0.3},
    {"temperature": 1, "seed": 4, "frequency_penalty": -0.5, "ignore_eos": True},
    {
        "temperature": 0.9,
        "seed": 3,
        "min_tokens": 21,
        "stop_token_ids": [50],
        "logit_bias": {EOS: 4, 50: 9},
    },
]


def hostile(seed, truth):
    """Random trees that mix right guesses, EOS and noise."""
    rng = random.Random(seed)

    def guess(output):
        edges, depths = {}, {-1: 0}
        for _ in range(rng.randint(0, 40)):
            parent = rng.randint(-1, len(edges) - 1)
            right = truth[min(len(output) + depths[parent], len(truth) - 1)]
            node = edges.setdefault(
                (parent, rng.choice([right, EOS, rng.randrange(VOCABULARY)])), len(edges)
            )
            depths[node] = depths[parent] + 1
        confidences = (
            [rng.choice([0, 1, rng.random()]) for _ in edges] if rng.random() < 0.5 else ()
        )
        return Tree([token for _, token in edges], [parent for parent, _ in edges], confidences)

    return guess


@pytest.mark.parametrize("options", OPTIONS)
def test_every_window_and_drafter_gives_the_targets_ids(bench, oracle, options):
    truth = oracle.generate(PROMPT, 40, **options)
    for size in (0, 1, 4, 8):
        run = bench.generate(
            PROMPT, right_for(truth, 99, 99), max_tokens=40, max_draft_tokens=size, **options
        )
        assert run.output == truth
        assert max(run.accepted) == size
    for drafter in (None, second_siblings(truth, 5), hostile(1, truth), lambda _: chain([EOS] * 6)):
        assert bench.generate(PROMPT, drafter, max_tokens=40, **options).output == truth


def test_greedy_ids_equal_transformers_own_generate(bench, oracle):
    options = {"repetition_penalty": 1.3}
    stock = oracle.model.generate(
        torch.tensor([PROMPT]), do_sample=False, max_new_tokens=30, min_new_tokens=25, **options
    )
    run = bench.generate(PROMPT, temperature=0, max_tokens=30, min_tokens=25, **options)
    assert run.output == stock[0, len(PROMPT) :].tolist()


def test_four_requests_that_accept_different_amounts_share_each_pass(bench, oracle):
    prompts = [[*PROMPT[:3], 10 + index] for index in range(4)]
    truths = [
        oracle.generate(prompt, 30, **options)
        for prompt, options in zip(prompts, OPTIONS, strict=False)
    ]
    runs = [
        bench.submit(prompt, right_for(truth, correct, 4), max_tokens=30, **options)
        for prompt, truth, correct, options in zip(
            prompts, truths, (0, 1, 3, 4), OPTIONS, strict=False
        )
    ]
    bench.step()
    bench.step()
    assert [run.accepted for run in runs] == [[0, 0], [1, 1], [3, 3], [4, 4]]
    bench.finish()
    assert [run.output for run in runs] == truths


def test_preempted_requests_resume_with_the_same_ids(target, oracle):
    small = Bench(target, cache_size=6 * 8192)
    assert small.target.info.cache_tokens == 96
    truths = [oracle.generate(PROMPT, 60, **options) for options in OPTIONS]
    runs = [
        small.submit(PROMPT, hostile(index, truth), max_tokens=60, **options)
        for index, (truth, options) in enumerate(zip(truths, OPTIONS, strict=True))
    ]
    small.finish()
    assert [run.output for run in runs] == truths
    assert sum(run.verdicts[-1].preemptions for run in runs) > 1
    assert runs[0].verdicts[-1].preemptions == 0


@pytest.mark.parametrize(
    ("limit", "length", "reason"),
    [(5, 3, FINISH_REASON_STOP), (3, 3, FINISH_REASON_STOP), (2, 2, FINISH_REASON_LENGTH)],
)
def test_a_stop_id_inside_an_accepted_window_ends_it_there(bench, oracle, limit, length, reason):
    truth = oracle.generate(PROMPT, 5, **GREEDY)
    assert truth[2] not in truth[:2]
    run = bench.generate(
        PROMPT,
        lambda _: chain(truth),
        max_tokens=limit,
        stop_token_ids=[truth[2]],
        top_logprobs=0,
        **GREEDY,
    )
    (verdict,) = run.verdicts
    assert (run.output, verdict.finish_reason, len(verdict.logprobs)) == (
        truth[:length],
        reason,
        length,
    )


def test_accepted_corrected_and_bonus_tokens_carry_the_targets_raw_logprobs(bench, oracle):
    options = {"temperature": 0.5, "seed": 1, "top_k": 5, "presence_penalty": 1, "ignore_eos": True}
    truth = oracle.generate(PROMPT, 12, **options)
    expected = oracle.logits(PROMPT + truth)[len(PROMPT) - 1 : -1].log_softmax(-1)
    for drafter in (right_for(truth, 1, 3), right_for(truth, 3, 3), second_siblings(truth, 3)):
        run = bench.generate(PROMPT, drafter, max_tokens=12, top_logprobs=3, **options)
        logprobs = [entry for verdict in run.verdicts for entry in verdict.logprobs]
        for entry, token, row in zip(logprobs, truth, expected, strict=True):
            assert (entry.token_id, entry.logprob) == (
                token,
                pytest.approx(float(row[token]), abs=1e-4),
            )
            assert [top.token_id for top in entry.top] == row.topk(3).indices.tolist()
            assert [top.logprob for top in entry.top] == pytest.approx(
                row.topk(3).values.tolist(), abs=1e-4
            )


@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_a_sliding_window_survives_a_rejection_every_round(zoo, family):
    folder = zoo.model(family)
    truth, sliding = Oracle(folder).generate(PROMPT, 40, **GREEDY), Bench(folder)
    run = sliding.generate(PROMPT, right_for(truth, 0, 12), max_tokens=40, **GREEDY)
    assert (run.output, max(run.accepted), run.verdicts[1].verified_nodes) == (truth, 0, 12)
    assert (
        sliding.generate(PROMPT, second_siblings(truth, 12), max_tokens=40, **GREEDY).output
        == truth
    )


def test_a_cached_turn_equals_a_cold_one_after_a_second_sibling_crossed_a_block(bench, oracle):
    prompt = [
        *PROMPT,
        20,
        21,
        22,
        23,
        24,
    ]  # the first window's right guesses lie in slots 15, 17, 19...
    truth = oracle.generate(prompt, 24, **GREEDY)
    first = bench.generate(
        prompt, second_siblings(truth, 6), max_tokens=24, cache_salt="turns", **GREEDY
    )
    assert first.accepted[0] == 6
    turn = [*prompt, *first.output, 30, 31]
    warm, cold = (
        bench.generate(turn, max_tokens=16, top_logprobs=0, cache_salt=salt, **GREEDY)
        for salt in ("turns", "other")
    )
    assert (warm.verdicts[0].cached_tokens, cold.verdicts[0].cached_tokens) == (32, 0)
    assert warm.output == cold.output == oracle.generate(turn, 16, **GREEDY)
    assert warm.verdicts[0].logprobs[0].logprob == pytest.approx(
        cold.verdicts[0].logprobs[0].logprob, abs=1e-5
    )


@pytest.mark.parametrize("kernels", ["", "torch"])
def test_a_nan_row_fails_its_own_request_and_none_behind_a_rejected_guess(
    zoo, oracle, kernels, monkeypatch
):
    monkeypatch.setenv(library.OVERRIDE, kernels)
    truth = oracle.generate(PROMPT, 20, **GREEDY)
    poison = next(token for token in range(90, VOCABULARY) if token not in truth)
    broken = Bench(zoo.model(nan_token=poison))
    in_prompt = broken.submit([poison, *PROMPT], max_tokens=20, **GREEDY)
    accepted = broken.submit(
        PROMPT, lambda _: chain([poison]), max_tokens=20, logit_bias={poison: 99}, **GREEDY
    )
    rejected = broken.submit(
        PROMPT, lambda output: Tree([poison, truth[len(output)]], [-1, -1]), max_tokens=20, **GREEDY
    )
    broken.finish()
    assert (in_prompt.output, accepted.output) == ([], [poison])
    assert "NaN" in str(in_prompt.error)
    assert "NaN" in str(accepted.error)
    assert (rejected.output, rejected.error) == (truth, None)
    assert (
        broken.generate(PROMPT, max_tokens=20, **GREEDY).output == truth
    )  # on blocks that held NaN

    # The rows before a NaN are sound, since their blocks stay in the prefix cache.
    assert broken.generate([*PROMPT, *truth, poison], max_tokens=1, cache_salt="new").error
    later = broken.generate([*PROMPT, *truth[:12]], max_tokens=8, cache_salt="new", **GREEDY)
    assert (later.output, later.error) == (truth[12:], None)
    assert later.verdicts[0].cached_tokens == 16


def test_an_exception_in_a_pass_fails_only_the_request_that_caused_it(target, oracle):
    fragile = Bench(target)
    observe_passes(
        fragile.target.runner, lambda segments: 1 / all(s.token_ids != [7, 7] for s in segments)
    )
    innocent, guilty = (
        fragile.submit(prompt, max_tokens=8, **GREEDY) for prompt in (PROMPT, [7, 7])
    )
    fragile.finish()
    assert guilty.error.code.name == "INTERNAL"
    assert innocent.output == oracle.generate(PROMPT, 8, **GREEDY)


def test_ids_that_the_tokenizer_lacks_are_never_chosen(zoo):
    tokens = [None if 40 <= index < 60 else token for index, token in enumerate(TOKENS)]
    padded = Bench(zoo.model(vocab_size=256, tokens=tokens))
    output = padded.generate(
        [5, 6], temperature=100, seed=0, max_tokens=300, ignore_eos=True
    ).output
    assert len(set(output)) > 60
    assert all(token < VOCABULARY and tokens[token] for token in output)
