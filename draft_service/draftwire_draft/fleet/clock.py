"""A clock for judging peers, which does not count this process's own lag against them."""

from __future__ import annotations

import asyncio
import time
from typing import Self

_TICK_SECONDS = 0.1
# Of a longer gap between two ticks, the rest is the event loop's lag.
_LONGEST_GAP = 2 * _TICK_SECONDS


class LoopClock:
    """Counts the seconds in which the event loop was responsive, within a `with` block.

    While the loop is blocked or starved of CPU, a verifier's messages wait unread. By the wall clock
    that would look like the verifier's silence.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._ticked_at = time.monotonic()

    def now(self) -> float:
        return self._seconds + min(time.monotonic() - self._ticked_at, _LONGEST_GAP)

    def __enter__(self) -> Self:
        self._tick()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        self._seconds = self.now()
        self._ticked_at = time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
