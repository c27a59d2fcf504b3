"""Turns what the model and the lookup say into chances of acceptance, and learns from verdicts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from draftwire_accept import Candidate
from draftwire_speculation.proposers.lookup import LONGEST_MATCH, Match

# Starting values, fitted to SmolLM2-135M guessing SmolLM2-1.7B. Another pair moves them as it runs.
_MODEL_WEIGHTS = (
    2.9,
    1.15,
    0.0,
    0.3,
    0.25,
)  # constant, noisy_logprob, first, matched, log match length
_LOOKUP_WEIGHTS = (-1.2, 1.2)  # constant, log match length
_LEARNING_RATE = 0.02
# Fitness grows with temperature. The bounds keep one hot request from throwing the shared weights.
_LOWEST_FITNESS, _HIGHEST_FITNESS = -12.0, 6.0

Features = dict[int, tuple[float, ...]]
"""For each token that may come next, the evidence for it."""


@dataclass(frozen=True)
class Evidence:
    """All that is known about the token after a node."""

    candidates: Sequence[Candidate] | None = None  # None until the model has been asked
    match: Match | None = None


def features(evidence: Evidence) -> Features:
    match = evidence.match
    if evidence.candidates is None:
        return {match.token_id: (1.0, math.log(min(match.length, LONGEST_MATCH)))} if match else {}
    noisy_logprob = dict(evidence.candidates)
    if match and match.token_id not in noisy_logprob:
        noisy_logprob[match.token_id] = min(noisy_logprob.values(), default=_LOWEST_FITNESS) - 1
    found: Features = {}
    for rank, (token, value) in enumerate(noisy_logprob.items()):
        matched = (1.0, math.log(match.length)) if match and match.token_id == token else (0.0, 0.0)
        bounded = min(max(value, _LOWEST_FITNESS), _HIGHEST_FITNESS)
        found[token] = (1.0, bounded, float(rank == 0), *matched)
    return found


class Calibration:
    """A softmax over the candidates and "none of them", with scores linear in the features."""

    def __init__(self) -> None:
        self._model_weights, self._lookup_weights = list(_MODEL_WEIGHTS), list(_LOOKUP_WEIGHTS)

    def _weights(self, evidence: Evidence) -> list[float]:
        return self._lookup_weights if evidence.candidates is None else self._model_weights

    def confidences(self, evidence: Evidence) -> dict[int, float]:
        weights = self._weights(evidence)
        odds = {
            token: math.exp(min(sum(map(float.__mul__, weights, values)), 50))
            for token, values in features(evidence).items()
        }
        total = 1 + sum(odds.values())
        return {token: value / total for token, value in odds.items()}

    def learn(self, evidence: Evidence, token_id: int) -> None:
        """One step of gradient descent towards the token that the target chose."""
        weights, confidences = self._weights(evidence), self.confidences(evidence)
        for token, values in features(evidence).items():
            error = (token == token_id) - confidences[token]
            for index, value in enumerate(values):
                weights[index] += _LEARNING_RATE * error * value
