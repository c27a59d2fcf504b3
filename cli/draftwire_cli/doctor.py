"""`draftwire doctor` and `draftwire build-extension`: check and build this host's fast paths.

torch is imported inside the commands, so that `--help` stays fast.
"""

from __future__ import annotations

import tempfile
from importlib import metadata
from typing import TYPE_CHECKING, Any

import click

from draftwire_cli import flags, process

if TYPE_CHECKING:
    import torch

    from draftwire_engine.runner import Runner

# The number of cached tokens behind each pass that is timed.
_CONTEXT = 1024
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


def _line(name: str, value: object) -> None:
    click.echo(f"  {name:<26}{value}")


def _show_host(device: torch.device) -> None:
    import torch

    from draftwire_accept.build import find_compiler
    from draftwire_accept.gpu import PLATFORM
    from draftwire_engine import devices

    click.echo("Host")
    _line("device", f"{device} ({devices.describe(device)})")
    _line("ROCm", torch.version.hip or "not in this build of torch")
    _line("CUDA", torch.version.cuda or "not in this build of torch")
    for package in ("torch", "transformers", "triton"):
        found = metadata.packages_distributions().get(package)
        _line(package, metadata.version(found[0]) if found else "not installed")
    if devices.is_gpu(device):
        _line("extension's compiler", find_compiler(PLATFORM) or "not found")


def _load(name: str | None, revision: str | None, device: torch.device, dtype: str) -> Runner:
    """Loads the named model, or else a small random Llama, which runs the start-up checks."""
    from transformers import LlamaConfig, LlamaForCausalLM

    from draftwire_engine.cache.blocks import blocks_for
    from draftwire_engine.loading.checkpoint import Checkpoint
    from draftwire_engine.loading.loader import load_model
    from draftwire_engine.runner import Runner

    with tempfile.TemporaryDirectory() as folder:
        if name is None:
            small: Any = LlamaForCausalLM(LlamaConfig(**_SMALL_LLAMA))
            small.bfloat16().save_pretrained(folder)
        model = load_model(Checkpoint.find(name or folder, revision), device, dtype)
    blocks = blocks_for(2 * _CONTEXT)
    return Runner(model, blocks * model.cache_spec.block_bytes, blocks)


def _show_checks(runner: Runner) -> None:
    runtime = runner.runtime_info()
    click.echo(
        "Checks against the references "
        f"({runtime.dtype}; {runtime.kernels}, {runtime.acceptance_backend})"
    )
    passed = click.style("passed", "green")
    off = click.style("OFF", "red", bold=True)
    for name, is_on in runner.fast_paths.items():
        _line(name, passed if is_on else off)


def _show_timings(runner: Runner) -> None:
    from draftwire_engine import devices, diagnostics

    device = runner.model.device
    click.echo(
        f"Timings ({_CONTEXT} tokens of context; acceptance of {diagnostics.REQUESTS} requests, "
        f"{diagnostics.ROWS} rows and {diagnostics.VOCAB_SIZE} tokens, with top-p)"
    )
    jobs = diagnostics.pass_jobs(runner, _CONTEXT)
    jobs |= diagnostics.attention_jobs(runner, _CONTEXT)
    jobs |= diagnostics.acceptance_jobs(runner.backend, device)
    repeats = _GPU_REPEATS if devices.is_gpu(device) else 1
    for name, seconds in diagnostics.median_seconds(jobs, device, repeats).items():
        _line(name, f"{1e3 * seconds:.3f} ms")


@click.command()
@flags.target_model()
@flags.device
@flags.dtype
def doctor(target_model: str | None, target_revision: str | None, device: str, dtype: str) -> None:
    """Run the services' start-up checks, and time the kernels.

    Without --target-model it uses a small random Llama. The status is 1 if a fast path is off.
    """
    process.prepare("warning")
    from draftwire_engine import devices

    chosen = devices.choose_device(device)
    devices.claim(chosen, None)
    _show_host(chosen)
    runner = _load(target_model, target_revision, chosen, dtype)
    _show_checks(runner)
    _show_timings(runner)
    if not all(runner.fast_paths.values()):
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
