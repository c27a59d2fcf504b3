"""Computes named figures from the timings of sides that took turns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from draftwire.durations import to_seconds
from draftwire_cli.evaluate.measure import Timing, decode_rate

Figures = dict[str, float | bool]


def round_profile(name: str, timings: Sequence[Timing]) -> Figures:
    """Returns the figures of the average round after the first token."""
    finishes = [finish for timing in timings for finish in timing.finishes]
    rounds = sum(finish.target_passes - 1 for finish in finishes)
    return {
        f"{name}: tokens a pass": sum(timing.later_tokens for timing in timings) / rounds,
        f"{name}: guesses a pass": sum(finish.drafted_tokens for finish in finishes) / rounds,
        f"{name}: ms in a pass": 1e3 * sum(to_seconds(f.verify_time) for f in finishes) / rounds,
        f"{name}: ms between passes": 1e3 * sum(to_seconds(f.wait_time) for f in finishes) / rounds,
    }


def stream_rate(timings: Sequence[Timing]) -> float:
    """Returns one stream's tokens a second, by the verifier's clock.

    A batch's rate would hide it, since that is set by the slowest stream.
    """
    finishes = [finish for timing in timings for finish in timing.finishes]
    seconds = sum(
        to_seconds(finish.verify_time) + to_seconds(finish.wait_time) for finish in finishes
    )
    return sum(timing.later_tokens for timing in timings) / seconds


def same_ids(timings: Sequence[Timing], others: Sequence[Timing]) -> bool:
    return [timing.outputs for timing in timings] == [timing.outputs for timing in others]


def against_plain(timings: Mapping[str, list[Timing]]) -> Figures:
    """Returns every side's rate. Draftwire's sides are also compared with the one called "plain"."""
    plain = timings["plain"]
    figures: Figures = {}
    for name, runs in timings.items():
        figures[f"{name}: tokens/s"] = decode_rate(runs)
        is_draftwire = bool(runs[0].finishes)
        if is_draftwire:
            figures |= round_profile(name, runs)
        if is_draftwire and name != "plain":
            figures[f"{name} / plain"] = decode_rate(runs) / decode_rate(plain)
            figures[f"{name}: ids equal plain"] = same_ids(runs, plain)
    return figures
