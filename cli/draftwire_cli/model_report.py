"""`draftwire doctor MODEL`: whether a model is served, on which fast paths, and in how much memory.

It reads the configuration and no weights, so it needs neither the download nor the device.
"""

from __future__ import annotations

from collections.abc import Mapping

import click
import torch

from draftwire_cli.terminal import printable, show_line
from draftwire_engine import devices
from draftwire_engine.cpu.library import load_kernels
from draftwire_engine.errors import StartupError
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.loading.estimate import Estimator, Memory
from draftwire_engine.loading.loader import check_placement
from draftwire_engine.loading.sharding import unsupported_sharding_reason
from draftwire_engine.loading.support import UnsupportedModelError, context_length
from draftwire_engine.quantization import formats

_CPU = torch.device("cpu")
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB")


def _size(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{count / 1024**power:.4g} {_UNITS[power]}"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def show_model(checkpoint: Checkpoint, device_name: str, dtype_name: str, ranks: int) -> None:
    """Prints the report, for both kinds of device unless one is named. Raises if it is not served."""
    config = checkpoint.config
    device = None if device_name == "auto" else devices.choose_device(device_name)
    if device:
        check_placement(checkpoint, device, ranks)
    elif reason := unsupported_sharding_reason(config, ranks):
        raise UnsupportedModelError(checkpoint.name, config, reason)
    context = context_length(config)
    estimator = Estimator(checkpoint, context, ranks)

    served = "is served for text" if checkpoint.is_multimodal else "is served"
    click.echo(f"{printable(checkpoint.name)} ({config.model_type}) {served}")
    show_line("parameters", f"{estimator.parameters:,}")
    show_line("stored as", estimator.weight_format or _name(estimator.stored_dtype))
    show_line("context", f"{context:,} tokens")
    try:
        checkpoint.tokenizer()
    except StartupError as error:
        show_line("but to start it needs", f"a tokenizer: {printable(str(error))}")
    dtype = None if dtype_name == "auto" else getattr(torch, dtype_name)
    each = f", for each of {ranks} ranks" if ranks > 1 else ""

    if device is None or devices.is_gpu(device):
        gpu_dtype = dtype or estimator.stored_dtype
        needs = " with FP8 arithmetic" if formats.is_fp8(config) else ""
        click.echo(f"On a GPU{needs} ({_name(gpu_dtype)}){each}")
        _show_device(estimator.gpu_fast_paths(), estimator.gpu_memory(gpu_dtype))

    if device is None or not devices.is_gpu(device):
        cpu_dtype = dtype or torch.float32
        click.echo(f"On this CPU ({_name(cpu_dtype)}){each}")
        if reason := formats.unsupported_device_reason(config, _CPU):
            show_line("not served", reason)
        else:
            kernels = load_kernels() if cpu_dtype == torch.float32 and ranks == 1 else None
            _show_device(
                estimator.cpu_fast_paths(kernels), estimator.cpu_memory(cpu_dtype, kernels)
            )
    click.echo(
        "This is an estimate from config.json. --target-model loads the weights, and checks them."
    )


def _show_device(fast_paths: Mapping[str, bool], memory: Memory) -> None:
    show_line("fast paths", ", ".join(name for name in fast_paths if fast_paths[name]) or "none")
    if missing := [name for name in fast_paths if not fast_paths[name]]:
        show_line("not for this model", ", ".join(missing))
    show_line("weights", _size(memory.weights))
    show_line("cache for each token", _size(memory.per_token))
    show_line("and for each request", _size(memory.per_request))
    show_line("cache at full context", _size(memory.longest_request))
