"""The messages that wait to be written to one call."""

from __future__ import annotations

import asyncio
from collections import deque
from typing import Any, Generic, TypeVar

T = TypeVar("T")

MAX_UNREAD = 512
"""When this many messages wait, their generations are paused until the caller has caught up."""


class Outbox(Generic[T]):
    """Writes messages in order. The last one can be added to until its write begins."""

    def __init__(self, context: Any, max_unread: int) -> None:
        self._context = context
        self._max_unread = max_unread
        self._messages: deque[T] = deque()
        self._has_messages = asyncio.Event()
        self._waiters: list[tuple[int, asyncio.Future[None]]] = []
        self._num_put = 0
        self.num_written = 0

    @property
    def is_full(self) -> bool:
        return len(self._messages) >= self._max_unread

    @property
    def is_idle(self) -> bool:
        return self.num_written == self._num_put

    @property
    def last(self) -> T | None:
        return self._messages[-1] if self._messages else None

    def put(self, message: T) -> None:
        self._messages.append(message)
        self._num_put += 1
        self._has_messages.set()

    async def wait_until_written(self) -> None:
        """Returns once the messages that are here now have been written."""
        if not self.is_idle:
            written: asyncio.Future[None] = asyncio.Future()
            self._waiters.append((self._num_put, written))
            await written

    async def write_forever(self) -> None:
        while True:
            await self._has_messages.wait()
            message = self._messages.popleft()
            if not self._messages:
                self._has_messages.clear()
            await self._context.write(message)
            self.num_written += 1
            while self._waiters and self._waiters[0][0] <= self.num_written:
                _, written = self._waiters.pop(0)
                if not written.done():
                    written.set_result(None)
