"""`doctor`'s check of tensor parallelism. Run as a module, it is one of the ranks.

The ranks are processes of their own, because RCCL exits or hangs when a host does not suit it.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from draftwire_cli.process import RANK_ENVIRONMENT
from draftwire_engine.errors import StartupError

# The ranks may have to compile the Triton kernels.
_TIMEOUT_SECONDS = 300.0
_POLL_SECONDS = 0.1
# An error quotes this many of a rank's last lines.
_QUOTED_LINES = 8
# A decoding step of a 70B model reduces this many values in each half of a layer.
_REDUCED_VALUES = 8192
_REPEATS = 21


class RankReport(NamedTuple):
    """What rank 0 found."""

    fast_paths: dict[str, bool]
    all_reduce_seconds: float


def check_ranks(model: str, device: str, ranks: int) -> RankReport:
    """Shards `model` over `ranks` devices and checks it, or raises `StartupError` with the reason."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes = []
        for rank in range(ranks):
            arguments = [model, device, str(rank), str(ranks), str(folder)]
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *arguments],
                env=RANK_ENVIRONMENT | dict(os.environ),
                stdout=stack.enter_context((folder / f"{rank}.log").open("wb")),
                stderr=subprocess.STDOUT,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        if problem := _wait(processes):
            rank, what = problem
            lines = (folder / f"{rank}.log").read_text(errors="replace").splitlines()
            raise StartupError("\n".join([f"rank {rank} {what}:", *lines[-_QUOTED_LINES:]]))
        # Any warning says why a fast path is off.
        sys.stderr.write((folder / "0.log").read_text(errors="replace"))
        return RankReport(*json.loads((folder / "report.json").read_text()))


def _wait(processes: list[subprocess.Popen[bytes]]) -> tuple[int, str] | None:
    """Returns None when all have succeeded, or else the rank at fault and what it did."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while True:
        statuses = [process.poll() for process in processes]
        for rank, status in enumerate(statuses):
            if status:
                return rank, f"exited with status {status}"
        if None not in statuses:
            return None
        if time.monotonic() > deadline:
            return statuses.index(None), f"did not finish within {_TIMEOUT_SECONDS:g} s"
        time.sleep(_POLL_SECONDS)


def _be_a_rank(name: str, device_name: str, rank: int, ranks: int, folder: Path) -> None:
    import torch

    from draftwire_engine import devices, diagnostics, distributed
    from draftwire_engine.loading.checkpoint import Checkpoint
    from draftwire_engine.loading.loader import load_model

    device = devices.rank_devices(device_name, ranks)[rank]
    devices.claim(device, None, ranks)
    distributed.join(str(folder / "ranks"), rank, ranks, device)
    runner = diagnostics.small_runner(load_model(Checkpoint.find(name), device))
    values = torch.zeros(_REDUCED_VALUES, dtype=runner.model.dtype, device=device)
    jobs = {"all-reduce": lambda: torch.distributed.all_reduce(values)}
    seconds = diagnostics.median_seconds(jobs, device, _REPEATS)["all-reduce"]
    if rank == 0:
        (folder / "report.json").write_text(json.dumps(RankReport(runner.fast_paths, seconds)))
    torch.distributed.barrier()


if __name__ == "__main__":
    _be_a_rank(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), Path(sys.argv[5]))
    # With graphs that hold collectives, RCCL's own shutdown can wait for ever.
    os._exit(0)
