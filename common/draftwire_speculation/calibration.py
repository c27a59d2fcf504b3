"""Turns the proposers' evidence into probabilities of acceptance, and learns from verdicts."""

from __future__ import annotations

import numpy as np

from draftwire_accept.ragged import Bools, Floats, Ints

LONGEST_MATCH = 16
"""A match of more tokens than this is no better evidence."""

# A guess has one of two sets of features, and zeros in the other. The starting weights were fitted to
# SmolLM2-135M guessing SmolLM2-1.7B. Another pair moves them as it runs.
_STARTING_WEIGHTS = (
    # Where a model has ranked the candidates:
    2.9,  # a constant
    1.15,  # the candidate's noisy log-probability
    0.0,  # whether it is the model's first choice
    0.3,  # whether earlier text suggests it too
    0.25,  # the logarithm of that match's length
    # Where only earlier text suggests a token:
    -1.2,  # a constant
    1.2,  # the logarithm of the match's length
)
NUM_FEATURES = len(_STARTING_WEIGHTS)
CONSTANT, NOISY_LOGPROB, IS_FIRST, IS_MATCH, LOG_MATCH, TEXT_CONSTANT, TEXT_LOG_MATCH = range(7)

_LEARNING_RATE = 0.02
# A batch's gradient is scaled down to that of this many tokens, or a step could overshoot.
_MAX_TOKENS_A_STEP = 16
_MAX_SCORE = 50.0
# A noisy log-probability grows with temperature. The bounds keep one hot request from throwing the
# weights, which all requests share.
LOWEST_LOGPROB = -12.0
HIGHEST_LOGPROB = 6.0


class Calibration:
    """A softmax over a node's children and "none of them", with scores linear in their features."""

    def __init__(self) -> None:
        self._weights = np.array(_STARTING_WEIGHTS)

    def p_given_parent(self, features: Floats, parents: Ints) -> Floats:
        """`features` is [guesses, NUM_FEATURES]. Guesses with the same parent exclude each other."""
        odds = np.exp(np.minimum(features @ self._weights, _MAX_SCORE))
        probabilities: Floats = odds / (1 + np.bincount(parents, odds)[parents])
        return probabilities

    def learn(self, features: Floats, parents: Ints, was_chosen: Bools, num_tokens: int) -> None:
        """Takes one step of gradient descent towards the `num_tokens` tokens that the target chose."""
        errors = was_chosen - self.p_given_parent(features, parents)
        rate = _LEARNING_RATE * min(1.0, _MAX_TOKENS_A_STEP / num_tokens)
        self._weights += rate * (errors @ features)


def match_features(match_lengths: Ints) -> Floats:
    """Returns the features of guesses that only earlier text suggests."""
    features = np.zeros((len(match_lengths), NUM_FEATURES))
    features[:, TEXT_CONSTANT] = 1
    features[:, TEXT_LOG_MATCH] = np.log(np.minimum(match_lengths, LONGEST_MATCH))
    return features


def candidate_features(noisy_logprobs: Floats, is_first: Bools) -> Floats:
    """Returns the features of a model's candidates."""
    features = np.zeros((len(noisy_logprobs), NUM_FEATURES))
    features[:, CONSTANT] = 1
    features[:, NOISY_LOGPROB] = np.minimum(
        np.maximum(noisy_logprobs, LOWEST_LOGPROB), HIGHEST_LOGPROB
    )
    features[:, IS_FIRST] = is_first
    return features


def with_matches(features: Floats, match_lengths: Ints) -> Floats:
    """Adds to the features of a model's candidates that earlier text suggests them too."""
    features[:, IS_MATCH] = 1
    features[:, LOG_MATCH] = np.log(np.minimum(match_lengths, LONGEST_MATCH))
    return features
