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
        # An element for each waiting command that is not a window. Unlike a count, it needs no lock.
        self._others: list[None] = []

    @property
    def has_control_command(self) -> bool:
        """Whether a command other than a window is waiting."""
        return bool(self._others)

    def put(self, command: Callable[[], object], *, is_window: bool = False) -> None:
        if not is_window:
            self._others.append(None)
        self._queue.put(_Command(command, is_window))

    def wait(self, seconds: float | None) -> bool:
        """Returns True when there is a command, or False after `seconds`. None is no limit."""
        with suppress(queue.Empty):
            self._next = self._next or self._queue.get(timeout=seconds)
        return self._next is not None

    def apply(self, *, windows_only: bool = False) -> None:
        """Applies the commands that are here now, so that a flood of them cannot hold up a pass.

        With `windows_only` it stops at any other command. That is safe in the middle of a step, where
        adding and removing requests could give one of the plan's indices to another request.
        """
        for _ in range(self._queue.qsize() + bool(self._next)):
            command = self._next or self._queue.get()
            if windows_only and not command.is_window:
                self._next = command
                return
            self._next = None
            if not command.is_window:
                self._others.pop()
            command.apply()
