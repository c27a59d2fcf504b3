"""The thread that owns a model, so that the event loop never blocks on it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import queue
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, Self, TypeVar

T = TypeVar("T")

# How long shutdown waits for the current step. A hung step would never end.
_STOP_SECONDS = 3.0


class Worker:
    """A thread that runs jobs one after another.

    A model is loaded and run on the same thread, so that the process has one OpenMP team: libgomp
    stops spinning between kernels once it has more threads than cores. The thread is a daemon, so a
    long download cannot hold up the exit.
    """

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Any] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        """Queues `job`, and returns a future for its result."""
        result: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._jobs.put((job, result))
        return asyncio.wrap_future(result)

    @asynccontextmanager
    async def looping(
        self, loop: Callable[[], None], stop: Callable[[], None]
    ) -> AsyncIterator[asyncio.Future[None]]:
        """Runs `loop` on the thread, and calls `stop` when the block ends.

        The future that it yields completes early only if `loop` raises.
        """
        ended = self.run(loop)
        try:
            yield asyncio.shield(ended)
        finally:
            stop()
            await asyncio.wait([ended], timeout=_STOP_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        for job, result in iter(self._jobs.get, None):
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(job())
                except BaseException as error:
                    result.set_exception(error)
