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


async def _cancel_and_wait(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _has_failed(task: asyncio.Task[None]) -> bool:
    return not task.cancelled() and task.exception() is not None


@asynccontextmanager
async def in_background(
    *jobs: Coroutine[Any, Any, None],
) -> AsyncIterator[list[asyncio.Task[None]]]:
    """Runs the jobs as tasks. When the block ends, it cancels them and waits for them.

    If a job has failed, its error is raised then, unless the block has raised one of its own.
    """
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        try:
            yield tasks
        finally:
            await _cancel_and_wait(tasks)
        if any(map(_has_failed, tasks)):
            next(filter(_has_failed, tasks)).result()
    finally:
        # An error's traceback holds the frames that hold this list. A task in it would close a cycle.
        tasks.clear()


async def _deciding_task(tasks: list[asyncio.Task[None]]) -> asyncio.Task[None]:
    """Waits until the first of `tasks` ends or any other raises, and returns that task."""
    pending = set(tasks)
    while tasks[0] in pending:
        done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            if task.cancelled() or task.exception():
                return task
    return tasks[0]


async def run_together(
    main: Coroutine[Any, Any, None], *helpers: Coroutine[Any, Any, None]
) -> None:
    """Runs `main` to its end, with `helpers` beside it.

    A helper may finish early. If one raises, `main` is cancelled and the error propagates.
    """
    async with in_background(main, *helpers) as tasks:
        # The task gets no name here, since its error's traceback will hold this frame.
        (await _deciding_task(tasks)).result()


def drop_tracebacks(error: BaseException | None) -> None:
    """Frees the frames that a handled error and its causes passed through.

    A frame that awaited a failed task refers to the task, the task to its error, and the error to the
    frame. That cycle would keep the whole request in memory until the next full collection.
    """
    while error:
        error.__traceback__ = None
        error = error.__context__
