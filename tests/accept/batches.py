"""Seeded random inputs for the acceptance operation."""

import random

import torch

from draftwire_accept import AcceptRequest, SamplingParams
from draftwire_accept.reference import select


def random_options(rng, vocabulary):
    return {
        "temperature": rng.choice([0, 1e-6, 0.3, 1, 2.5]),
        "top_k": rng.choice([0, 0, 1, 5, vocabulary + 3]),
        "top_p": rng.choice([1, 1, 0.9, 0.31, 1e-30]),
        "min_p": rng.choice([0, 0, 0.1, 1]),
        "seed": rng.getrandbits(64),
        "choice": rng.getrandbits(32),
        "repetition_penalty": rng.choice([1, 1, 1.7, 0.6]),
        "presence_penalty": rng.choice([0, 0, 1.5, -1]),
        "frequency_penalty": rng.choice([0, 0, 0.75, -0.5]),
        "logit_bias": {
            rng.randrange(vocabulary): rng.uniform(-5, 5) for _ in range(rng.choice([0, 3]))
        },
    }


def random_batch(seed, most_requests=4):
    """Trees in which about half of the guesses are the target's own choice, so that walks go deep."""
    rng = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    vocabulary = rng.choice([5, 31, 64, 257, 700, 2049, 4101])
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16])
    rows = []
    requests = []
    for _ in range(rng.randint(1, most_requests)):
        history = [rng.randrange(vocabulary) for _ in range(rng.randint(1, 20))]
        params = SamplingParams(
            **random_options(rng, vocabulary),
            min_tokens=rng.choice([0, 6, 30]),
            stop_ids=frozenset(rng.sample(range(vocabulary), 2)),
            top_logprobs=rng.choice([None, None, 0, 3, 20]),
            banned_ids=frozenset(rng.sample(range(vocabulary), rng.choice([0, 1]))),
        )
        masks = {
            node: rng.randbytes(vocabulary // 8 + 1) for node in range(-1, 7) if rng.random() < 0.2
        }
        request = AcceptRequest(params, history, rng.randint(1, len(history)), [], [], masks)
        logits = (2 * torch.randn(8, vocabulary + 3, generator=generator)).to(dtype)
        for _ in range(rng.randint(0, 7)):
            parent = rng.choice(
                [len(request.guesses) - 1, rng.randint(-1, len(request.guesses) - 1)]
            )
            right = select(logits[parent + 1, :vocabulary], request, parent)
            guess = right if right >= 0 and rng.random() < 0.7 else rng.randrange(vocabulary)
            if (parent, guess) not in zip(request.parents, request.guesses, strict=True):
                request.guesses.append(guess)
                request.parents.append(parent)
        rows.append(logits[: request.rows])
        requests.append(request)
    return torch.cat(rows)[:, :vocabulary], requests  # a view, as of a padded head
