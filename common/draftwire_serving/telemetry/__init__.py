"""Traces, metrics and logs. Prompts, replies and secrets never enter any of them."""

from __future__ import annotations

from dataclasses import dataclass, field

from opentelemetry.metrics import Meter, NoOpMeter
from opentelemetry.trace import NoOpTracer, Tracer

WORKERS_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
"""Names a folder in which prometheus_client keeps its values, so that processes can sum them."""


@dataclass(frozen=True)
class Telemetry:
    """A service's tracer and meter. By default they record nothing.

    They are passed in, not global, so that several services can run in one process.
    """

    tracer: Tracer = field(default_factory=NoOpTracer)
    meter: Meter = field(default_factory=lambda: NoOpMeter("draftwire"))
