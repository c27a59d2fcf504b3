"""Runs the cases, prints their figures, and fails if any output differed."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import click
from click.core import ParameterSource

from draftwire_cli import process
from draftwire_cli.evaluate.files import read_samples
from draftwire_cli.evaluate.records import PromptsError
from draftwire_cli.flags import DEFAULT_DRAFT, DEFAULT_TARGET

process.prepare("warning")

from benchmarks.cases import CASES, SIMULATED_CASES, SYNTHETIC_CASES  # noqa: E402  torch reads the environment
from benchmarks.llama_cpp import LlamaCpp  # noqa: E402
from benchmarks.rig import Rig  # noqa: E402
from benchmarks.simulated import TARGETS, Simulation  # noqa: E402

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
_REAL_MODEL_CASES = CASES.keys() - SYNTHETIC_CASES
_PROMPTED_CASES = _REAL_MODEL_CASES - {"start-up"}
_CASES_OF_OPTION = {
    "prompts": _PROMPTED_CASES,
    "target_model": _REAL_MODEL_CASES,
    "draft_model": _REAL_MODEL_CASES,
    "other_checkout": {"checkouts", "start-up"},
    "llama_cpp": {"one-stream"},
    "vllm": {"http"},
    "repeats": {*SYNTHETIC_CASES, "start-up"},
    "device": {"simulated"},
    "streams": SIMULATED_CASES,
    "seconds": SIMULATED_CASES,
    "repeated_share": {"head-and-lookup"},
    "sampling_options": {"simulated"},
}


def _refuse_unused_options(cases: list[str]) -> None:
    context = click.get_current_context()
    for name, readers in _CASES_OF_OPTION.items():
        is_given = context.get_parameter_source(name) is ParameterSource.COMMANDLINE
        if is_given and readers.isdisjoint(cases):
            flag = "--" + name.replace("_", "-")
            raise click.UsageError(f"{flag} applies only to {', '.join(sorted(readers))}")


def _read_questions(prompts: Path | None, cases: list[str]) -> list[str]:
    if _PROMPTED_CASES.isdisjoint(cases):
        return []
    if prompts is None:
        raise click.UsageError("these cases need --prompts")
    try:
        return [sample.text for sample in read_samples(prompts)]
    except PromptsError as error:
        raise click.BadParameter(str(error), param_hint="--prompts") from error


def _choose_cases(named: tuple[str, ...], other_checkout: Path | None) -> list[str]:
    """Returns the named cases, or all that can run. `checkouts` needs its option."""
    cases = list(named) or [case for case in CASES if other_checkout or case != "checkouts"]
    if "checkouts" in cases and not other_checkout:
        raise click.UsageError("the case checkouts needs --other-checkout")
    if other_checkout and not (other_checkout / "cli" / "draftwire_cli").is_dir():
        raise click.UsageError(f"{other_checkout} is not a checkout of Draftwire")
    return cases


@click.command()
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--prompts", type=_FILE, help="As for `draftwire evaluate`.")
@click.option("--target-model", default=DEFAULT_TARGET, show_default=True)
@click.option("--draft-model", default=DEFAULT_DRAFT, show_default=True)
@click.option(
    "--llama-cpp",
    type=_FILE,
    nargs=3,
    metavar="SERVER TARGET_GGUF DRAFT_GGUF",
    help="Adds it to one-stream.",
)
@click.option(
    "--other-checkout", type=_FOLDER, help="A built checkout, for checkouts and start-up."
)
@click.option("--vllm", type=_FILE, help="The vllm command of a CPU build. Adds it to http.")
@click.option(
    "--repeats",
    type=click.IntRange(min=1),
    default=Rig.repeats,
    show_default=True,
    help="The runs of each side, in the simulated cases, http and start-up.",
)
@click.option(
    "--device",
    type=click.Choice(list(TARGETS)),
    multiple=True,
    help="Simulate only a target of this size. May be repeated.",
)
@click.option(
    "--streams",
    type=click.IntRange(1, 512),
    multiple=True,
    help="Simulate only this many streams. May be repeated.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(min=0.1),
    default=Simulation.seconds,
    show_default=True,
    help="How long each simulated run is measured.",
)
@click.option(
    "--sampling-options",
    is_flag=True,
    help="Also simulate each side with penalties, top-p and logprobs on every stream.",
)
@click.option(
    "--repeated-share",
    type=click.FloatRange(0, 1),
    default=Simulation.repeated_share,
    show_default=True,
    help="The share of the text that repeats itself, in head-and-lookup.",
)
@click.option(
    "--json",
    "json_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Figures are added to it.",
)
def main(
    cases: tuple[str, ...],
    prompts: Path | None,
    target_model: str,
    draft_model: str,
    llama_cpp: tuple[Path, Path, Path] | None,
    other_checkout: Path | None,
    vllm: Path | None,
    repeats: int,
    device: tuple[str, ...],
    streams: tuple[int, ...],
    seconds: float,
    sampling_options: bool,
    repeated_share: float,
    json_path: Path | None,
) -> None:
    """Measures CASES, or all of them. Run nothing else meanwhile."""
    chosen = _choose_cases(cases, other_checkout)
    _refuse_unused_options(chosen)
    questions = _read_questions(prompts, chosen)
    rival = LlamaCpp(*llama_cpp) if llama_cpp else None
    simulation = Simulation(device, streams, seconds, sampling_options, repeated_share)
    rig = Rig(
        target_model, draft_model, questions, rival, other_checkout, vllm, simulation, repeats
    )
    results = json.loads(json_path.read_text()) if json_path and json_path.exists() else {}
    all_equal = True
    for case in chosen:
        print(f"\n{case}: {CASES[case].__doc__}", flush=True)
        figures = CASES[case](rig)
        results[case] = figures
        for name, value in figures.items():
            shown = value if isinstance(value, bool) else f"{value:.3f}"
            print(f"  {name:<68}{shown}", flush=True)
        all_equal &= not any(value is False for value in figures.values())
        if json_path:
            json_path.write_text(json.dumps(results, indent=1) + "\n")
    sys.exit(0 if all_equal else "An output differed.")


main()
