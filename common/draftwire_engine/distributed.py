"""The processes of tensor parallelism. transformers shards the weights, and this keeps the ranks in step.

Rank 0 is the service itself. It starts the other ranks and sends each pass to their standard input,
so they need no port, and they exit when it does.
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
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

# The timeout of a collective. It is long because ranks wait for each other while weights load.
_LOAD_TIMEOUT = timedelta(hours=2)


class RankError(Exception):
    """The ranks are no longer in step, so the replica cannot go on."""


def size() -> int:
    """Returns the number of tensor-parallel ranks, which is 1 without tensor parallelism."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def all_reduce_min(value: int) -> int:
    """Returns the smallest value among the tensor-parallel ranks. Every rank must call it."""
    if size() == 1:
        return int(value)
    shared = torch.tensor([int(value)], device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(shared, dist.ReduceOp.MIN)
    return int(shared)


def all_gather(value: T) -> list[T]:
    """Returns each tensor-parallel rank's value, in order. Every rank must call it."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values


def retire_collectives() -> None:
    """Waits until no collective is pending. Call it before capturing a graph.

    RCCL's watchdog polls the events of pending collectives, and on HIP that would end the capture.
    """
    if size() > 1:
        world: Any = dist.group.WORLD
        world._wait_for_pending_works()


def join(meeting_file: str, rank: int, ranks: int, device: torch.device) -> None:
    """Joins the process group. The ranks find each other through `meeting_file`."""
    on_gpu = device.type == "cuda"
    # transformers chooses its GPU by this variable.
    os.environ["LOCAL_RANK"] = str(device.index if on_gpu else rank)
    # All ranks are on this host, so they listen on loopback only.
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo")
    dist.init_process_group(
        # On ROCm, "nccl" means RCCL.
        "nccl" if on_gpu else "gloo",
        init_method=f"file://{meeting_file}",
        rank=rank,
        world_size=ranks,
        timeout=_LOAD_TIMEOUT,
        device_id=device if on_gpu else None,
    )


class Followers:
    """Starts and owns the processes of ranks 1 and up, each of which runs `python -m module RANK`.

    If one exits before it is told to, `on_exit` is called from another thread.
    """

    def __init__(self, module: str, count: int, on_exit: Callable[[RankError], object]) -> None:
        self._on_exit = on_exit
        self._folder = tempfile.TemporaryDirectory()
        self.meeting_file = f"{self._folder.name}/ranks"
        self._failure: str | None = None
        self.processes = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(rank)],
                stdin=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                # Ctrl-C must reach only the service, which first finishes its streams.
                process_group=0,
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
        """Sends a message to every follower, which reads it from `messages`."""
        data = pickle.dumps(message)
        for process in self.processes:
            assert process.stdin
            process.stdin.write(data)
            process.stdin.flush()

    @contextmanager
    def in_step(self, message: Sequence[Any]) -> Iterator[None]:
        """Sends `message` to the followers, while the `with` block does the same work on rank 0.

        After an error the ranks may be waiting in different collectives, so every later call
        raises `RankError`.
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
        # Only gloo's group is destroyed, because RCCL could wait for the dead ranks.
        if size() > 1 and dist.get_backend() == "gloo":
            dist.destroy_process_group()
        self._folder.cleanup()


def messages() -> Iterator[Any]:
    """Yields, in a follower, the messages that rank 0 sends.

    A separate thread reads them, so that the process exits with rank 0 even during a collective.
    """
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
