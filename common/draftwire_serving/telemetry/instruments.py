"""The kinds of metric that the services make."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from opentelemetry.metrics import CallbackOptions, Counter, Histogram, Meter, Observation

# From a GPU's draft step to a long reply.
_SECONDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75),
    *(1, 2.5, 5, 10, 20, 40, 80, 160, 320),
)


def seconds(meter: Meter, name: str, description: str) -> Histogram:
    return meter.create_histogram(
        name, "s", description, explicit_bucket_boundaries_advisory=_SECONDS
    )


def counter(
    meter: Meter, name: str, unit: str, description: str, **label: Iterable[str]
) -> Counter:
    """Every series starts at 0, or a rate would miss its first event."""
    made = meter.create_counter(name, unit, description)
    for attributes in [{key: value} for key, values in label.items() for value in values] or [{}]:
        made.add(0, attributes)
    return made


def gauge(meter: Meter, name: str, description: str, read: Callable[[], float]) -> None:
    """`read` is called on an exporter's thread."""
    meter.create_observable_gauge(name, [lambda _: [Observation(float(read()))]], "", description)


def gauges(
    meter: Meter, name: str, description: str, label: str, read: Callable[[], Mapping[str, float]]
) -> None:
    def observe(_: CallbackOptions) -> list[Observation]:
        return [Observation(float(value), {label: key}) for key, value in read().items()]

    meter.create_observable_gauge(name, [observe], "", description)
