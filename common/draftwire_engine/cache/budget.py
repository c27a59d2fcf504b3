"""How much of a GPU's memory is left for the cache."""

from __future__ import annotations

import torch

from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache.blocks import blocks_for
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.errors import StartupError
from draftwire_engine.model import Model

_UNTRACKED_BYTES = 1 << 30  # the runtime, kernels' code and RCCL, which torch does not count


def cache_bytes(fraction: float, total: int, free: int, held: int, pass_bytes: int) -> int:
    """`fraction` of `total` is for this process. It holds `held`, and others may have taken more."""
    # A second pass's worth is for the graphs' pool and for acceptance.
    spare = min(int(fraction * total) - held - _UNTRACKED_BYTES, free) - 2 * pass_bytes
    if spare <= 0:
        gib = [f"{size / 2**30:.1f}" for size in (total, held, 2 * pass_bytes, free)]
        raise StartupError(
            f"--memory-fraction {fraction:g} of {gib[0]} GiB leaves no cache: the weights take {gib[1]} "
            f"GiB, passes {gib[2]}, and {gib[3]} is free"
        )
    return spare


@torch.no_grad()
def measure_cache_bytes(model: Model, fraction: float, max_rows: int) -> int:
    """Runs the largest pass once, to see what it needs."""
    device, length = model.device, min(max_rows, model.context_length)
    cache = KVCache(model.cache_shape, blocks_for(length), device)
    segment = Segment(range(cache.block_count), 0, [0] * length, (), range(length))
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    try:
        model.forward(cache, Batch([segment] * -(-max_rows // length)))
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"a pass of --max-batch-rows {max_rows} does not fit: {error}"
        ) from error
    pass_bytes = torch.cuda.max_memory_allocated(device) - before
    del cache
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return cache_bytes(fraction, total, free, torch.cuda.memory_reserved(device), pass_bytes)
