"""The engine's queue of commands, which other threads fill."""

from __future__ import annotations

import queue
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple


class _Command(NamedTuple):
    apply: Callable[[], object]
    is_window: bool


class Inbox:
    """Applies commands in the order in which they were put. Only `put` is for other threads."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[_Command] = queue.SimpleQueue()
        # The first command in line, once it has left the queue.
        self._next: _Command | None = None

    def put(self, command: Callable[[], object], *, is_window: bool = False) -> None:
        self._queue.put(_Command(command, is_window))

    def wait(self, seconds: float | None) -> None:
        """Returns when there is a command, or after `seconds`. None is no limit."""
        with suppress(queue.Empty):
            self._next = self._next or self._queue.get(timeout=seconds)

    def apply(self, *, windows_only: bool = False) -> bool:
        """Applies the commands that are here now, so that a flood of them cannot hold up a pass.

        With `windows_only` it stops at any other command, and returns False. That is safe in the middle
        of a step, where adding and removing requests could give one of the plan's indices to another.
        """
        for _ in range(self._queue.qsize() + bool(self._next)):
            command = self._next or self._queue.get()
            if windows_only and not command.is_window:
                self._next = command
                return False
            self._next = None
            command.apply()
        return True
