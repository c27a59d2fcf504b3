"""Tells a model's loop that is busy from one that is stuck."""

from __future__ import annotations

import mmap
import time

_STEPS = 0
_STEP_BEGAN = 1
_IDLE = 0.0


class StepWatchdog:
    """Times the current step of a loop. The loop reports to it, and any thread may read it.

    Its state lies in shared memory, so a parent can read it even while a forked loop holds its GIL.
    """

    def __init__(self) -> None:
        self._state = memoryview(mmap.mmap(-1, 16)).cast("d")

    def begin_step(self) -> None:
        self._state[_STEPS] += 1
        self._state[_STEP_BEGAN] = time.monotonic()

    def go_idle(self) -> None:
        self._state[_STEP_BEGAN] = _IDLE

    @property
    def steps(self) -> int:
        return int(self._state[_STEPS])

    @property
    def step_age(self) -> float:
        """The seconds spent in the current step, or 0 while the loop is idle."""
        began = self._state[_STEP_BEGAN]
        return 0.0 if began == _IDLE else time.monotonic() - began
