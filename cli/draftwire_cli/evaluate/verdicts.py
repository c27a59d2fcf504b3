"""Judges a trial's candidates, and recommends one of them or none."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from draftwire_cli.evaluate.findings import WORTHWHILE, Findings, Side, paired_timings, side_figures
from draftwire_cli.evaluate.load import LoadResult
from draftwire_cli.evaluate.load_trial import LoadTrial
from draftwire_cli.evaluate.logged import ApiCheck
from draftwire_cli.evaluate.measure import speed_up
from draftwire_cli.evaluate.sides import BASELINE, DEPLOYED, LOOKUP, PLAIN
from draftwire_cli.evaluate.trial import Trial


def _beats(trial: Trial, name: str, other: str) -> bool:
    """Returns whether a side is faster by enough to matter, and not by the luck of the prompts."""
    ratio, interval = speed_up(paired_timings(trial, name, other)) or (0, None)
    return ratio >= WORTHWHILE and (interval is None or interval[0] > 1)


def _judge(trial: Trial, side: Side) -> tuple[bool, str]:
    """Returns whether a candidate pays, and the verdict in words."""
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
        return True, (
            f"Pays under light load. At {side.gain_ends_at} streams it is under {WORTHWHILE} times "
            "as fast as plain decoding."
        )
    return (
        True,
        f"Pays, at up to {most} streams, the most that were tried." if most > 1 else "Pays.",
    )


def _advice(best: Side) -> str:
    action = {LOOKUP: "Use the lookup, with no draft model", DEPLOYED: "Keep speculation on"}
    interval = best.speed_up_interval
    doubt = (
        f"95% interval {interval[0]:.2f} to {interval[1]:.2f}"
        if interval
        else "too few prompts for an interval"
    )
    advice = action.get(best.name, f"Use {best.name}")
    return f"{advice}: {best.speed_up:.2f} times the speed of plain decoding ({doubt})."


def _reply_seconds(result: LoadResult) -> float:
    """Returns the mean time of a whole reply, which is infinite for a side that did not keep up."""
    return result.reply_seconds_mean or math.inf


def _gains_at_rate(result: LoadResult, plain: LoadResult) -> bool:
    """Returns whether a side is clearly faster at the user's rate, and misses no goal that plain meets."""
    if result.overloaded or (plain.meets_goal and not result.meets_goal):
        return False
    return _reply_seconds(plain) >= WORTHWHILE * _reply_seconds(result)


def _recommend(paying: Sequence[Side], at_rate: Mapping[str, LoadResult]) -> tuple[str | None, str]:
    """Returns the best candidate's name, if any should be used, and the advice in words.

    The user's request rate decides if it was measured, and otherwise the speed of one stream.
    """
    if not paying:
        return None, "Do not speculate: no candidate pays on these prompts."
    fastest = max(paying, key=lambda side: side.speed_up or 0)
    if any(side.name not in at_rate for side in paying):
        return fastest.name, _advice(fastest)

    plain = at_rate[PLAIN]
    rate = f"{plain.requests_per_second:g} requests a second"
    gaining = [side for side in paying if _gains_at_rate(at_rate[side.name], plain)]
    if gaining:
        best = min(gaining, key=lambda side: _reply_seconds(at_rate[side.name]))
        gain = _reply_seconds(plain) / _reply_seconds(at_rate[best.name])
        outcome = f"a whole reply is {gain:.2f} times as fast"
        if plain.overloaded:
            outcome = "it keeps up, and plain decoding does not"
        return best.name, f"{_advice(best)} At {rate}, {outcome}."
    if plain.overloaded:
        return fastest.name, f"{_advice(fastest)} At {rate}, one pair does not keep up."
    return None, (
        f"Do not speculate at {rate}: no candidate is clearly better than plain decoding there. "
        f"With one stream, {fastest.name} is {fastest.speed_up:.2f} times as fast."
    )


def conclude(
    trial: Trial,
    complete: bool,
    load_trial: LoadTrial | None = None,
    api_check: ApiCheck | None = None,
) -> Findings:
    """Computes every side's figures, judges the candidates, and recommends the best."""
    sides = [
        side_figures(trial, name) for name in trial.names if paired_timings(trial, name, PLAIN)
    ]
    for side in sides:
        side.under_load = load_trial.figures(side.name) if load_trial else None
        if side.name not in (PLAIN, BASELINE):
            side.pays, side.verdict = _judge(trial, side)
    paying = [side for side in sides if side.pays]
    recommended, recommendation = _recommend(paying, load_trial.at_rate if load_trial else {})
    fallbacks = {
        f"{name} fell back to plain decoding ({finish.fallback})."
        for _, timings in trial.alone
        for name, timing in timings.items()
        for finish in timing.finishes
        if finish.fallback
    }
    return Findings(
        target=trial.sides.target,
        runtime=trial.sides.runtime,
        prompts=len(trial.alone),
        temperature=trial.temperature,
        max_tokens=trial.max_tokens,
        sampling=dict(trial.sampling),
        load=load_trial.plan if load_trial else None,
        api_check=api_check,
        complete=complete,
        sides=sides,
        refused=trial.sides.refused,
        recommended=recommended,
        recommendation=recommendation if trial.alone else "Nothing was measured.",
        notes=trial.notes + sorted(fallbacks),
    )
