"""One HTML file, with no script and nothing to fetch. The template escapes all that it is given."""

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

_SAMPLES = 4
_COLOURS = ("#7a808a", "#d9822b", "#1b7f5c", "#3d6fd1", "#a245b5", "#c23b4e", "#2a9db0")


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    lines: Mapping[str, Mapping[int, float]]  # by side
    tick_form: str

    @property
    def xs(self) -> list[int]:
        return sorted({x for line in self.lines.values() for x in line})

    @property
    def top(self) -> float:
        """A round number that four equal steps reach."""
        step = max(1e-9, *(y for line in self.lines.values() for y in line.values())) / 4
        power = 10.0 ** math.floor(math.log10(step))
        return 4 * power * next(own for own in (1, 2, 2.5, 5, 10) if own * power >= step)


def _pieces(timing: Timing) -> Iterator[tuple[str, str]]:
    """Each with its class in the page."""
    for response in timing.responses:
        text, split = response.text.encode(), response.accepted_text_bytes
        yield (
            "aside",
            response.reasoning + "".join(own.name + own.arguments for own in response.tool_calls),
        )
        yield "accepted", text[:split].decode()
        yield "own", text[split:].decode()


def render(findings: Findings, trial: Trial) -> str:
    sides = findings.sides
    by_position = {
        own.name: dict(enumerate(own.acceptance_by_position, 1))
        for own in sides
        if own.acceptance_by_position
    }
    plots = [
        Plot(
            "Tokens a second",
            "streams at once",
            {own.name: own.throughput for own in sides},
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
        for sample, timings in trial.alone[:_SAMPLES]
    ]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    page = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    return page.render(
        findings=findings,
        tables=list(tables.tables(findings)),
        remarks=list(tables.remarks(findings)),
        short=tables.short_names(findings),
        colours={own.name: _COLOURS[index % len(_COLOURS)] for index, own in enumerate(sides)},
        fastest=max((own.speed_up_interval or (0, own.speed_up or 1))[1] for own in sides)
        if sides
        else 1,
        plots=[plot for plot in plots if len(plot.xs) > 1],
        samples=samples,
    )
