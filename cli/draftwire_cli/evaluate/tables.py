"""Lays the findings out as tables and remarks, which the terminal and the report both show."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from draftwire_cli.evaluate.findings import Category, Findings, Side
from draftwire_cli.evaluate.sides import BASELINE, DEPLOYED, LOOKUP, PLAIN


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def _shown(value: float | None, form: str, scale: float = 1) -> str:
    return "-" if value is None else form.format(value * scale)


def _interval(side: Side) -> str:
    return "{:.2f} to {:.2f}".format(*side.speed_up_interval) if side.speed_up_interval else "-"


def _category_cell(category: Category) -> str:
    return f"{_shown(category.speed_up, '{:.2f}')}, {_shown(category.acceptance, '{:.0%}')}"


_FIGURES: dict[str, Callable[[Side], str]] = {
    "Speed-up": lambda side: _shown(side.speed_up, "{:.2f}"),
    "  95% interval": _interval,
    "Tokens a second": lambda side: f"{side.tokens_per_second:.1f}",
    "  by the server's own clock": lambda side: _shown(side.own_tokens_per_second, "{:.1f}"),
    "First token, median": lambda side: _shown(side.first_token_seconds, "{:.0f} ms", 1e3),
    "Each token, median": lambda side: _shown(side.token_seconds_median, "{:.1f} ms", 1e3),
    "Each token, p99": lambda side: _shown(side.token_seconds_p99, "{:.1f} ms", 1e3),
    "Tokens a target pass": lambda side: _shown(side.tokens_per_pass, "{:.2f}"),
    "Guesses accepted": lambda side: _shown(side.acceptance, "{:.0%}"),
    "Tokenizer": lambda side: "-" if side.name in (PLAIN, LOOKUP, BASELINE, DEPLOYED) else "fits",
    "Added memory": lambda side: _shown(side.added_memory_bytes, "{:.0f} MiB", 2**-20),
    "Replies equal to plain": lambda side: f"{side.equal_replies} of {side.replies}",
}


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
    yield Table("One stream", ["", *short.values()], [row for row in rows if set(row[1:]) != {"-"}])
    levels = sides[0].throughput
    if len(levels) > 1:
        rows = [
            [str(n), *(_shown(side.throughput.get(n), "{:.1f}") for side in sides)] for n in levels
        ]
        yield Table("Tokens a second, by streams at once", ["", *short.values()], rows)
    guessing = [side for side in sides if side.acceptance_by_position]
    if not guessing:
        return
    header = ["", *(short[side.name] for side in guessing)]
    shares = zip(*(side.acceptance_by_position for side in guessing), strict=True)
    rows = [
        [str(position), *map("{:.0%}".format, row)] for position, row in enumerate(shares, start=1)
    ]
    yield Table("Windows whose guess at a position was accepted", header, rows)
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
        if side.divergences and not side.fault:
            yield f"{side.name}: every difference is a near-tie that rounding can flip."
        if side.verdict:
            yield f"{side.name}: {side.verdict}"
    yield from findings.refused.values()
