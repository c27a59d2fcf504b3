"""A batch that lasts for many steps, against the reference on plain lists."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from draftwire_accept import AcceptRequest, InputBatch, SamplingParams, TokenLogprobs
from draftwire_accept.backends import agree
from draftwire_accept.ragged import PackedTrees
from draftwire_accept.reference import ReferenceBackend, select
from tests.accept.batches import random_options
from tests.accept.conftest import NATIVE

pytestmark = pytest.mark.filterwarnings("error")
EACH_BACKEND = pytest.mark.parametrize(
    "backend", ["torch", "cpu", "hip-64", NATIVE[-1]], indirect=True
)
VOCAB_SIZE = 23
CAPACITY = 5
MOST_GUESSES = 6


class Mirrored:
    """An `InputBatch`, and the same sequences as lists."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.inputs = InputBatch(CAPACITY)
        self.requests = {}
        self.ending_ids = {}

    def add_and_remove(self):
        for seq in list(self.requests):
            if self.rng.random() < 0.08:
                self.inputs.remove(seq)
                del self.requests[seq]
        while not self.requests or (len(self.requests) < CAPACITY and self.rng.random() < 0.4):
            self._add()

    def _add(self):
        rng = self.rng
        # The longer prompts make the table of tokens grow, at once or a few steps later.
        history = rng.choices(range(rng.randint(2, VOCAB_SIZE)), k=rng.choice([1, 9, 250, 600]))
        prompt_length = max(len(history) - rng.choice([0, 0, 4]), 1)
        params = SamplingParams(
            **random_options(rng, VOCAB_SIZE),
            min_tokens=rng.choice([0, 12]),
            stop_ids=frozenset(rng.sample(range(VOCAB_SIZE), 4)),
            banned_ids=frozenset(rng.sample(range(VOCAB_SIZE), rng.choice([0, 2]))),
            top_logprobs=rng.choice([None, None, 0, 3, 20]),
        )
        ending_ids = set(rng.sample(range(VOCAB_SIZE), rng.choice([0, 3])))
        seq = self.inputs.add(params, history, prompt_length, ending_ids)
        assert seq not in self.requests
        self.requests[seq] = AcceptRequest(params, history, prompt_length)
        self.ending_ids[seq] = ending_ids

    def with_tree(self, seq, vocab_size):
        """Returns a sequence with a tree that is mostly right, and the tree's logits."""
        rng = self.rng
        size = rng.randint(0, MOST_GUESSES)
        masks = {node: rng.randbytes(3) for node in range(-1, size) if rng.random() < 0.1}
        request = replace(self.requests[seq], guesses=[], parents=[], masks=masks)
        logits = 2 * torch.randn(1 + size, vocab_size, generator=self.generator)
        if rng.random() < 0.1:
            logits[rng.randint(0, size)] = torch.nan
        for node in range(size):
            parent = rng.choice([node - 1, rng.randint(-1, node - 1)])
            right = select(logits[parent + 1], request, parent)
            is_right = right >= 0 and rng.random() < 0.7
            request.guesses.append(right if is_right else rng.randrange(VOCAB_SIZE))
            request.parents.append(parent)
        return request, logits

    def step(self, vocab_size):
        """Returns some of the sequences in any order, as lists and as a batch, and their logits."""
        self.add_and_remove()
        seqs = self.rng.sample(list(self.requests), self.rng.randint(1, len(self.requests)))
        requests, logits = zip(*(self.with_tree(seq, vocab_size) for seq in seqs), strict=True)
        trees = PackedTrees.of([(request.guesses, request.parents) for request in requests])
        masks = {index: request.masks for index, request in enumerate(requests)}
        sampling = self.inputs.describe(np.array(seqs), trees, vocab_size, masks)
        return requests, sampling, torch.cat(logits)

    def append(self, seqs, token_ids, counts):
        self.inputs.append(seqs, token_ids, counts)
        for seq, row, count in zip(seqs, token_ids.tolist(), counts, strict=True):
            self.requests[seq].token_ids.extend(row[:count])


