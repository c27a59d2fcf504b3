"""Has PyTorch's TunableOp choose the fastest BLAS algorithm for each product of a decoding pass.

ROCm's libraries have hundreds of algorithms, and their default for a few rows is often far from the
best. The choices are kept in a file, so only the first start with a model pays for the search.
"""

from __future__ import annotations

import hashlib
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from draftwire_engine import devices, distributed
from draftwire_engine.batch import Batch, synthetic_segment
from draftwire_engine.cache.blocks import blocks_for
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.fast_paths import FastPaths, check_fast_path
from draftwire_engine.model import Model
from draftwire_engine.probe import Probe

logger = logging.getLogger(__name__)

# Above this many rows, products are bound by arithmetic, for which the defaults are made.
MAX_TUNED_ROWS = 64
# No further size is begun after this long, so that a start stays within its probes' patience.
_BUDGET_SECONDS = 120.0
# Each algorithm gets this many trials, or as many as fit in the milliseconds.
_TRIALS = 10
_TRIAL_MILLISECONDS = 3
# Trials rotate through this many MiB of copies, so that no weight stays in MI300's cache of 256.
_ROTATING_MIB = 512


def _results_file(module: Any, device: torch.device) -> Path:
    """Returns a file for this model's shapes on this software, in Triton's cache."""
    import triton

    shapes = {(tuple(weight.shape), str(weight.dtype)) for weight in module.parameters()}
    key = repr((sorted(shapes), distributed.size(), torch.__version__, devices.describe(device)))
    name = f"{module.config.model_type}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.csv"
    return Path(triton.knobs.cache.dir, "tunableop", name)


def tune_products(
    model: Model,
    module: Any,
    probe: Probe,
    tunable: Any,
    sizes: Sequence[int],
    fast_paths: FastPaths,
) -> None:
    """Tunes passes of those `sizes` that have few rows. `tunable` is `torch.cuda.tunable`.

    Call it before the cache takes the free memory, which the trials need.
    """
    tunable.enable(True)
    if not tunable.is_enabled():
        logger.info("Products are not tuned, because PYTORCH_TUNABLEOP_ENABLED is 0.")
        return

    def search() -> None:
        path = _results_file(module, model.device)
        path.parent.mkdir(parents=True, exist_ok=True)
        tunable.set_filename(str(path), insert_device_ordinal=True)
        tunable.set_max_tuning_iterations(_TRIALS)
        tunable.set_max_tuning_duration(_TRIAL_MILLISECONDS)
        tunable.set_rotating_buffer_size(_ROTATING_MIB)
        logger.info("Tuning products, unless their choices are already in %s.", path.parent)
        most_rows = min(MAX_TUNED_ROWS, model.context_length)
        _tune_passes(model, probe, tunable, [rows for rows in sizes if rows <= most_rows])

    passed = check_fast_path(
        fast_paths,
        "tuning",
        search,
        fallback="Products use the library's default algorithms",
        advice="PYTORCH_TUNABLEOP_ENABLED=0 leaves it out",
    )
    # A size that has not been tuned must never start a search in the middle of serving.
    tunable.tuning_enable(False)
    tunable.enable(passed)
    torch.cuda.empty_cache()


def _tune_passes(model: Model, probe: Probe, tunable: Any, sizes: Sequence[int]) -> None:
    """Runs a pass of each size with the default algorithms and then with a search, and compares them."""
    deadline = time.monotonic() + _BUDGET_SECONDS
    cache = KVCache(model.cache_spec, blocks_for(MAX_TUNED_ROWS), model.device)
    tunable.tuning_enable(True)
    for rows in sizes:
        if not distributed.all_reduce_min(time.monotonic() < deadline):
            logger.info("Products of %d rows and more will be tuned at the next start.", rows)
            return
        batch = Batch.of([synthetic_segment(rows, model.vocab_size)])
        tunable.enable(False)
        expected = model.forward(cache, batch)
        tunable.enable(True)
        probe.compare(model, model.forward(cache, batch), expected)
