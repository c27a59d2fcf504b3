"""The benchmark's command: it makes the models, starts the pair, measures it and writes a report."""

from __future__ import annotations

import json
import os
import platform
import signal
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

import click
import torch
from google.protobuf.json_format import MessageToDict

from benchmarks.gpu_pair.checkpoints import LLAMA_1B, LLAMA_8B, Language, Shape
from benchmarks.gpu_pair.measure import Limits, Row, Workload
from draftwire_accept import build, gpu
from draftwire_cli.pair import Pair, free_address, pair_configs
from draftwire_engine import devices

Report = dict[str, Any]

# The shares of one GPU for the verifier, and for the draft's cache. The draft's weights take the rest.
_VERIFIER_SHARE = 0.78
_DRAFT_CACHE_SHARE = 0.11
# A load is skipped unless the cache has room for each stream's prompt and this much output.
_OUTPUT_ROOM = 640
# Stopping the services and writing the report must fit in the time limit too.
_WIND_DOWN_SECONDS = 30
_WARM_UP_STREAMS = 4
_WARM_UP_SECONDS = 0.1


@dataclass(frozen=True)
class Scale:
    """The two models, and the lengths of the prompts that are measured with them."""

    target: Shape
    draft: Shape
    prompt_tokens: int
    long_prompts: tuple[int, ...]


SCALES = {
    "8b": Scale(LLAMA_8B, LLAMA_1B, prompt_tokens=256, long_prompts=(2048, 16_384)),
    "tiny": Scale(
        Shape(512, 1024, 4, num_attention_heads=8, num_key_value_heads=2, vocab_size=1024),
        Shape(256, 256, 1, num_attention_heads=4, num_key_value_heads=2, vocab_size=1024),
        prompt_tokens=32,
        long_prompts=(128,),
    ),
}


@dataclass(frozen=True)
class Settings:
    shape: str
    device: str
    draft_device: str | None
    acceptance: float
    streams: tuple[int, ...]
    seconds: float


class OutOfTime(BaseException):
    """It is no `Exception`, so that nothing which it interrupts can take it for its own failure."""


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def expire(*_: object) -> NoReturn:
        raise OutOfTime("the time is up; tuned kernels are cached, so a second run gets further")

    previous = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def _describe_host(device: torch.device) -> Report:
    return {
        "device": devices.describe(device),
        "cores": len(devices.allowed_cores()),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "rocm": torch.version.hip,
        "cuda": torch.version.cuda,
    }


def _build_extension(device: torch.device, log: list[str]) -> None:
    """Without the extension the services still run, and the report shows `acceptance` as off."""
    if devices.is_gpu(device) and not gpu.LIBRARY.exists():
        try:
            build.build(gpu.PLATFORM, architectures=[devices.architecture(device)])
        except build.BuildError as error:
            log.append(f"The extension was not built: {error}")


def _pair(settings: Settings, device: torch.device, folder: Path, log: list[str]) -> Pair:
    values: dict[str, Any] = {
        "target_model": str(folder / "target"),
        "draft_model": str(folder / "draft"),
        "device": str(device),
        "draft_device": settings.draft_device or str(device),
        "listen": free_address(),
        "max_running": max(*settings.streams, _WARM_UP_STREAMS),
        # The lookup would find a guess now and then, and so change the rate that was set.
        "lookup": False,
        "grace_period": 0,
    }
    if memory := devices.gpu_memory_bytes(device):
        values["memory_fraction"] = _VERIFIER_SHARE
        values["draft_cache_size"] = int(_DRAFT_CACHE_SHARE * memory)

    def keep(line: str) -> None:
        # Each of the thousands of requests ends with such a line.
        if "INFO draftwire_serving.telemetry.calls" not in line:
            log.append(line)
            click.echo(click.style(line, dim=True), err=True)

    return Pair(*pair_configs(values), on_log=keep)


def _add(report: Report, table: str, row: Row) -> None:
    report[table].append(row)
    figures = (
        f"{name} {value:.5g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in row.items()
        if not isinstance(value, dict)
    )
    click.echo(f"{table}: {', '.join(figures).replace('_', ' ')}")


