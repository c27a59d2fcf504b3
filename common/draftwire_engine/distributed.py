"""Tensor parallelism's processes. transformers shards the weights; this keeps the ranks in step.

Rank 0 is the service. It starts the others, and writes each pass to their standard input, so they
need no port, and end when it does.
"""

from __future__ import annotations

import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist

_LOAD_TIMEOUT = timedelta(hours=2)  # ranks wait for each other while weights load


class RankError(Exception):
    """The ranks are no longer in step, so the replica cannot go on."""


def size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def least(value: int) -> int:
    """Over all ranks, each of which must call it."""
    if size() == 1:
        return int(value)
    shared = torch.tensor([int(value)], device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(shared, dist.ReduceOp.MIN)
    return int(shared)


def retire_collectives() -> None:
    """Before a capture. RCCL's watchdog polls their events, which on HIP would end the capture."""
    if size() > 1:
        world: Any = dist.group.WORLD
        world._wait_for_pending_works()


def join(meeting_file: str, rank: int, ranks: int, device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    os.environ["LOCAL_RANK"] = str(device.index if on_gpu else rank)  # transformers' choice of GPU
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # all ranks are on this host
        os.environ.setdefault(variable, "lo")
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",  # on ROCm, that name means RCCL
        init_method=f"file://{meeting_file}",
        rank=rank,
        world_size=ranks,
        timeout=_LOAD_TIMEOUT,
        device_id=device if on_gpu else None,
    )


class Followers:
    """Ranks 1 and up. `on_exit` is called from another thread if one ends before it is told to."""

    def __init__(self, module: str, count: int, on_exit: Callable[[RankError], object]) -> None:
        self._folder, self._on_exit = tempfile.TemporaryDirectory(), on_exit
        self.meeting_file = f"{self._folder.name}/ranks"
        self._failure: str | None = None
        self.processes = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(rank)],
                stdin=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                process_group=0,  # Ctrl-C is for the service, which first finishes its streams
            )
            for rank in range(1, count + 1)
        ]
        for rank, process in enumerate(self.processes, start=1):
            threading.Thread(target=self._watch, args=(rank, process), daemon=True).start()

    def _watch(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        status = process.wait()
        if self._failure != "closed":
            self._failure = f"rank {rank} exited with status {status}"
            self._on_exit(RankError(self._failure))

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        for process in self.processes:
            assert process.stdin
            process.stdin.write(data)
            process.stdin.flush()

    @contextmanager
    def in_step(self, message: Sequence[Any]) -> Iterator[None]:
        """The block does on rank 0 what `message` has the others do. After an error they may be
        waiting in different collectives, so nothing more runs.
        """
        if self._failure:
            raise RankError(self._failure)
        try:
            self.send(message)
            yield
        except Exception as error:
            self._failure = self._failure or f"a pass failed on rank 0: {error}"
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._failure = "closed"
        for process in self.processes:
            process.kill()
            process.wait()
        if size() > 1 and dist.get_backend() == "gloo":  # RCCL could wait for the dead ranks
            dist.destroy_process_group()
        self._folder.cleanup()


def messages() -> Iterator[Any]:
    """In a follower. A thread reads them, so that the process ends with rank 0 even mid-collective."""
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def read() -> None:
        try:
            while True:
                inbox.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    threading.Thread(target=read, daemon=True).start()
    while True:
        yield inbox.get()
