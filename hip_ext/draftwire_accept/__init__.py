"""Token selection and batched acceptance: HIP, CPU, and the torch reference that defines both."""

from draftwire_accept.backends import backend_for
from draftwire_accept.batch import Backend, Candidate, Failure, Outcome, Request, Settings

__all__ = ["Backend", "Candidate", "Failure", "Outcome", "Request", "Settings", "backend_for"]
