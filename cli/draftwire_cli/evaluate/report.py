"""Renders the report: one HTML file with no script and nothing to fetch. All its text is escaped."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import jinja2

from draftwire_cli.evaluate import tables
from draftwire_cli.evaluate.findings import Findings
from draftwire_cli.evaluate.measure import Timing
from draftwire_cli.evaluate.sides import BASELINE, PLAIN
from draftwire_cli.evaluate.trial import Trial

_SAMPLE_REPLIES = 4
_COLOURS = ("#7a808a", "#d9822b", "#1b7f5c", "#3d6fd1", "#a245b5", "#c23b4e", "#2a9db0")


@dataclass(frozen=True)
class Plot:
    """A line chart, with a line for each side."""

    title: str
    x_label: str
    lines: Mapping[str, Mapping[int, float]]
    tick_form: str

    @property
    def xs(self) -> list[int]:
        return sorted({x for line in self.lines.values() for x in line})

    @property
    def top(self) -> float:
        """The top of the y axis: a round number that four equal steps reach."""
        step = max(1e-9, *(y for line in self.lines.values() for y in line.values())) / 4
        power = 10.0 ** math.floor(math.log10(step))
        return 4 * power * next(factor for factor in (1, 2, 2.5, 5, 10) if factor * power >= step)


def _pieces(timing: Timing) -> Iterator[tuple[str, str]]:
    """Yields a reply's text in pieces, each after its CSS class."""
    for response in timing.responses:
        calls = "".join(call.name + call.arguments for call in response.tool_calls)
        text = response.text.encode()
        yield "aside", response.reasoning + calls
        yield "accepted", text[: response.accepted_text_bytes].decode()
        # In a merged response, the later passes' guesses cannot be told from the target's tokens.
        yield (
            "corrected" if response.passes <= 1 else "merged",
            text[response.accepted_text_bytes :].decode(),
        )


def render(findings: Findings, trial: Trial) -> str:
    sides = findings.sides
    by_position = {
        side.name: dict(enumerate(side.acceptance_by_position, 1))
        for side in sides
        if side.acceptance_by_position
    }
    plots = [
        Plot(
            "Tokens a second",
            "streams at once",
            {side.name: side.throughput for side in sides},
            "{:g}",
        ),
        Plot("Windows accepted to a position", "position", by_position, "{:.0%}"),
    ]
    samples = [
        (
            sample,
            {
                name: list(_pieces(timings[name]))
                for name in trial.names
                if name not in (PLAIN, BASELINE)
            },
        )
        for sample, timings in trial.alone[:_SAMPLE_REPLIES]
    ]
    interval_ends = [(side.speed_up_interval or (0, side.speed_up or 1))[1] for side in sides]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    page = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    return page.render(
        findings=findings,
        tables=list(tables.tables(findings)),
        remarks=list(tables.remarks(findings)),
        short=tables.short_names(findings),
        colours={side.name: _COLOURS[index % len(_COLOURS)] for index, side in enumerate(sides)},
        fastest=max(interval_ends, default=1),
        plots=[plot for plot in plots if len(plot.xs) > 1],
        samples=samples,
    )
