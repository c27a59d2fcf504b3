"""Turns a trial's timings into figures and a recommendation. The JSON file is these, field for field."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from draftwire_cli.evaluate.measure import Timing, decode_rate, quantile, speed_up
from draftwire_cli.evaluate.sides import BASELINE, DEPLOYED, LOOKUP, PLAIN
from draftwire_cli.evaluate.trial import Divergence, Trial

WORTHWHILE = 1.1  # a smaller gain is too near this kind of measurement's noise to pay for a service
_POSITIONS = 8
# Two steps of bfloat16 at the size of a large logit, and far more than float32's.
_ROUNDING_MARGINS = {"float32": 1e-3, "": 0.25, "bfloat16": 0.25, "float16": 0.04}


@dataclass(frozen=True)
class Category:
    prompts: int
    speed_up: float | None
    acceptance: float | None
    tokens_per_pass: float | None


@dataclass
class Side:
    name: str
    tokens_per_second: float
    own_tokens_per_second: float | None  # what another server says of itself
    first_token_seconds: float  # the median
    token_seconds_median: float | None
    token_seconds_p99: float | None
    speed_up: float | None
    speed_up_interval: tuple[float, float] | None
    tokens_per_pass: float | None
    acceptance: float | None  # of the guesses verified
    acceptance_by_position: list[float]  # of the windows verified
    categories: dict[str, Category]
    added_memory_bytes: float | None
    throughput: dict[int, float]  # tokens a second, by streams
    gain_ends_at: int | None  # streams
    equal_replies: int
    replies: int
    divergences: list[Divergence]
    fault: bool  # a difference that rounding does not explain
    pays: bool = False
    verdict: str = ""


@dataclass(frozen=True)
class Findings:
    target: str
    runtime: str
    prompts: int
    temperature: float
    max_tokens: int
    complete: bool
    sides: list[Side]
    refused: dict[str, str]
    recommended: str | None
    recommendation: str
    notes: list[str]

    def passes(self, names: Collection[str], min_speedup: float) -> bool:
        """A gate of 1 or less asks only that speculation costs little."""
        return any(
            (own.pays or min_speedup <= 1) and (own.speed_up or 0) >= min_speedup
            for own in self.sides
            if own.name in names
        )


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _pairs(
    trial: Trial, name: str, other: str, category: str | None = None
) -> list[tuple[Timing, Timing]]:
    return [
        (timings[name], timings[other])
        for sample, timings in trial.alone
        if name in timings and category in (None, sample.category)
    ]


def _category(pairs: Sequence[tuple[Timing, Timing]]) -> Category:
    finishes = [finish for own, _ in pairs for finish in own.finishes]
    ours, theirs = ([pair[side] for pair in pairs] for side in (0, 1))
    return Category(
        len(pairs),
        _ratio(decode_rate(ours), decode_rate(theirs)),
        _ratio(sum(f.accepted_tokens for f in finishes), sum(f.drafted_tokens for f in finishes)),
        _ratio(sum(own.later_tokens for own in ours), sum(f.target_passes - 1 for f in finishes)),
    )


def _wording(timing: Timing) -> str:
    """All that was said, however a server marks and spaces its reasoning and calls."""
    parts = (
        response.reasoning
        + response.text
        + "".join(own.name + own.arguments for own in response.tool_calls)
        for response in timing.responses
    )
    return re.sub(r"</?think>|\s", "", "".join(parts))


def _side(trial: Trial, name: str) -> Side:
    pairs = _pairs(trial, name, PLAIN)
    timings, overall = [own for own, _ in pairs], _category(pairs)
    seconds = [own for timing in timings for own in timing.token_seconds]
    accepted = [
        r.accepted_tokens for timing in timings for r in timing.responses if r.drafted_tokens
    ]
    ratio, interval = speed_up(pairs) or (None, None)
    levels = {1: {name: timings, PLAIN: [own for _, own in pairs]}, **trial.at_once}
    rates = {
        n: (decode_rate(own[name]), decode_rate(own[PLAIN]))
        for n, own in levels.items()
        if name in own
    }
    divergences, limit = trial.divergences.get(name, []), _ROUNDING_MARGINS[trial.sides.dtype]
    labels = sorted({sample.category for sample, own in trial.alone if name in own} - {""})
    differing = (
        sum(_wording(a) != _wording(b) for a, b in pairs) if name == BASELINE else len(divergences)
    )
    return Side(
        name=name,
        tokens_per_second=decode_rate(timings),
        own_tokens_per_second=_ratio(
            sum(t.later_tokens for t in timings), sum(t.own_seconds or 0 for t in timings)
        ),
        first_token_seconds=quantile([own.first_token - own.sent for own in timings], 0.5),
        token_seconds_median=quantile(seconds, 0.5) if seconds else None,
        token_seconds_p99=quantile(seconds, 0.99) if seconds else None,
        speed_up=ratio,
        speed_up_interval=None if name == PLAIN else interval,
        tokens_per_pass=overall.tokens_per_pass,
        acceptance=overall.acceptance,
        acceptance_by_position=[
            sum(own > n for own in accepted) / len(accepted) for n in range(_POSITIONS) if accepted
        ],
        categories={label: _category(_pairs(trial, name, PLAIN, label)) for label in labels},
        added_memory_bytes=trial.added_bytes.get(name),
        throughput={level: own for level, (own, _) in rates.items()},
        gain_ends_at=next(
            (n for n, (own, plain) in rates.items() if own < WORTHWHILE * plain and name != PLAIN),
            None,
        ),
        equal_replies=len(pairs) - differing,
        replies=len(pairs),
        divergences=divergences,
        fault=any(own.margin is None or own.margin > limit for own in divergences),
    )


def _beats(trial: Trial, name: str, other: str) -> bool:
    """By enough to matter, and not by the luck of the prompts."""
    ratio, interval = speed_up(_pairs(trial, name, other)) or (0, None)
    return ratio >= WORTHWHILE and (interval is None or interval[0] > 1)


def _judge(trial: Trial, side: Side) -> tuple[bool, str]:
    if side.fault:
        return (
            False,
            "Do not use: its output differs from plain decoding by more than rounding explains.",
        )
    # A gain beyond the tokens of a pass is the machine's noise.
    if (side.tokens_per_pass or 0) < WORTHWHILE or not _beats(trial, side.name, PLAIN):
        return False, "Do not use: it is not clearly faster than plain decoding."
    lookup_pays = side.name not in (LOOKUP, DEPLOYED) and _beats(trial, LOOKUP, PLAIN)
    if lookup_pays and not _beats(trial, side.name, LOOKUP):
        return False, "Do not use: it adds nothing clear to the lookup, which needs no model."
    most = max(side.throughput)
    if side.gain_ends_at:
        return True, f"Pays under light load. The gain has ended at {side.gain_ends_at} streams."
    return (
        True,
        f"Pays, at up to {most} streams, the most that were tried." if most > 1 else "Pays.",
    )


def _recommend(best: Side | None, prompts: int) -> str:
    if not prompts:
        return "Nothing was measured."
    if best is None:
        return "Do not speculate: no candidate pays on these prompts."
    action = {LOOKUP: "Use the lookup, with no draft model", DEPLOYED: "Keep speculation on"}
    interval = best.speed_up_interval
    doubt = (
        f"95% interval {interval[0]:.2f} to {interval[1]:.2f}"
        if interval
        else "too few prompts for an interval"
    )
    advice = action.get(best.name, f"Use {best.name}")
    return f"{advice}: {best.speed_up:.2f} times the speed of plain decoding ({doubt})."


def conclude(trial: Trial, complete: bool) -> Findings:
    sides = [_side(trial, name) for name in trial.names if _pairs(trial, name, PLAIN)]
    for side in sides:
        if side.name not in (PLAIN, BASELINE):
            side.pays, side.verdict = _judge(trial, side)
    best = max((own for own in sides if own.pays), key=lambda own: own.speed_up or 0, default=None)
    fallbacks = {
        f"{name} fell back to plain decoding ({finish.fallback})."
        for _, timings in trial.alone
        for name, timing in timings.items()
        for finish in timing.finishes
        if finish.fallback
    }
    return Findings(
        trial.sides.target,
        trial.sides.runtime,
        len(trial.alone),
        trial.temperature,
        trial.max_tokens,
        complete,
        sides,
        trial.sides.refused,
        best.name if best else None,
        _recommend(best, len(trial.alone)),
        trial.notes + sorted(fallbacks),
    )
