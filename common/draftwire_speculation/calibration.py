"""The model that turns the proposers' evidence into probabilities of acceptance.

It is a softmax over a node's children and "none of them", with scores that are linear in the features
below. `tree_kernels` applies it, and takes a step of gradient descent after each verdict.
"""

from __future__ import annotations

from typing import NamedTuple


class Features(NamedTuple):
    """The evidence for a guess, or the weights for it. A guess has one set, and zeros in the other."""

    # Where a model has ranked the candidates:
    constant: float
    noisy_logprob: float
    is_first_choice: float
    is_match: float  # earlier text suggests the candidate too
    log_match_length: float
    # Where only earlier text suggests a token:
    text_constant: float
    text_log_match_length: float


NUM_FEATURES = len(Features._fields)

STARTING_WEIGHTS = Features(2.9, 1.15, 0.0, 0.3, 0.25, -1.2, 1.2)
"""They were fitted to SmolLM2-135M guessing SmolLM2-1.7B. Another pair moves them as it runs."""
