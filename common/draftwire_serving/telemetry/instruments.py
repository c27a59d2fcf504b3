"""Constructors for the kinds of metric that the services export."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from opentelemetry.metrics import CallbackOptions, Counter, Histogram, Meter, Observation

# Histogram buckets, in seconds, that span a GPU's draft step to a long reply.
_SECONDS = (
    0.001, 0.0025, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75,
    1, 2.5, 5, 10, 20, 40, 80, 160, 320,
)  # fmt: skip


def seconds(meter: Meter, name: str, description: str) -> Histogram:
    """Creates a histogram of durations."""
    return meter.create_histogram(
        name, "s", description, explicit_bucket_boundaries_advisory=_SECONDS
    )


def counter(
    meter: Meter, name: str, unit: str, description: str, **label: Iterable[str]
) -> Counter:
    """Creates a counter, with a series for each of the label's values.

    Every series starts at 0, because a Prometheus rate would otherwise miss its first event.
    """
    instrument = meter.create_counter(name, unit, description)
    series = [{key: value} for key, values in label.items() for value in values]
    for attributes in series or [{}]:
        instrument.add(0, attributes)
    return instrument


def gauge(meter: Meter, name: str, description: str, read: Callable[[], float]) -> None:
    """Creates a gauge. `read` is called on an exporter's thread."""
    meter.create_observable_gauge(name, [lambda _: [Observation(float(read()))]], "", description)


def gauges(
    meter: Meter, name: str, description: str, label: str, read: Callable[[], Mapping[str, float]]
) -> None:
    """Creates a gauge with one series for each key that `read` returns, under `label`."""

    def observe(_: CallbackOptions) -> list[Observation]:
        return [Observation(float(value), {label: key}) for key, value in read().items()]

    meter.create_observable_gauge(name, [observe], "", description)
