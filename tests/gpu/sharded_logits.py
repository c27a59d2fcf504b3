"""Runs checkpoints on several gloo ranks: `python -m tests.gpu.sharded_logits RANKS OUT FOLDER...`

Each rank saves what it computed and held. The ranks are forked, so that torch is imported only once.
"""

import multiprocessing
import sys
from multiprocessing.connection import wait
from pathlib import Path

import torch

from draftwire_engine import distributed
from tests.engine.test_models import load, paged_logits


def local_weights(module):
    return sum(getattr(tensor, "_local_tensor", tensor).numel() for tensor in module.parameters())


def run_rank(rank, ranks, out, folders):
    torch.set_num_threads(1)
    distributed.join(str(out / "ranks"), rank, ranks, torch.device("cpu"))
    results = {}
    for folder in folders:
        model = load(folder)
        results[folder] = {
            "logits": paged_logits(model),
            "key_heads": [layer.num_kv_heads for layer in model.cache_spec.layers.values()],
            "weights": local_weights(model.forward.module),
        }
    torch.save(results, out / f"{rank}.pt")


def fork_ranks(run, ranks, *arguments):
    """Calls `run(rank, ranks, *arguments)` in a process for each rank. Says whether any failed."""
    fork = multiprocessing.get_context("fork")
    processes = [
        fork.Process(target=run, args=(rank, ranks, *arguments), daemon=True)
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    # If one rank fails, the others would wait for it. They end with this process.
    while running := [process for process in processes if process.exitcode is None]:
        wait([process.sentinel for process in running])
        if any(process.exitcode for process in processes):
            break
    return any(process.exitcode != 0 for process in processes)


if __name__ == "__main__":
    sys.exit(fork_ranks(run_rank, int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
