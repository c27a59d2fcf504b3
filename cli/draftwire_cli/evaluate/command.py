"""The flags of `draftwire evaluate`, and the checks of how they combine."""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from draftwire_cli import flags
from draftwire_cli.evaluate.records import SAMPLING_NAMES
from draftwire_cli.generate import take_credentials

# No rate, goal or duration is larger. It keeps a run's list of arrivals small.
_LARGEST_NUMBER = 3600
_PENALTY = click.FloatRange(-2, 2)
_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)
# The flags that apply with --address. The others configure services that we start ourselves.
_WITH_A_DEPLOYMENT = {
    "address",
    "baseline_model",
    "baseline_token",
    "baseline_url",
    "concurrency",
    "goal_each_token",
    "goal_first_token",
    "html",
    "http_url",
    "json_path",
    "load_seconds",
    "logged_sampling",
    "max_prompts",
    "max_tokens",
    "min_speedup",
    "prompts",
    "raw",
    "request_rate",
    *SAMPLING_NAMES,
}


def _levels(text: str) -> list[int]:
    """Parses --concurrency. One stream is always measured, so it is left out."""
    levels = sorted({int(level) for level in text.split(",")})
    if not 1 <= levels[0] <= levels[-1] <= 256:
        raise ValueError("each must be from 1 to 256")
    return [level for level in levels if level > 1]


def _positive(text: str | float) -> float:
    if not 0 < float(text) <= _LARGEST_NUMBER:
        raise ValueError(f"{text!r} is not above 0 and at most {_LARGEST_NUMBER}")
    return float(text)


def _check_flags(context: click.Context, values: dict[str, Any], access: set[str]) -> None:
    """Refuses flags that would have no effect, and outputs that cannot be written."""
    given = {
        name for name in values if context.get_parameter_source(name) == ParameterSource.COMMANDLINE
    }
    if bool(values["address"]) == bool(values["target_model"]):
        raise click.UsageError("give --target-model, or the --address of a deployment")
    misplaced = given - _WITH_A_DEPLOYMENT - access if values["address"] else given & access
    if not values["baseline_url"]:
        misplaced |= given & {"baseline_model", "baseline_token", "http_url"}
    if not values["address"]:
        misplaced |= given & {"http_url"}
    if not any(values[name] for name in ("request_rate", "goal_first_token", "goal_each_token")):
        misplaced |= given & {"load_seconds"}
    if not values["prompts"]:
        misplaced |= given & {"logged_sampling"}
    if len(values["heads"]) > 1:
        misplaced |= given & {"draft_head_revision", "draft_head_taps"}
    for option in context.command.params:
        if option.name in misplaced:
            raise click.UsageError(f"{option.opts[0]} does not apply with the other flags given")
    outputs = [path.resolve() for path in (values["json_path"], values["html"]) if path]
    for path in outputs:
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise click.UsageError(f"{path} cannot be written")
        if outputs.count(path) > 1 or (values["prompts"] and path == values["prompts"].resolve()):
            raise click.UsageError(f"{path} is named twice")


@click.command()
@flags.target_model()
@flags.flag(
    "--draft-model",
    "drafts",
    metavar="MODEL",
    multiple=True,
    help='A candidate. Repeat for more. The lookup alone, called "lookup", is always measured.',
)
@flags.flag(
    "--draft-head",
    "heads",
    metavar="HEAD",
    multiple=True,
    help="A candidate head, or mtp. Repeat for more. Each loads another copy of the target.",
)
@flags.addresses_flag("--address", None, "Measure this running draft service instead.")
@flags.flag(
    "--prompts",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Text, JSON Lines, JSON, CSV or TSV. Unset: 12 prompts of our own.",
)
@flags.flag(
    "--max-prompts", type=click.IntRange(min=1), default=48, help="Of more, a random sample."
)
@flags.flag("--raw", is_flag=True, help="Continue each prompt as text, without the chat template.")
@flags.flag("--temperature", type=click.FloatRange(0, 100), default=0.0, help="For every side.")
@flags.flag("--top-p", type=click.FloatRange(0, 1, min_open=True), help="Unset: off.")
@flags.flag("--top-k", type=click.IntRange(min=1), help="Unset: off.")
@flags.flag("--min-p", type=click.FloatRange(0, 1), help="Unset: off.")
@flags.flag("--repetition-penalty", type=_positive, metavar="NUMBER", help="Unset: off.")
@flags.flag("--presence-penalty", type=_PENALTY, help="Unset: off.")
@flags.flag("--frequency-penalty", type=_PENALTY, help="Unset: off.")
@flags.flag(
    "--logged-sampling",
    is_flag=True,
    help="Use each logged request's own sampling settings and max_tokens, where it has them.",
)
@flags.flag("--max-tokens", type=click.IntRange(min=2), default=64, help="The longest reply.")
@flags.flag(
    "--concurrency", type=_levels, metavar="N[,...]", default="1,4,16", help="Streams at once."
)
@flags.flag(
    "--request-rate",
    type=_positive,
    metavar="PER_SECOND",
    help="Also time each side while requests arrive at this rate.",
)
@flags.flag(
    "--goal-first-token",
    type=_positive,
    metavar="SECONDS",
    help="Find the highest rate at which 90% of requests have their first token within this.",
)
@flags.flag(
    "--goal-each-token",
    type=_positive,
    metavar="SECONDS",
    help="The same, for a request's mean wait for each later token.",
)
@flags.flag(
    "--load-seconds",
    type=_positive,
    metavar="SECONDS",
    default=30.0,
    help="For how long requests arrive at each rate. At least 20 are sent.",
)
@flags.flag("--baseline-url", metavar="URL", help="Add this OpenAI-compatible server to the run.")
@flags.flag(
    "--baseline-model", metavar="NAME", help="Its model. Unset: the only one that it lists."
)
@flags.flag("--baseline-token", help="Its API key.")
@flags.flag(
    "--http-url", metavar="URL", help="The deployment's OpenAI API, to time it as the baseline is."
)
@flags.flag("--json", "json_path", type=_OUTPUT, help="Write the figures here.")
@flags.flag("--html", type=_OUTPUT, default="draftwire-report.html", help="Write the report here.")
@flags.flag(
    "--min-speedup",
    type=click.FloatRange(min=0, min_open=True),
    help="Exit with status 1 unless a named candidate is this many times as fast as plain decoding.",
)
@flags.target_tuning
@flags.head_tuning
@flags.draft_tuning
@flags.loading
@flags.chat_templates
@flags.credentials("", "the deployment")
@click.pass_context
def evaluate(context: click.Context, /, **values: Any) -> None:
    """Measure whether a draft pays on your prompts. Ctrl-C keeps the results so far."""
    rest = dict(values)
    credentials = take_credentials(rest)
    _check_flags(context, values, values.keys() - rest.keys())
    from draftwire_cli.evaluate.run import run

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(run(rest, credentials))
