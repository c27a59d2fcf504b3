"""Small asyncio tools that both services use."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

T = TypeVar("T")


def from_any_thread(function: Callable[[T], object]) -> Callable[[T], object]:
    """Returns a wrapper that any thread may call to run `function` on the current event loop."""
    loop = asyncio.get_running_loop()
    return lambda argument: loop.call_soon_threadsafe(function, argument)


@asynccontextmanager
async def in_background(
    *jobs: Coroutine[Any, Any, None],
) -> AsyncIterator[list[asyncio.Task[None]]]:
    """Runs the jobs as tasks. When the block ends, it cancels them and waits for them.

    If a job has failed, its error is raised then, unless the block has raised one of its own.
    """
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in tasks:
        if not task.cancelled():
            task.result()


async def run_together(
    main: Coroutine[Any, Any, None], *helpers: Coroutine[Any, Any, None]
) -> None:
    """Runs `main` to its end, with `helpers` beside it.

    A helper may finish early. If one raises, `main` is cancelled and the error propagates.
    """
    async with in_background(main, *helpers) as tasks:
        main_task = tasks[0]
        pending = set(tasks)
        while main_task in pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()


def drop_tracebacks(error: BaseException | None) -> None:
    """Frees the frames that a handled error and its causes passed through.

    A frame that awaited a failed task refers to the task, the task to its error, and the error to the
    frame. That cycle would keep the whole request in memory until the next full collection.
    """
    while error:
        error.__traceback__ = None
        error = error.__context__
