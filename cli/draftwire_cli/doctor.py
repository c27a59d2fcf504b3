"""`draftwire doctor` and `draftwire build-extension`: check and build this host's fast paths.

torch is imported inside the commands, so that `--help` stays fast.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from importlib import metadata
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from draftwire_cli import flags, process
from draftwire_cli.rank_check import check_ranks
from draftwire_cli.terminal import show_line
from draftwire_serving.config import ServiceConfig

if TYPE_CHECKING:
    import torch

    from draftwire_engine.runner import Runner

# A GPU's timings are short enough to take the median of several.
_GPU_REPEATS = 9
_SMALL_LLAMA: dict[str, Any] = {
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 8192,
}


def _show_host(device: torch.device) -> None:
    import torch

    from draftwire_accept.build import find_compiler
    from draftwire_accept.gpu import PLATFORM
    from draftwire_engine import devices

    click.echo("Host")
    show_line("device", f"{device} ({devices.describe(device)})")
    show_line("ROCm", torch.version.hip or "not in this build of torch")
    show_line("CUDA", torch.version.cuda or "not in this build of torch")
    for package in ("torch", "transformers", "triton"):
        found = metadata.packages_distributions().get(package)
        show_line(package, metadata.version(found[0]) if found else "not installed")
    if devices.is_gpu(device):
        show_line("extension's compiler", find_compiler(PLATFORM) or "not found")


@contextmanager
def _small_llama() -> Iterator[str]:
    """Yields the folder of a checkpoint with random weights."""
    from transformers import LlamaConfig, LlamaForCausalLM

    with tempfile.TemporaryDirectory() as folder:
        small: Any = LlamaForCausalLM(LlamaConfig(**_SMALL_LLAMA))
        small.bfloat16().save_pretrained(folder)
        yield folder


def _load(
    name: str | None,
    revision: str | None,
    device: torch.device,
    dtype: str,
    trust_remote_code: bool,
) -> Runner:
    """Loads the named model, or else a small random Llama, which runs the start-up checks."""
    from draftwire_engine.diagnostics import small_runner
    from draftwire_engine.loading.checkpoint import Checkpoint
    from draftwire_engine.loading.loader import load_model

    with nullcontext(name) if name else _small_llama() as source:
        checkpoint = Checkpoint.find(source, revision, trust_remote_code=trust_remote_code)
        return small_runner(load_model(checkpoint, device, dtype))


def _show_checks(runner: Runner) -> None:
    runtime = runner.runtime_info()
    click.echo(
        "Checks against the references "
        f"({runtime.dtype}; {runtime.kernels}, {runtime.acceptance_backend})"
    )
    _show_fast_paths(runner.fast_paths)


def _show_fast_paths(fast_paths: Mapping[str, bool]) -> None:
    passed = click.style("passed", "green")
    off = click.style("OFF", "red", bold=True)
    for name, is_on in fast_paths.items():
        show_line(name, passed if is_on else off)


def _show_timings(runner: Runner) -> None:
    from draftwire_engine import devices, diagnostics

    device = runner.model.device
    click.echo(
        f"Timings ({diagnostics.CONTEXT} tokens of context; acceptance of {diagnostics.REQUESTS} requests, "
        f"{diagnostics.ROWS} rows and {diagnostics.VOCAB_SIZE} tokens, with top-p)"
    )
    jobs = diagnostics.pass_jobs(runner, diagnostics.CONTEXT)
    jobs |= diagnostics.attention_jobs(runner, diagnostics.CONTEXT)
    jobs |= diagnostics.acceptance_jobs(runner.backend, device)
    repeats = _GPU_REPEATS if devices.is_gpu(device) else 1
    for name, seconds in diagnostics.median_seconds(jobs, device, repeats).items():
        show_line(name, f"{1e3 * seconds:.3f} ms")


def _show_ranks(device: torch.device, ranks: int) -> dict[str, bool]:
    """Checks tensor parallelism, and returns the fast paths that the ranks should have."""
    from draftwire_engine import devices

    devices.rank_devices(str(device), ranks)
    click.echo(f"Tensor parallelism ({ranks} ranks of a small random Llama)")
    with _small_llama() as folder:
        report = check_ranks(folder, str(device), ranks)
    # On a CPU, ranks always run on torch's own layers.
    fast_paths = report.fast_paths if devices.is_gpu(device) else {}
    _show_fast_paths({"sharded logits": True, **fast_paths})
    show_line("all-reduce", f"{1e3 * report.all_reduce_seconds:.3f} ms")
    return fast_paths


def _default_ranks(device: torch.device) -> int:
    import torch

    has_next_gpu = device.type == "cuda" and device.index + 1 < torch.cuda.device_count()
    return 2 if has_next_gpu else 1


@click.command()
@click.argument("model", required=False)
@flags.target_model()
@flags.device
@flags.dtype
@flags.flag(
    "--tensor-parallel",
    type=click.IntRange(min=1),
    help="With MODEL, the ranks to estimate for. Otherwise, also check this many ranks on a small "
    "model, which by default is two if there is a second GPU.",
)
@flags.of(ServiceConfig, "trust_remote_code")
def doctor(
    model: str | None,
    target_model: str | None,
    target_revision: str | None,
    device: str,
    dtype: str,
    tensor_parallel: int | None,
    trust_remote_code: bool,
) -> None:
    """Check this host's fast paths, or say whether MODEL is served.

    With MODEL, it reads only the configuration, and prints the fast paths and the memory that the
    model would have. The status is 1 if it is not served.

    Otherwise it runs the services' start-up checks and times the kernels, on --target-model or on
    a small random Llama. The status is 1 if a fast path is off.
    """
    process.prepare("warning")
    if model:
        source = click.get_current_context().get_parameter_source("target_model")
        if source is ParameterSource.COMMANDLINE:
            raise click.UsageError("give MODEL for an estimate, or --target-model to load it")
        from draftwire_cli.model_report import show_model
        from draftwire_engine.loading.checkpoint import Checkpoint

        checkpoint = Checkpoint.find(model, target_revision, trust_remote_code=trust_remote_code)
        show_model(checkpoint, device, dtype, tensor_parallel or 1)
        return
    from draftwire_engine import devices

    chosen = devices.choose_device(device)
    devices.claim(chosen, None)
    _show_host(chosen)
    runner = _load(target_model, target_revision, chosen, dtype, trust_remote_code)
    _show_checks(runner)
    _show_timings(runner)
    ranks = tensor_parallel or _default_ranks(chosen)
    sharded = _show_ranks(chosen, ranks) if ranks > 1 else {}
    if not all([*runner.fast_paths.values(), *sharded.values()]):
        raise click.ClickException("a fast path is off; the warnings above say why")


@click.command()
@flags.flag(
    "--arch",
    multiple=True,
    help="Such as gfx942 or sm_90. Repeat for more. Unset: this host's GPUs, else all of Instinct.",
)
def build_extension(arch: tuple[str, ...]) -> None:
    """Compile the GPU extension again, with hipcc or nvcc, as after a change of ROCm or GPU."""
    import torch

    from draftwire_accept.build import INSTINCT, BuildError, build
    from draftwire_engine.devices import architecture

    here = {architecture(torch.device("cuda", n)) for n in range(torch.cuda.device_count())}
    wanted = sorted(arch or here or INSTINCT)
    prefixes = {"hip": "gfx", "cuda": "sm_"}
    platforms = [
        platform
        for platform, prefix in prefixes.items()
        if all(name.startswith(prefix) for name in wanted)
    ]
    if not platforms:
        raise click.UsageError("every --arch must begin with gfx, or every one with sm_")
    try:
        click.echo(f"Built {build(platforms[0], architectures=wanted)} for {', '.join(wanted)}.")
    except BuildError as error:
        raise click.ClickException(str(error)) from error
