"""Runs `draftwire evaluate`: starts the sides, shows progress, and publishes the findings."""

from __future__ import annotations

import dataclasses
import json
import random
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import click
import grpc
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from draftwire import Client, Credentials
from draftwire_cli.evaluate import report, sides, tables
from draftwire_cli.evaluate.baseline import Baseline, BaselineError, Server
from draftwire_cli.evaluate.files import BUILT_IN, read_samples
from draftwire_cli.evaluate.findings import Findings, conclude
from draftwire_cli.evaluate.records import EmptyRecordError, PromptsError
from draftwire_cli.evaluate.samples import Sample
from draftwire_cli.evaluate.trial import Trial
from draftwire_cli.generate import failure
from draftwire_cli.service_logs import LogEntry
from draftwire_cli.terminal import printable

# This is the shell's status for a process that SIGINT ended.
_INTERRUPTED = 130


def _samples(values: Mapping[str, Any]) -> tuple[list[Sample], list[str]]:
    """Returns the prompts to measure, and notes about them for the user."""
    path = values["prompts"] or BUILT_IN
    most = values["max_prompts"]
    notes = []
    gaps: list[EmptyRecordError] = []
    try:
        samples = read_samples(path, gaps.append)
    except PromptsError as error:
        raise click.ClickException(printable(f"{path}: {error}")) from None
    if path == BUILT_IN:
        notes.append("These are our own prompts. Yours will tell you more: see --prompts.")
    if gaps:
        total = len(gaps) + len(samples)
        notes.append(f"Skipped {len(gaps)} of {total} records as empty. The first is on {gaps[0]}.")
    if len(samples) > most:
        notes.append(
            f"{most} of the {len(samples)} prompts were drawn at random; see --max-prompts."
        )
        samples = random.Random(0).sample(samples, most)
    if unused := sorted({name for sample in samples for name in sample.not_replayed}):
        notes.append(f"These fields of the file were not used: {', '.join(unused)}.")
    return samples, notes


class _Display:
    """Shows progress: as a bar on a terminal, and elsewhere as a line for each step."""

    def __init__(self, stack: ExitStack) -> None:
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        description = TextColumn("{task.description}", markup=False)
        columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), description
        self._bar = stack.enter_context(Progress(*columns, console=self._console, transient=True))
        self._task = self._bar.add_task("Starting the services", total=None)
        self._measuring = False

    def log(self, entry: LogEntry) -> None:
        if not entry.is_progress:
            self._console.print(Text(printable(entry.message), "yellow"))
        elif not self._measuring:
            self._bar.update(self._task, description=printable(entry.message))

    def begin(self, steps: int) -> None:
        self._measuring = True
        self._bar.update(self._task, total=steps + 1, description="Warming up")

    def advance(self, description: str) -> None:
        self._bar.update(self._task, advance=1, description=printable(description))
        if not self._console.is_terminal:
            self._console.print(Text(printable(description)))


def _show(findings: Findings) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        # A log has no edge to wrap at.
        console.width = 200
    for title, header, rows in tables.tables(findings):
        columns = (
            Column(Text(printable(label)), justify="right" if label else "left", overflow="fold")
            for label in header
        )
        table = Table(*columns, box=None, pad_edge=False)
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        console.print(Text(f"\n{title}", "bold"), table, sep="\n")
    console.print()
    for remark in tables.remarks(findings):
        console.print(Text(printable(remark)), soft_wrap=True)
    console.print(Text(f"\n{printable(findings.recommendation)}", "bold"), soft_wrap=True)


def _publish(trial: Trial, complete: bool, values: Mapping[str, Any]) -> Findings:
    findings = conclude(trial, complete)
    _show(findings)
    try:
        if values["json_path"]:
            values["json_path"].write_text(
                json.dumps(dataclasses.asdict(findings), indent=1) + "\n"
            )
        values["html"].write_text(report.render(findings, trial), "utf-8")
    except OSError as error:
        raise click.ClickException(str(error)) from error
    click.echo(f"The report is in {values['html']}.")
    return findings


def run(values: Mapping[str, Any], credentials: Credentials) -> int:
    """Runs the trial and returns the exit status. If it is cut short, it publishes what it has."""
    samples, notes = _samples(values)
    models = [name for name in dict.fromkeys(values["drafts"]) if name != sides.LOOKUP]
    if clash := {sides.PLAIN, sides.BASELINE, sides.DEPLOYED} & set(models):
        raise click.UsageError(f"write a folder called {min(clash)} as ./{min(clash)}")
    trial: Trial | None = None
    ending: Exception | None = None
    try:
        with ExitStack() as stack:
            url = values["baseline_url"]
            baseline = url and Baseline(
                Server(url, values["baseline_token"]), values["baseline_model"]
            )
            display = _Display(stack)
            if address := values["address"]:
                compared = sides.of_deployment(
                    stack.enter_context(Client(address, credentials)), address
                )
            else:
                compared = sides.start_local(values, models, stack, display.log)
            compared.baseline = baseline
            trial = Trial(
                compared,
                samples,
                values["temperature"],
                values["max_tokens"],
                values["raw"],
                notes=notes,
            )
            display.begin(trial.steps(values["concurrency"]))
            trial.run(values["concurrency"], display.advance)
    except KeyboardInterrupt:
        ending = click.exceptions.Exit(_INTERRUPTED)
    except BaselineError as error:
        ending = click.ClickException(printable(f"--baseline-url: {error}"))
    except grpc.RpcError as error:
        ending = failure(error, values["address"] or "the services")

    if ending and not (trial and trial.alone):
        raise ending
    assert trial
    findings = _publish(trial, not ending, values)
    if ending:
        raise ending
    named = values["drafts"] or (sides.LOOKUP, sides.DEPLOYED)
    if (wanted := values["min_speedup"]) and not findings.passes(named, wanted):
        raise click.ClickException(f"no named candidate pays at --min-speedup {wanted:g}")
    return int(not findings.prompts or any(side.fault for side in findings.sides))
