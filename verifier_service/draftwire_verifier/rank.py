"""Loads one tensor-parallel rank of the target. Run as a module, it is a rank above 0."""

from __future__ import annotations

import logging
import os
import signal
import sys

import torch

from draftwire_engine import budget, devices, distributed
from draftwire_engine.cache.blocks import blocks_for
from draftwire_engine.cache.sizing import Load
from draftwire_engine.errors import StartupError
from draftwire_engine.heads.checkpoint import HeadCheckpoint, find_head
from draftwire_engine.heads.loader import load_head
from draftwire_engine.heads.runners import HeadRunner
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.loading.loader import load_model
from draftwire_engine.runner import Runner
from draftwire_engine.taps import Taps
from draftwire_serving.config import VerifierConfig
from draftwire_speculation.forest import MAX_NODES

# The default on a CPU, where the verifier shares the machine's memory with everything else.
_CPU_CACHE_BYTES = 2 << 30
# The start-up checks run passes of up to this many rows, whatever --max-batch-rows is.
_MIN_ROWS = 16


def find_checkpoint(config: VerifierConfig, revision: str | None) -> Checkpoint:
    """Finds or downloads the target's checkpoint, and applies --config-overrides to it."""
    checkpoint = Checkpoint.find(config.target_model, revision, **config.checkpoint_permissions)
    return checkpoint.overridden(config.config_overrides) if config.config_overrides else checkpoint


def find_draft_head(config: VerifierConfig, target: Checkpoint) -> HeadCheckpoint | None:
    """Finds or downloads --draft-head, and refuses one that does not fit the target."""
    if config.draft_head is None:
        return None
    taps = [int(tap) for tap in config.draft_head_taps.split(",")] if config.draft_head_taps else []
    return find_head(config.draft_head, target, config.draft_head_revision, taps)


def load_shard(
    config: VerifierConfig,
    checkpoint: Checkpoint,
    device: torch.device,
    head_checkpoint: HeadCheckpoint | None = None,
    rank: int = 0,
) -> tuple[Runner, HeadRunner | None]:
    """Loads this rank's part of the model, and allocates its KV cache.

    A draft head is loaded by rank 0 alone. All ranks record its taps, so that they run the same code.
    """
    max_rows = config.or_default("max_batch_rows")
    model = load_model(
        checkpoint,
        device,
        config.dtype,
        fuse=config.fuse,
        graphs=config.graphs,
        batch_invariant=config.batch_invariant,
        fp8_cache=config.kv_cache_dtype == "fp8",
        max_rows=max_rows,
        max_length=config.context_limit,
        taps=Taps(head_checkpoint.taps, max(max_rows, _MIN_ROWS)) if head_checkpoint else None,
    )
    head = load_head(head_checkpoint, model) if head_checkpoint and rank == 0 else None
    if config.cache_size is not None:
        cache_bytes = config.cache_size
    elif device.type == "cpu":
        cache_bytes = _CPU_CACHE_BYTES
    else:
        cache_bytes = budget.measure_cache_bytes(
            model, config.or_default("memory_fraction"), max_rows
        )
    load = Load(config.or_default("max_running"), max_rows)
    max_blocks = load.sequences * blocks_for(model.context_length + MAX_NODES)
    runner = Runner(model, cache_bytes, max_blocks, load, head.cache_spec if head else None)
    if head is None:
        return runner, None
    # The head is captured only if the target was.
    graphs = bool(runner.graph_sizes)
    return runner, head.runner(
        runner.cache.block_count, max(max_rows, _MIN_ROWS), runner.fast_paths, graphs=graphs
    )


def follow(rank: int) -> None:
    """Loads this rank's shard, then repeats each forward pass that rank 0 announces."""
    # Rank 0 still needs this rank while it drains its streams, and stops it afterwards.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    logging.basicConfig(format=f"%(levelname)s rank {rank}: %(message)s", level=logging.ERROR)
    messages = distributed.messages()
    config, revision, meeting_file = next(messages)
    device = devices.rank_devices(config.device, config.tensor_parallel)[rank]
    devices.claim(device, config.threads, config.tensor_parallel)
    distributed.join(meeting_file, rank, config.tensor_parallel, device)
    checkpoint = find_checkpoint(config, revision)
    runner, _ = load_shard(config, checkpoint, device, find_draft_head(config, checkpoint), rank)
    for moves, batch in messages:
        runner.step(moves, batch)


if __name__ == "__main__":
    try:
        follow(int(sys.argv[1]))
    except StartupError as error:
        logging.error("%s", error)
    except Exception:
        logging.exception("The rank failed.")
    # A normal exit could wait forever for a collective that the other ranks never join.
    os._exit(1)