def _measure(settings: Settings, workload: Workload, cache_tokens: int, report: Report) -> None:
    scale = SCALES[settings.shape]
    workload.decode(_WARM_UP_STREAMS, scale.prompt_tokens, _WARM_UP_SECONDS)
    for streams in settings.streams:
        if streams * (scale.prompt_tokens + _OUTPUT_ROOM) > cache_tokens:
            reason = f"the cache holds only {cache_tokens} tokens"
            _add(report, "skipped", {"streams": streams, "reason": reason})
            continue
        _add(report, "decoding", workload.decode(streams, scale.prompt_tokens, settings.seconds))
        _add(report, "prefill", workload.prefill(streams, scale.prompt_tokens))
    for prompt_tokens in scale.long_prompts:
        _add(report, "prefill", workload.prefill(1, prompt_tokens))


def run(settings: Settings, report: Report) -> None:
    """Fills `report` as it goes, so that a failure leaves all that was found before it."""
    scale = SCALES[settings.shape]
    device = devices.choose_device(settings.device)
    devices.claim(device, None)
    report["host"] = _describe_host(device)
    limits = Limits.of(device)
    report["limits"] = asdict(limits)
    torch.cuda.empty_cache()
    _build_extension(device, report["log"])

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        click.echo(f"Writing the random models to {folder}.", err=True)
        language = Language.random(scale.target.vocab_size, settings.acceptance)
        language.write_target(scale.target, folder / "target")
        language.write_draft(scale.draft, folder / "draft")
        started = time.monotonic()
        with _pair(settings, device, folder, report["log"]) as pair:
            pair.wait_ready()
            report["start_up_seconds"] = time.monotonic() - started
            info = pair.verifier.model_info()
            report["verifier"] = MessageToDict(info.runtime, preserving_proto_field_name=True)
            # These name the host's cores and GPUs.
            report["verifier"].pop("processors", None)
            workload = Workload(pair, language, scale.target, limits)
            _measure(settings, workload, info.cache_tokens, report)


@click.command("python -m benchmarks.gpu_pair", context_settings={"show_default": True})
@click.option("--shape", type=click.Choice(list(SCALES)), default="8b", help="8b has a 1B draft.")
@click.option("--device", default="cuda", help="The target's device.")
@click.option("--draft-device", help="The draft's device. Unset: the target's.")
@click.option(
    "--acceptance",
    type=click.FloatRange(0.2, 0.95),
    default=0.77,
    help="How often the draft's first guess is right.",
)
@click.option(
    "--streams",
    type=click.IntRange(1, 1024),
    multiple=True,
    default=(1, 16, 64, 256),
    help="A load to measure. Repeat it for more.",
)
@click.option(
    "--seconds", type=click.FloatRange(0.1, 10), default=3.0, help="The length of a measurement."
)
@click.option(
    "--minutes", type=click.FloatRange(min=1), default=10.0, help="Stop and report by this time."
)
@click.option(
    "--output",
    type=click.File("w", lazy=False),
    default="draftwire-gpu-report.json",
    help="Where to write the report.",
)
def main(minutes: float, output: Any, **values: Any) -> None:
    """Benchmark both services on a GPU, with random weights and no network.

    The 8b shape needs 19 GB in the temporary folder, which TMPDIR chooses. The report is written
    even if the run fails, and then has the services' logs and the error.
    """
    os.environ["HF_HUB_OFFLINE"] = "1"
    settings = Settings(**values)
    report: Report = {"settings": asdict(settings), "decoding": [], "prefill": [], "skipped": []}
    report["log"] = []
    try:
        with _time_limit(60 * minutes - _WIND_DOWN_SECONDS):
            run(settings, report)
        if not all(row["replies_are_right"] for row in report["decoding"]):
            report["error"] = "a reply was not the target's"
    except (Exception, BaseExceptionGroup, KeyboardInterrupt, OutOfTime) as error:
        report["error"] = str(error) or type(error).__name__
        report["traceback"] = traceback.format_exc().splitlines()
    json.dump(report, output, indent=2)
    click.echo(f"The report is in {output.name}.")
    if "error" in report:
        raise click.ClickException(report["error"])
