"""Spans for the stages of a request.

They are started and ended explicitly and never made current, because many streams interleave on one
thread.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.trace import Span, Tracer
from opentelemetry.util.types import AttributeValue

# Later rounds share spans, so that a long reply does not make thousands of them.
SINGLE_ROUNDS = 32

Attributes = Mapping[str, AttributeValue]


class Timeline:
    """Adds child spans to a span after the fact, from times that were read on `time.monotonic`."""

    def __init__(self, tracer: Tracer, parent: Span) -> None:
        self._tracer = tracer
        self._context = trace.set_span_in_context(parent)
        self._epoch_ns = time.time_ns() - time.monotonic_ns()
        self.is_recording = parent.is_recording()

    def add(
        self, name: str, start: float, end: float, attributes: Attributes | None = None
    ) -> None:
        if self.is_recording:
            start_ns, end_ns = (self._epoch_ns + int(1e9 * moment) for moment in (start, end))
            span = self._tracer.start_span(
                name, self._context, attributes=attributes, start_time=start_ns
            )
            span.end(max(start_ns, end_ns))


class Rounds:
    """Records rounds of speculation as spans.

    Each of the first 32 rounds gets a span. After that, one span sums rounds 33 to 64, the next 65
    to 128, and so on.
    """

    def __init__(self, timeline: Timeline, name: str) -> None:
        self._timeline = timeline
        self._name = name
        self._count = 0
        # These describe the rounds since the last span.
        self._start = 0.0
        self._end = 0.0
        self._busy = 0.0
        self._sums: Counter[str] = Counter()

    def add(self, start: float, end: float, proposed: int, accepted: int) -> None:
        """Records one round, with how many guesses it proposed and how many were accepted."""
        if not self._timeline.is_recording:
            return
        if not self._sums:
            self._start = start
            self._busy = 0.0
        self._end = end
        self._busy += end - start
        self._sums.update(rounds=1, proposed=proposed, accepted=accepted)
        self._count += 1
        is_power_of_two = self._count.bit_count() == 1
        if self._count <= SINGLE_ROUNDS or is_power_of_two:
            self.flush()

    def flush(self) -> None:
        """Writes a span for the rounds that have none yet. Call it when the request ends."""
        if self._sums:
            sums = {f"draftwire.{name}": total for name, total in self._sums.items()}
            attributes = {**sums, "draftwire.busy_seconds": self._busy}
            self._timeline.add(self._name, self._start, self._end, attributes)
            self._sums.clear()
