"""Lays the findings out as tables and remarks, which the terminal and the report both show."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from draftwire_cli.evaluate.findings import Category, Findings, Side
from draftwire_cli.evaluate.load import GOAL_SHARE, LoadResult
from draftwire_cli.evaluate.load_trial import UnderLoad
from draftwire_cli.evaluate.logged import ApiCheck
from draftwire_cli.evaluate.sides import BASELINE, DEPLOYED, LOOKUP, PLAIN


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def _shown(value: float | None, form: str, scale: float = 1) -> str:
    return "-" if value is None else form.format(value * scale)


def _milliseconds(seconds: float | None) -> str:
    return _shown(seconds, "{:.0f} ms", 1e3)


def _interval(side: Side) -> str:
    return "{:.2f} to {:.2f}".format(*side.speed_up_interval) if side.speed_up_interval else "-"


def _category_cell(category: Category) -> str:
    return f"{_shown(category.speed_up, '{:.2f}')}, {_shown(category.acceptance, '{:.0%}')}"


def _source_cell(side: Side, source: str) -> str:
    counts = side.sources.get(source)
    return f"{counts.accepted_tokens} of {counts.drafted_tokens}" if counts else "-"


_FIGURES: dict[str, Callable[[Side], str]] = {
    "Speed-up": lambda side: _shown(side.speed_up, "{:.2f}"),
    "  95% interval": _interval,
    "Tokens a second": lambda side: f"{side.tokens_per_second:.1f}",
    "  by the server's own clock": lambda side: _shown(side.own_tokens_per_second, "{:.1f}"),
    "  over HTTP": lambda side: _shown(side.http_tokens_per_second, "{:.1f}"),
    "First token, median": lambda side: _milliseconds(side.first_token_seconds),
    "Each token, median": lambda side: _shown(side.token_seconds_median, "{:.1f} ms", 1e3),
    "Each token, p99": lambda side: _shown(side.token_seconds_p99, "{:.1f} ms", 1e3),
    "Tokens a target pass": lambda side: _shown(side.tokens_per_pass, "{:.2f}"),
    "Guesses accepted": lambda side: _shown(side.acceptance, "{:.0%}"),
    "Tokenizer": lambda side: "-" if side.name in (PLAIN, LOOKUP, BASELINE, DEPLOYED) else "fits",
    "Added memory": lambda side: _shown(side.added_memory_bytes, "{:.0f} MiB", 2**-20),
    "Replies equal to plain": lambda side: f"{side.equal_replies} of {side.replies}",
}

_AT_RATE: dict[str, Callable[[LoadResult], str]] = {
    "Keeps up": lambda result: "no" if result.overloaded else "yes",
    "Meets the goal": lambda result: {True: "yes", False: "no", None: "-"}[result.meets_goal],
    "Whole reply, mean": lambda result: _milliseconds(result.reply_seconds_mean),
    "First token, median": lambda result: _milliseconds(result.first_token_seconds_median),
    "First token, p90": lambda result: _milliseconds(result.first_token_seconds_p90),
    "Each token, median": lambda result: _shown(result.token_seconds_median, "{:.1f} ms", 1e3),
    "Each token, p90": lambda result: _shown(result.token_seconds_p90, "{:.1f} ms", 1e3),
}


def _capacity(load: UnderLoad) -> str:
    return ("at least " if load.may_take_more else "") + _shown(
        load.requests_per_second_within_goal, "{:.3g}"
    )


def _without_empty_rows(title: str, names: Iterable[str], rows: list[list[str]]) -> Table:
    return Table(title, ["", *names], [row for row in rows if set(row[1:]) != {"-"}])


def _load_tables(findings: Findings) -> Iterator[Table]:
    short = short_names(findings)
    loads = {short[side.name]: side.under_load for side in findings.sides if side.under_load}
    if results := {name: load.at_rate for name, load in loads.items() if load.at_rate}:
        rows = [["Speed-up", *(_shown(loads[name].speed_up, "{:.2f}") for name in results)]]
        rows += [[label, *map(figure, results.values())] for label, figure in _AT_RATE.items()]
        rate = next(iter(results.values())).requests_per_second
        yield _without_empty_rows(f"At {rate:g} requests a second", results, rows)
    if any(load.requests_per_second_within_goal is not None for load in loads.values()):
        replicas = (_shown(load.replicas_needed, "{:.0f}") for load in loads.values())
        rows = [
            ["Requests a second", *map(_capacity, loads.values())],
            ["Replicas for your rate", *replicas],
        ]
        yield _without_empty_rows(f"With {GOAL_SHARE:.0%} of requests within the goal", loads, rows)


def _api_remarks(check: ApiCheck) -> Iterator[str]:
    yield f"Our HTTP API takes the fields of {check.accepted} of the {check.requests} logged requests."
    for field in check.refused_fields:
        yield (
            f"It refuses {field.name} in {field.requests}, first on line {field.first_line} "
            f"({field.problem})."
        )


def short_names(findings: Findings) -> dict[str, str]:
    """Returns the sides' names without their owners or folders, if that leaves them distinct."""
    short = {side.name: side.name.rstrip("/").rpartition("/")[2] for side in findings.sides}
    return short if len(set(short.values())) == len(short) else {name: name for name in short}


