"""The messages that go into the drafter and come out of it.

`Windows` and `Verdicts`, which the verifier uses too, are in `draftwire_speculation.windows`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from draftwire_accept import SamplingParams
from draftwire_speculation.pricing import Outlook
from draftwire_speculation.proposer import ProposalContext
from draftwire_speculation.windows import Windows

FIRST_WAIT_SECONDS = 0.25
"""An automatic request's `max_wait`, until the drafter's first window says otherwise."""


@dataclass(frozen=True)
class DraftRequest:
    """A generation that a verifier has taken, and that the drafter is to guess for."""

    request_id: int  # no other request of this drafter has had it
    token_ids: Sequence[int]  # the prompt, then any output that is being resumed
    prompt_length: int
    max_length: int  # of prompt and output together
    sampling_params: SamplingParams
    ending_ids: frozenset[int]
    max_draft_tokens: int | None  # None leaves the window's size to the prices
    max_wait: float  # as the start message had it
    context: ProposalContext
    verifier: int  # requests with the same number share passes, and so their prices
    outlook: Outlook
    round_trip: float  # seconds from the start message to its answer
    model_fits: bool = True  # the draft model's tokenizer is the target's
    shares_hardware: bool = False  # the draft model and the target slow each other


@dataclass
class DraftOutput:
    """All that one step of the drafter has produced."""

    windows: Windows | None = None  # all for one verifier
    seconds: float = 0.0  # spent on drafting those windows
    round_trips: list[float] = field(default_factory=list)  # newly measured, in seconds
    failed: list[int] = field(default_factory=list)  # requests that get no more windows
