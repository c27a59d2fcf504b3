"""Converts between seconds and protobuf's `Duration`."""

from google.protobuf.duration_pb2 import Duration


def to_duration(seconds: float) -> Duration:
    """Converts seconds to a `Duration`. A negative time becomes zero."""
    whole, nanos = divmod(round(max(seconds, 0) * 1e9), 10**9)
    return Duration(seconds=whole, nanos=nanos)


def to_seconds(duration: Duration) -> float:
    return duration.seconds + duration.nanos / 1e9
