"""Samples the target's tokens and accepts guesses, for a whole batch at once.

There are three backends: HIP kernels, a CPU library, and the torch reference that defines both.
"""

from draftwire_accept.backends import backend_for
from draftwire_accept.batch import (
    AcceptRequest,
    Backend,
    Candidate,
    Failure,
    Outcome,
    SamplingParams,
)

__all__ = [
    "AcceptRequest",
    "Backend",
    "Candidate",
    "Failure",
    "Outcome",
    "SamplingParams",
    "backend_for",
]