def tables(findings: Findings) -> Iterator[Table]:
    """Yields each table that has something to show."""
    sides = findings.sides
    short = short_names(findings)
    if not sides:
        return
    rows = [[label, *map(figure, sides)] for label, figure in _FIGURES.items()]
    yield _without_empty_rows("One stream", short.values(), rows)
    levels = sides[0].throughput
    if len(levels) > 1:
        rows = [
            [str(n), *(_shown(side.throughput.get(n), "{:.1f}") for side in sides)] for n in levels
        ]
        yield Table("Tokens a second, by streams at once", ["", *short.values()], rows)
    yield from _load_tables(findings)
    guessing = [side for side in sides if side.acceptance_by_position]
    if not guessing:
        return
    header = ["", *(short[side.name] for side in guessing)]
    shares = zip(*(side.acceptance_by_position for side in guessing), strict=True)
    rows = [
        [str(position), *map("{:.0%}".format, row)] for position, row in enumerate(shares, start=1)
    ]
    yield Table("Windows whose guess at a position was accepted", header, rows)
    if sources := sorted({source for side in guessing for source in side.sources}):
        rows = [[source, *(_source_cell(side, source) for side in guessing)] for source in sources]
        yield Table("Guesses accepted, by source", header, rows)
    rows = []
    for label, plain in sides[0].categories.items():
        cells = (_category_cell(side.categories[label]) for side in guessing)
        rows.append([f"{label} ({plain.prompts})", *cells])
    if rows:
        yield Table("Speed-up and guesses accepted, by category", header, rows)


def remarks(findings: Findings) -> Iterator[str]:
    """Yields the notes, differences and verdicts that come before the recommendation."""
    if not findings.complete:
        yield f"The run was cut short. These figures cover {findings.prompts} prompts."
    yield from findings.notes
    if findings.api_check:
        yield from _api_remarks(findings.api_check)
    for side in findings.sides:
        for found in side.divergences[:3]:
            margin = (
                "one of them is not allowed there"
                if found.margin is None
                else f"the margin is {found.margin:.2g}"
            )
            yield (
                f"{side.name}, line {found.line}: token {found.position} is id {found.token} and not "
                f"{found.plain_token}; {margin}."
            )
        if not side.fault and any(found.is_filtered for found in side.divergences):
            yield (
                f"{side.name}: with filters or penalties, a margin does not show whether rounding "
                "explains a difference. Run without them to check."
            )
        elif side.divergences and not side.fault:
            yield f"{side.name}: every difference is a near-tie that rounding can flip."
        if side.verdict:
            yield f"{side.name}: {side.verdict}"
    yield from findings.refused.values()
