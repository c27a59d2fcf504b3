"""Traces, metrics and logs. Prompts, replies and secrets never enter any of them."""

from __future__ import annotations

from dataclasses import dataclass, field

from opentelemetry.metrics import Meter, NoOpMeter
from opentelemetry.trace import NoOpTracer, Tracer


@dataclass(frozen=True)
class Telemetry:
    """Passed to a service and not global, so that several can run in one process."""

    tracer: Tracer = field(default_factory=NoOpTracer)
    meter: Meter = field(default_factory=lambda: NoOpMeter("draftwire"))
