"""Every backend against the rule itself, and against the reference on random batches."""

import math
import random

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from draftwire_accept import AcceptRequest, Failure, SamplingParams, backend_for, cpu
from draftwire_accept.backends import agree, check_against_reference
from draftwire_accept.reference import ReferenceBackend, select
from tests.accept.batches import random_batch, random_options
from tests.accept.conftest import NATIVE
from tests.support import oracle

GREEDY = SamplingParams(temperature=0)


def first_tokens(backend, row, params):
    requests = [AcceptRequest(variant, [0], 1) for variant in params]
    return [
        outcome.token_ids[0] for outcome in backend.accept(row.expand(len(requests), -1), requests)
    ]


@pytest.mark.parametrize("backend", NATIVE, indirect=True)
def test_native_backends_equal_the_reference(backend):
    deepest = 0
    for seed in range(40 if backend.name == "hip" else 300):
        logits, requests = random_batch(seed)
        ours = backend.accept(logits, requests)
        expected = ReferenceBackend().accept(logits, requests)
        assert agree(ours, expected), seed
        deepest = max(deepest, *(len(outcome.path) for outcome in expected))
        for rows, outcome in zip(logits.split([r.rows for r in requests]), ours, strict=True):
            for row, (_, top) in zip(rows[outcome.rows].float(), outcome.logprobs, strict=False):
                assert dict(top) == pytest.approx(
                    {t: float(row.log_softmax(0)[t]) for t, _ in top}, abs=1e-4
                )
                assert len(dict(top)) == len(top)
    assert deepest >= 4


def test_the_reference_equals_the_rule_written_out():
    for seed in range(300):
        rng = random.Random(seed)
        options = random_options(rng, 40)
        history = [rng.randrange(40) for _ in range(12)]
        row = (
            (3 * torch.randn(40, generator=torch.Generator().manual_seed(seed))).bfloat16().float()
        )
        request = AcceptRequest(SamplingParams(**options), history[:9], 5, history[9:], [-1, 0, 1])
        assert select(row, request, 2) == oracle.select(row, history[:5], history[5:], **options), (
            seed
        )


@pytest.mark.parametrize("backend", NATIVE, indirect=True)
def test_ranking_equals_the_reference_and_leads_with_the_selected_token(backend):
    for seed in range(12 if backend.name == "hip" else 60):
        logits, requests = random_batch(seed)
        logits = logits.float() + 1e-3 * torch.rand(
            logits.shape, generator=torch.Generator().manual_seed(0)
        )
        nodes = [range(-1, len(request.guesses)) for request in requests]
        wanted = [
            (request, node)
            for request, wanted in zip(requests, nodes, strict=True)
            for node in wanted
        ]
        native, reference = (
            b.rank(logits, requests, nodes, 4) for b in (backend, ReferenceBackend())
        )
        for row, pair, ours, theirs in zip(logits, wanted, native, reference, strict=True):
            assert [c.token_id for c in ours] == [c.token_id for c in theirs]
            assert [c.noisy_logprob for c in ours] == pytest.approx(
                [c.noisy_logprob for c in theirs], abs=0.05
            )
            assert ours[0].token_id == select(row, *pair) if ours else select(row, *pair) < 0


def test_the_lowest_id_wins_a_tie(backend):
    row = torch.zeros(1000)
    row[[31, 32, 63, 64, 999]] = 5
    assert first_tokens(backend, row, [GREEDY]) == [31]


@pytest.mark.parametrize("vocabulary", [1, 31, 33, 63, 65, 152064])
def test_the_winner_is_found_in_any_lane(backend, vocabulary):
    for winner in {0, min(47, vocabulary - 1), vocabulary - 1}:
        row = torch.zeros(vocabulary)
        row[winner] = 60
        assert first_tokens(backend, row, [GREEDY, SamplingParams(seed=5)]) == [winner, winner]


@pytest.mark.parametrize("option", [{"top_k": 2}, {"top_p": 0.5}, {"min_p": math.exp(-1) - 1e-4}])
def test_tokens_tied_at_a_threshold_all_survive(backend, option):
    row = torch.tensor([-0.0, 1, 0, -0.5, 0, -9])
    assert set(
        first_tokens(backend, row, [SamplingParams(seed=seed, **option) for seed in range(60)])
    ) == {0, 1, 2, 4}


