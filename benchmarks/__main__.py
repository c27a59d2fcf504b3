"""Runs the cases, prints their figures, and fails if any output differed."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import click

from draftwire_cli import process
from draftwire_cli.evaluate.files import read_samples
from draftwire_cli.evaluate.samples import PromptsError
from draftwire_cli.flags import DEFAULT_DRAFT, DEFAULT_TARGET

process.prepare("warning")

from benchmarks.cases import CASES  # noqa: E402  imports torch, which reads the environment
from benchmarks.llama_cpp import LlamaCpp  # noqa: E402
from benchmarks.rig import Rig  # noqa: E402

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--prompts", type=_FILE, required=True, help="As for `draftwire evaluate`.")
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
    "--json",
    "json_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Figures are added to it.",
)
def main(
    cases: tuple[str, ...],
    prompts: Path,
    target_model: str,
    draft_model: str,
    llama_cpp: tuple[Path, Path, Path] | None,
    json_path: Path | None,
) -> None:
    """Measures CASES, or all of them. Run nothing else meanwhile."""
    try:
        questions = [sample.text for sample in read_samples(prompts)]
    except PromptsError as error:
        raise click.BadParameter(str(error), param_hint="--prompts") from error
    rig = Rig(target_model, draft_model, questions, LlamaCpp(*llama_cpp) if llama_cpp else None)
    results = json.loads(json_path.read_text()) if json_path and json_path.exists() else {}
    all_equal = True
    for case in cases or CASES:
        print(f"\n{case}: {CASES[case].__doc__}", flush=True)
        figures = results[case] = CASES[case](rig)
        for name, value in figures.items():
            print(f"  {name:<60}{value if isinstance(value, bool) else f'{value:.3f}'}", flush=True)
        all_equal &= not any(value is False for value in figures.values())
        if json_path:
            json_path.write_text(json.dumps(results, indent=1) + "\n")
    sys.exit(0 if all_equal else "An output differed.")


main()
