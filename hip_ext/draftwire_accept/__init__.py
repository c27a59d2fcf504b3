"""Samples the target's tokens and accepts guesses, for a whole batch at once.

There are three backends: HIP kernels, a CPU library, and the torch reference that defines both.
"""

from draftwire_accept.backends import backend_for
from draftwire_accept.batch import AcceptRequest, Candidate, Failure, Outcome, SamplingParams
from draftwire_accept.input_batch import InputBatch, SamplingBatch
from draftwire_accept.interface import Backend
from draftwire_accept.results import Acceptance, TokenLogprobs

__all__ = [
    "AcceptRequest",
    "Acceptance",
    "Backend",
    "Candidate",
    "Failure",
    "InputBatch",
    "Outcome",
    "SamplingBatch",
    "SamplingParams",
    "TokenLogprobs",
    "backend_for",
]
