"""Spans are started and ended by hand, and never made current: streams interleave on one thread."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.trace import Span, Tracer
from opentelemetry.util.types import AttributeValue

SINGLE_ROUNDS = 32

Attributes = Mapping[str, AttributeValue]


class Timeline:
    """Adds children to a span after the fact, from times on `time.monotonic`."""

    def __init__(self, tracer: Tracer, parent: Span) -> None:
        self._tracer, self._context = tracer, trace.set_span_in_context(parent)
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
    """A span for each of the first rounds, then one for rounds 33 to 64, 65 to 128, and so on."""

    def __init__(self, timeline: Timeline, name: str) -> None:
        self._timeline, self._name = timeline, name
        self._count = 0
        self._start = self._end = self._busy = 0.0
        self._sums: Counter[str] = Counter()

    def add(self, start: float, end: float, proposed: int, accepted: int) -> None:
        if not self._timeline.is_recording:
            return
        if not self._sums:
            self._start, self._busy = start, 0.0
        self._end, self._busy = end, self._busy + end - start
        self._sums.update(rounds=1, proposed=proposed, accepted=accepted)
        self._count += 1
        if self._count <= SINGLE_ROUNDS or self._count.bit_count() == 1:
            self.flush()

    def flush(self) -> None:
        if self._sums:
            sums = {f"draftwire.{name}": total for name, total in self._sums.items()}
            attributes = {**sums, "draftwire.busy_seconds": self._busy}
            self._timeline.add(self._name, self._start, self._end, attributes)
            self._sums.clear()