def test_a_tiny_temperature_on_float16_does_not_overflow(backend):
    row = torch.tensor([60000, -60000, 60032, 12], dtype=torch.float16)
    assert (
        first_tokens(
            backend, row, [SamplingParams(temperature=1e-4, top_p=0.9, seed=s) for s in range(4)]
        )
        == [2] * 4
    )


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_row_fails_only_the_walk_that_reaches_it(backend, bad):
    good = torch.tensor([0.0, 1, 0])
    broken = torch.full((3,), bad)
    one_bad = torch.tensor([9, 1, bad])
    requests = [
        AcceptRequest(GREEDY, [0], 1),
        AcceptRequest(GREEDY, [0], 1, [2], [-1]),  # behind a rejected guess
        AcceptRequest(GREEDY, [0], 1, [1], [-1]),  # behind an accepted one
        AcceptRequest(SamplingParams(top_k=2), [0], 1),
        AcceptRequest(SamplingParams(min_tokens=1, stop_ids=frozenset({0, 1, 2})), [0], 1),
    ]
    outcomes = backend.accept(
        torch.stack([broken, good, broken, good, broken, one_bad, good]), requests
    )
    assert [(outcome.token_ids, outcome.failure) for outcome in outcomes] == [
        ([], Failure.NOT_FINITE),
        ([1], None),
        ([1], Failure.NOT_FINITE),
        ([], Failure.NOT_FINITE),
        ([], Failure.ALL_MASKED),
    ]


def test_a_wrong_shape_is_refused_before_native_code_sees_it(backend):
    with pytest.raises(ValueError, match="expected 2 contiguous rows"):
        backend.accept(torch.zeros(1, 4), [AcceptRequest(GREEDY, [0], 1, [1], [-1])])


@pytest.mark.parametrize("backend", ["torch", "cpu", "hip-64", NATIVE[-1]], indirect=True)
def test_sampled_sequences_follow_the_target_and_a_planted_bias_does_not(backend):
    """Two-token sequences of a Markov target, through a window that guesses every first token."""
    logits = torch.randn(5, 4, generator=torch.Generator().manual_seed(3))
    options = {"temperature": 0.8, "top_p": 0.93, "frequency_penalty": 0.5}

    def probabilities(row, output):
        mass = np.exp(oracle.distribution(row, [0], output, **options))
        return mass / mass.sum()

    expected = np.concatenate(
        [p * probabilities(logits[1 + a], [a]) for a, p in enumerate(probabilities(logits[0], []))]
    )

    def p_value(samples, **planted):
        requests = [
            AcceptRequest(SamplingParams(seed=s, **options, **planted), [0], 1, range(4), [-1] * 4)
            for s in range(samples)
        ]
        pairs = [
            outcome.token_ids for outcome in backend.accept(logits.repeat(samples, 1), requests)
        ]
        counts = np.bincount([4 * first + second for first, second in pairs], minlength=16)
        return (
            chisquare(counts[expected > 0], samples * expected[expected > 0]).pvalue
            if not counts[expected == 0].any()
            else 0
        )

    samples = 20000 if backend.name == "cpu" else 1500 if backend.name != "hip" else 300
    assert p_value(samples) > 0.01
    assert p_value(samples, logit_bias={int(logits[0].argmax()): 14 / math.sqrt(samples)}) < 1e-3


def test_a_missing_library_falls_back_and_says_so(monkeypatch, caplog, tmp_path):
    monkeypatch.setattr(cpu, "LIBRARY", tmp_path / "absent.so")
    assert backend_for(torch.device("cpu")).name == "torch"
    assert "No native acceptance on cpu" in caplog.text


def test_the_start_up_check_catches_a_backend_that_ignores_temperature():
    class AlwaysGreedy(ReferenceBackend):
        def accept(self, logits, requests):
            return super().accept(
                logits,
                [AcceptRequest(GREEDY, r.token_ids, 2, r.guesses, r.parents) for r in requests],
            )

    with pytest.raises(RuntimeError, match="differ from the reference"):
        check_against_reference(AlwaysGreedy(), torch.device("cpu"))
