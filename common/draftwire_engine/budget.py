"""Works out how much of a GPU's memory is left for the KV cache."""

from __future__ import annotations

import torch

from draftwire_engine.batch import Batch, synthetic_segment
from draftwire_engine.cache.blocks import blocks_for
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.errors import StartupError
from draftwire_engine.model import Model

# Room for the GPU runtime, the kernels' code and RCCL, none of which torch counts.
_UNTRACKED_BYTES = 1 << 30


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f}"


def cache_bytes(fraction: float, total: int, free: int, held: int, pass_bytes: int) -> int:
    """Returns the bytes that the cache may take, if this process may use `fraction` of `total`.

    The process already holds `held`, and a pass needs `pass_bytes`. Other processes may have left
    less `free` than the fraction allows.
    """
    # A second pass's worth is for the graphs' memory pool and for acceptance.
    working_bytes = 2 * pass_bytes
    spare = min(int(fraction * total) - held - _UNTRACKED_BYTES, free) - working_bytes
    if spare <= 0:
        raise StartupError(
            f"--memory-fraction {fraction:g} of {_gib(total)} GiB leaves no cache: the weights take "
            f"{_gib(held)} GiB, passes {_gib(working_bytes)}, and {_gib(free)} is free"
        )
    return spare


@torch.no_grad()
def measure_cache_bytes(model: Model, fraction: float, max_rows: int) -> int:
    """Runs the largest pass once to measure its memory, and returns what is left for the cache."""
    device = model.device
    length = min(max_rows, model.context_length)
    cache = KVCache(model.cache_spec, blocks_for(length), device)
    segment = synthetic_segment(length, model.vocab_size)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    try:
        model.forward(cache, Batch.of([segment] * -(-max_rows // length)))
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"a pass of --max-batch-rows {max_rows} does not fit: {error}"
        ) from error
    pass_bytes = torch.cuda.max_memory_allocated(device) - before
    del cache
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return cache_bytes(fraction, total, free, torch.cuda.memory_reserved(device), pass_bytes)
