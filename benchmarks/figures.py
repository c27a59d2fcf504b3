"""Names the figures of sides that took turns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from draftwire.durations import to_seconds
from draftwire_cli.evaluate.measure import Timing, decode_rate

Figures = dict[str, float | bool]


def round_profile(name: str, timings: Sequence[Timing]) -> Figures:
    """The average round after the first token."""
    finishes = [finish for timing in timings for finish in timing.finishes]
    rounds = sum(finish.target_passes - 1 for finish in finishes)
    return {
        f"{name}: tokens a pass": sum(timing.later_tokens for timing in timings) / rounds,
        f"{name}: guesses a pass": sum(finish.drafted_tokens for finish in finishes) / rounds,
        f"{name}: ms in a pass": 1e3 * sum(to_seconds(f.verify_time) for f in finishes) / rounds,
        f"{name}: ms between passes": 1e3 * sum(to_seconds(f.wait_time) for f in finishes) / rounds,
    }


def stream_rate(timings: Sequence[Timing]) -> float:
    """One stream's tokens a second, by the verifier's clock. A batch's rate is set by its slowest."""
    finishes = [finish for timing in timings for finish in timing.finishes]
    seconds = sum(to_seconds(own.verify_time) + to_seconds(own.wait_time) for own in finishes)
    return sum(timing.later_tokens for timing in timings) / seconds


def against_plain(timings: Mapping[str, list[Timing]]) -> Figures:
    """Rates for every side. Our own sides are also checked against, and divided by, "plain"."""
    plain = timings["plain"]
    figures: Figures = {}
    for name, own in timings.items():
        figures[f"{name}: tokens/s"] = decode_rate(own)
        if own[0].finishes:
            figures |= round_profile(name, own)
        if own[0].finishes and own is not plain:
            figures[f"{name} / plain"] = decode_rate(own) / decode_rate(plain)
            figures[f"{name}: ids equal plain"] = [t.outputs for t in own] == [
                t.outputs for t in plain
            ]
    return figures
