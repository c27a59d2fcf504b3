"""Decides when each generation may write to its client."""

from __future__ import annotations

import asyncio
import contextvars
import time
from collections import deque
from collections.abc import Callable

# A response takes about 150 µs of the event loop, so this many take about 15% of a core.
RESPONSES_PER_SECOND = 1000.0
# With so many streams that their turns would be further apart, the rate gives way.
MAX_DELAY_SECONDS = 0.2
# This many responses are written before the loop looks for verdicts and windows again.
_SLICE = 2
# Unused time is saved for this many responses, so that a small batch's all leave after its pass.
_BURST = 32
# How long responses wait for the drafter, whose windows a verifier is waiting for.
_HOLD_SECONDS = 0.01

Wake = Callable[[], object]


class ResponsePacer:
    """Gives turns to the generations that have new tokens, first come first served, at a limited rate.

    A generation writes all its new tokens in its turn. So with few streams each pass gets a response
    of its own, and with many the passes are merged and the cost of writing stays level.
    """

    def __init__(
        self,
        rate: float = RESPONSES_PER_SECOND,
        max_delay: float = MAX_DELAY_SECONDS,
        hold_seconds: float = _HOLD_SECONDS,
    ) -> None:
        self._rate = rate
        self._max_delay = max_delay
        self._hold_seconds = hold_seconds
        self._urgent: deque[Wake] = deque()
        self._waiting: deque[tuple[float, Wake]] = deque()  # each with the time when it asked
        self._credit = float(_BURST)  # the turns that the rate allows now
        self._credited_at = time.monotonic()
        self._is_held = False
        self._next_slice: asyncio.Handle | None = None
        # Slices belong to no request, so they must not keep one's log tags.
        self._context = contextvars.Context()

    def ask(self, wake: Wake) -> None:
        """Calls `wake` when its turn comes, which is within `max_delay`."""
        self._waiting.append((time.monotonic(), wake))
        if self._next_slice is None:
            self._schedule(0.0)

    def ask_urgently(self, wake: Wake) -> None:
        """Calls `wake` ahead of the others, whatever the rate. It is for first and last tokens."""
        self._urgent.append(wake)
        if len(self._urgent) == 1:
            self._schedule(0.0)

    def hold(self) -> None:
        """Keeps new turns back for a moment, so that the drafter has the core until `release`."""
        self._is_held = True

    def release(self) -> None:
        if self._is_held:
            self._is_held = False
            if self._waiting:
                self._schedule(0.0)

    def _schedule(self, delay: float) -> None:
        if self._next_slice:
            self._next_slice.cancel()
        loop = asyncio.get_running_loop()
        if delay > 0:
            self._next_slice = loop.call_later(delay, self._run_slice, context=self._context)
        else:
            self._next_slice = loop.call_soon(self._run_slice, context=self._context)

    def _run_slice(self) -> None:
        self._next_slice = None
        now = time.monotonic()
        self._credit = min(self._credit + (now - self._credited_at) * self._rate, _BURST)
        self._credited_at = now
        for _ in range(_SLICE):
            if self._urgent:
                wake = self._urgent.popleft()
            elif self._waiting and self._seconds_to_next_turn(now) <= 0:
                _, wake = self._waiting.popleft()
                self._credit = max(self._credit - 1, 0.0)
            else:
                break
            wake()
        if self._urgent:
            self._schedule(0.0)
        elif self._waiting:
            self._schedule(self._seconds_to_next_turn(now))

    def _seconds_to_next_turn(self, now: float) -> float:
        waited = now - self._waiting[0][0]
        # Once the credit is spent, it sleeps until a whole slice is due.
        for_credit = 0.0 if self._credit >= 1 else (_SLICE - self._credit) / self._rate
        for_drafter = self._hold_seconds - waited if self._is_held else 0.0
        return min(max(for_credit, for_drafter), self._max_delay - waited)
