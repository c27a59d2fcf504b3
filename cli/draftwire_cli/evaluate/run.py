"""Runs `draftwire evaluate`: starts the sides, shows progress, and publishes the findings."""

from __future__ import annotations

import json
import random
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import click
import grpc

from draftwire import Client, Credentials
from draftwire_cli.evaluate import logged, report, sides
from draftwire_cli.evaluate.baseline import Baseline, BaselineError, Server
from draftwire_cli.evaluate.display import Display, show
from draftwire_cli.evaluate.files import BUILT_IN, read_samples
from draftwire_cli.evaluate.findings import Findings
from draftwire_cli.evaluate.load import Goal, LoadPlan
from draftwire_cli.evaluate.load_trial import LoadTrial
from draftwire_cli.evaluate.local import start_local
from draftwire_cli.evaluate.records import SAMPLING_NAMES, EmptyRecordError, PromptsError
from draftwire_cli.evaluate.samples import Sample
from draftwire_cli.evaluate.trial import Trial
from draftwire_cli.evaluate.verdicts import conclude
from draftwire_cli.generate import failure
from draftwire_cli.terminal import printable

# This is the shell's status for a process that SIGINT ended.
_INTERRUPTED = 130


def _with_logged_sampling(sample: Sample) -> Sample:
    not_replayed = sample.not_replayed.difference(logged.LOGGED_NAMES)
    return replace(sample, options=logged.logged_options(sample), not_replayed=not_replayed)


def _samples(values: Mapping[str, Any]) -> tuple[list[Sample], list[str], logged.ApiCheck | None]:
    """Returns the prompts to measure, notes about them, and whether our API takes them all."""
    path = values["prompts"] or BUILT_IN
    most = values["max_prompts"]
    notes = []
    gaps: list[EmptyRecordError] = []
    try:
        samples = read_samples(path, gaps.append)
        if values["logged_sampling"]:
            samples = list(map(_with_logged_sampling, samples))
    except PromptsError as error:
        raise click.ClickException(printable(f"{path}: {error}")) from None
    api_check = logged.check_against_api(samples)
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
    if not set(unused).isdisjoint(logged.LOGGED_NAMES):
        notes.append("To use the file's sampling settings, add --logged-sampling.")
    if values["logged_sampling"]:
        count = sum(bool(sample.options) for sample in samples)
        notes.append(f"{count} of {len(samples)} prompts had sampling settings of their own.")
    return samples, notes, api_check


def _load_plan(values: Mapping[str, Any]) -> LoadPlan | None:
    limits = values["goal_first_token"], values["goal_each_token"]
    goal = Goal(*limits) if any(limits) else None
    if not (goal or values["request_rate"]):
        return None
    return LoadPlan(values["request_rate"], goal, values["load_seconds"])


def _server(flag: str, url: str, token: str | None) -> Server:
    try:
        return Server(url, token)
    except BaselineError as error:
        raise click.UsageError(f"{flag}: {error}") from None


def _start_sides(
    values: Mapping[str, Any], credentials: Credentials, stack: ExitStack, display: Display
) -> sides.Sides:
    """Starts or connects to all that is compared. The baseline is asked first, as that is quick."""
    models = [name for name in dict.fromkeys(values["drafts"]) if name != sides.LOOKUP]
    if clash := {sides.PLAIN, sides.BASELINE, sides.DEPLOYED} & set(models):
        raise click.UsageError(f"write a folder called {min(clash)} as ./{min(clash)}")
    baseline = None
    if url := values["baseline_url"]:
        server = _server("--baseline-url", url, values["baseline_token"])
        baseline = Baseline(server, values["baseline_model"])
    if address := values["address"]:
        token = dict(credentials.metadata()).get("authorization", "").removeprefix("Bearer ")
        http = _server("--http-url", values["http_url"], token) if values["http_url"] else None
        compared = sides.of_deployment(
            stack.enter_context(Client(address, credentials)), address, http
        )
    else:
        compared = start_local(values, models, stack, display.log)
    compared.baseline = baseline
    return compared


def _publish(findings: Findings, trial: Trial, values: Mapping[str, Any]) -> None:
    show(findings)
    try:
        if values["json_path"]:
            values["json_path"].write_text(json.dumps(asdict(findings), indent=1) + "\n")
        values["html"].write_text(report.render(findings, trial), "utf-8")
    except OSError as error:
        raise click.ClickException(str(error)) from error
    click.echo(f"The report is in {values['html']}.")


def run(values: Mapping[str, Any], credentials: Credentials) -> int:
    """Runs the trial and returns the exit status. If it is cut short, it publishes what it has."""
    samples, notes, api_check = _samples(values)
    sampling = {name: values[name] for name in SAMPLING_NAMES if values[name] is not None}
    temperature = sampling.pop("temperature")
    levels = values["concurrency"]
    trial: Trial | None = None
    load_trial: LoadTrial | None = None
    ending: Exception | None = None
    try:
        with ExitStack() as stack:
            display = Display(stack)
            compared = _start_sides(values, credentials, stack, display)
            max_tokens = values["max_tokens"]
            trial = Trial(
                compared, samples, temperature, max_tokens, values["raw"], sampling, notes=notes
            )
            if plan := _load_plan(values):
                load_trial = LoadTrial(trial, plan)
            display.begin(trial.steps(levels) + (load_trial.steps if load_trial else 0))
            trial.run(levels, display.advance)
            if load_trial:
                load_trial.run(display.advance)
    except KeyboardInterrupt:
        ending = click.exceptions.Exit(_INTERRUPTED)
    except BaselineError as error:
        ending = click.ClickException(
            printable(f"{error}" if trial else f"--baseline-url: {error}")
        )
    except grpc.RpcError as error:
        ending = failure(error, values["address"] or "the services")

    if ending and not (trial and trial.alone):
        raise ending
    assert trial
    findings = conclude(trial, not ending, load_trial, api_check)
    _publish(findings, trial, values)
    if ending:
        raise ending
    candidates = (*values["drafts"], *map(sides.head_side, values["heads"]))
    named = candidates or (sides.LOOKUP, sides.DEPLOYED)
    if (wanted := values["min_speedup"]) and not findings.passes(named, wanted):
        raise click.ClickException(f"no named candidate pays at --min-speedup {wanted:g}")
    return int(not findings.prompts or any(side.fault for side in findings.sides))
