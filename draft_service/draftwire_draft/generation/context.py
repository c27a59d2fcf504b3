"""What all the generations of a draft service share."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from draftwire_draft.fleet.fleet import Fleet
from draftwire_draft.fleet.replica import REMEMBERED_SECONDS
from draftwire_draft.fleet.routing import Router
from draftwire_draft.generation.admission import Admission
from draftwire_draft.generation.connections import Connections
from draftwire_draft.generation.draft_session import STALL_SECONDS, DrafterHandle
from draftwire_draft.generation.pacing import MAX_DELAY_SECONDS, RESPONSES_PER_SECOND, ResponsePacer
from draftwire_serving.config import DraftConfig


@dataclass(frozen=True)
class Limits:
    """The draft service's times and sizes that have no flag."""

    # A new request gives up sooner than a running one: its client has lost nothing, and may know a
    # better place.
    new_request_patience: float = 3.0
    # A generation leaves its verifier when this many tokens wait for its client.
    max_undelivered_tokens: int = 2048
    # A call with no generation is closed after this long, so that it holds up no proxy's drain.
    idle_call_seconds: float = 3.0
    remembered_seconds: float = REMEMBERED_SECONDS
    draft_stall_seconds: float = STALL_SECONDS
    responses_per_second: float = RESPONSES_PER_SECOND
    max_response_delay: float = MAX_DELAY_SECONDS


@dataclass(frozen=True)
class ServiceContext:
    config: DraftConfig
    limits: Limits
    clock: Callable[[], float]  # it leaves out the event loop's lag
    fleet: Fleet
    admission: Admission
    router: Router
    connections: Connections
    drafter: DrafterHandle
    pacer: ResponsePacer
    # An attempt has the same id on the wire and in the drafter, so batches pass through unchanged.
    attempt_ids: Iterator[int] = field(default_factory=lambda: itertools.count(1))
