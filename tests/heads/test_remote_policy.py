"""Beside a verifier's head, a draft service holds a pass up only for what it adds."""

from types import SimpleNamespace

import numpy as np
import pytest

from draftwire_draft.drafting.policy import Policy
from draftwire_draft.drafting.streams import Streams
from draftwire_serving import wire
from draftwire_speculation.pricing import PRICED_GUESSES, Outlook

SEQS = np.zeros(1, np.int64)
STEP_SECONDS = 0.01 + 1e-5 * np.arange(PRICED_GUESSES + 1)


def decided(model, head_tokens, head_seconds):
    """Returns the policy for one automatic request, 4 ms away from its verifier."""
    sent = Outlook(STEP_SECONDS, 100.0, 1, head_tokens, head_seconds)
    outlook = wire.read_outlook(wire.outlook_message(sent))
    streams = Streams(1)
    streams.reads_text[0] = streams.model_fits[0] = True
    streams.set_prices(SEQS, outlook)
    policy = Policy(streams, model)
    policy.observe_round_trip(0.004)
    policy.decide(SEQS, outlook)
    return policy


@pytest.mark.parametrize(
    ("head_tokens", "head_seconds", "promised", "is_awaited"),
    [(0, 0, 2.0, True), (3, 0.001, 2.0, False), (3, 0.001, 8.0, True), (3, 0.005, 2.0, True)],
)
def test_the_lookup_is_awaited_if_it_beats_the_head_or_comes_while_that_drafts(
    head_tokens, head_seconds, promised, is_awaited
):
    policy = decided(None, head_tokens, head_seconds)
    assert (policy.max_waits(SEQS, np.array([promised]))[0] > 0) == is_awaited


@pytest.mark.parametrize(("head_tokens", "pays"), [(0, True), (0.5, True), (5, False)])
def test_the_draft_model_rests_if_the_head_alone_is_faster(head_tokens, pays):
    model = SimpleNamespace(
        step_seconds=0.001,
        row_seconds=1e-5,
        max_depths=lambda seqs: seqs + 100,
        tables=SimpleNamespace(num_uncomputed=np.ones_like),
    )
    assert decided(model, head_tokens, 0.001).model_pays == pays