@EACH_BACKEND
@pytest.mark.parametrize("seed", range(3))
def test_a_lasting_batch_accepts_what_the_reference_does(backend, seed):
    batch = Mirrored(seed)
    deepest = 0
    for step in range(25 if backend.name == "hip" else 80):
        requests, sampling, logits = batch.step(VOCAB_SIZE)
        acceptance = backend.accept_batch(logits, sampling)
        expected = ReferenceBackend().accept(logits, requests)
        assert agree(acceptance.outcomes(), expected), step
        assert alternatives(acceptance.outcomes()) == alternatives(expected)
        wants_logprobs = any(request.params.top_logprobs is not None for request in requests)
        assert (acceptance.logprobs is not None) == wants_logprobs
        assert acceptance.nodes.shape == acceptance.token_ids.shape

        seqs = sampling.seqs
        assert batch.inputs.ends_with(seqs[:, None], acceptance.token_ids).tolist() == [
            [token_id in batch.ending_ids[seq] for token_id in row]
            for seq, row in zip(seqs, acceptance.token_ids.tolist(), strict=True)
        ]
        # As when a stop cuts a window short.
        counts = np.minimum(acceptance.num_tokens, batch.rng.choice([2, 99, 99]))
        batch.append(seqs, acceptance.token_ids, counts)
        for seq, request in batch.requests.items():
            assert batch.inputs.tokens(seq).tolist() == request.token_ids
        deepest = max(deepest, acceptance.num_accepted.max())
    assert deepest >= 3


def alternatives(outcomes):
    return [[list(dict(top)) for _, top in outcome.logprobs] for outcome in outcomes]


@EACH_BACKEND
@pytest.mark.parametrize("vocab_size", [VOCAB_SIZE, VOCAB_SIZE - 8])
def test_a_lasting_batch_ranks_as_the_reference_does_even_with_a_smaller_head(backend, vocab_size):
    batch = Mirrored(vocab_size)
    for step in range(20 if backend.name == "hip" else 60):
        requests, sampling, logits = batch.step(vocab_size)
        nodes = [
            [
                node
                for node in range(-1, len(request.guesses))
                if node < 0 or batch.rng.random() < 0.6
            ]
            for request in requests
        ]
        rows = np.concatenate([np.add(n, 1 + sampling.first_rows[i]) for i, n in enumerate(nodes)])
        token_ids, scores = backend.rank_batch(logits[rows], sampling, rows, 4)
        expected = ReferenceBackend().rank(logits[rows], requests, nodes, 4)
        padded = np.array([row + [(0, -np.inf)] * (4 - len(row)) for row in expected])
        assert token_ids.tolist() == padded[..., 0].tolist(), step
        assert scores == pytest.approx(padded[..., 1], abs=0.05)

        committed = np.array([batch.rng.choices(range(VOCAB_SIZE), k=2) for _ in requests])
        batch.append(sampling.seqs, committed, np.full(len(requests), 2))


@EACH_BACKEND
def test_a_bias_past_a_smaller_head_changes_nothing(backend):
    request = AcceptRequest(SamplingParams(temperature=0, logit_bias={1: 3, 4: 100}), [0], 1)
    logits = torch.tensor([[2.0, 0, 1, -1]])
    assert backend.accept(logits, [request])[0].token_ids == [1]
    assert [token_id for token_id, _ in backend.rank(logits, [request], [[-1]], 2)[0]] == [1, 0]


def test_logits_for_another_vocabulary_are_refused_before_native_code_sees_them(cpu_backend):
    inputs = InputBatch(1)
    seq = inputs.add(SamplingParams(logit_bias={7: 1}), [0], 1)
    sampling = inputs.describe(np.array([seq]), PackedTrees.empty(1), 8)
    with pytest.raises(ValueError, match="rows of 8 logits"):
        cpu_backend.accept_batch(torch.zeros(1, 4), sampling)


@pytest.mark.parametrize("seed", range(20))
def test_logprobs_are_cut_and_taken_as_their_lists_would_be(seed):
    rng = np.random.default_rng(seed)
    widths = rng.choice([0, 1, 4], 6)
    num_tokens = rng.integers(0, 4, 6)
    entries = np.arange((widths * num_tokens).sum())
    logprobs = TokenLogprobs(widths, entries, -entries / 2)
    lists = logprobs.by_token(num_tokens)
    assert [[len(token) for token in tokens] for tokens in lists] == [
        [width] * count if width else [] for width, count in zip(widths, num_tokens, strict=True)
    ]
    flattened = [entry for tokens in lists for token in tokens for entry in token]
    assert flattened == [(entry, -entry / 2) for entry in entries]

    kept = rng.integers(0, num_tokens + 1)
    assert logprobs.cut(num_tokens, kept).by_token(kept) == [
        tokens[:count] for tokens, count in zip(lists, kept, strict=True)
    ]
    indices = rng.permutation(6)[:3]
    taken = logprobs.take(indices, num_tokens)
    assert taken.by_token(num_tokens[indices]) == [lists[index] for index in indices]
