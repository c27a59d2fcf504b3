"""Chooses how many requests run at once, and how many rows a pass has, where no flag says."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from draftwire_serving.config import VerifierConfig


class _Limits(NamedTuple):
    max_running: int
    max_batch_rows: int


# These are vLLM's tiers. A GPU of 70 GiB or more, such as an H100 or an MI300X, has the cache for a
# large batch, and needs one to be busy.
_LARGE_GPU_BYTES = 70 << 30
_LARGE_GPU = _Limits(max_running=1024, max_batch_rows=8192)
_SMALL_GPU = _Limits(max_running=256, max_batch_rows=2048)


def with_batch_limits(config: VerifierConfig, gpu_bytes: int | None) -> VerifierConfig:
    """Returns `config` with both limits set. `gpu_bytes` is one GPU's memory, or None on a CPU."""
    if gpu_bytes is None:
        defaults = _Limits(config.or_default("max_running"), config.or_default("max_batch_rows"))
    else:
        defaults = _LARGE_GPU if gpu_bytes >= _LARGE_GPU_BYTES else _SMALL_GPU
    # Each running request needs a row, so a default gives way to the other limit's flag.
    rows = config.max_batch_rows or max(defaults.max_batch_rows, config.max_running or 0)
    running = config.max_running or min(defaults.max_running, rows)
    return replace(config, max_running=running, max_batch_rows=rows)
