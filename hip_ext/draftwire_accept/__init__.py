"""Token selection and batched acceptance: HIP, CPU, and the torch reference that defines both."""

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
