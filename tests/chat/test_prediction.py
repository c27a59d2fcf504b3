"""Following a request's predicted output."""

import random

import pytest

from draftwire_speculation.proposers.prediction import Prediction
from tests.support.services import serve
from tests.support.tiny import PROMPT, text_of


def misses(predicted, output):
    """The places in the output that were not guessed."""
    missed = []
    prediction = Prediction(predicted)
    for index, token in enumerate(output):
        if (place := prediction.place_after(())) is None or predicted[place.next_index] != token:
            missed.append(index)
        prediction.follow([token])
    return missed


@pytest.mark.parametrize("seed", range(20))
def test_it_finds_its_place_within_a_few_tokens_of_any_edit(seed):
    rng = random.Random(seed)
    original = [rng.randrange(30) for _ in range(400)]
    at = rng.randrange(300)
    removed = rng.choice([0, 1, 40])
    inserted = rng.choice([0, 1, 25])
    edited = original[:at] + [rng.randrange(40) for _ in range(inserted)] + original[at + removed :]
    assert all(at <= index <= at + inserted + 4 for index in misses(original, edited))


def test_of_two_equal_passages_it_takes_the_one_ahead():
    same = list(range(100, 130))
    original = [*same, 1, 2, *range(50, 60), 3, *same, 4, 5]
    edited = [99 if token == 3 else token for token in original]
    assert misses(original, edited) == [42, 43]


async def test_a_prediction_saves_passes_and_changes_nothing(target, oracle):
    options = {"seed": 2, "ignore_eos": True, "logit_bias": dict.fromkeys(range(3), -100)}
    truth = oracle.generate(PROMPT, 120, **options)
    stale = text_of(truth[:40]) + "old words" + text_of(truth[45:])
    async with serve(target) as services:
        with_, without = [
            await services.client.generate(
                PROMPT, max_tokens=120, max_draft_tokens=8, prediction=text, **options
            )
            for text in (stale, None)
        ]
    assert with_.token_ids == without.token_ids == truth
    assert with_.finish.target_passes < 30 < 90 < without.finish.target_passes
