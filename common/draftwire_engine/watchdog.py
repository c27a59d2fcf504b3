"""Tells a model's thread that is busy from one that is stuck."""

from __future__ import annotations

import time


class StepWatchdog:
    """Times the current step of a loop. The loop's thread reports to it, and any thread may read it."""

    def __init__(self) -> None:
        self.steps = 0
        self._step_began: float | None = None

    def begin_step(self) -> None:
        self.steps += 1
        self._step_began = time.monotonic()

    def go_idle(self) -> None:
        self._step_began = None

    @property
    def step_age(self) -> float:
        """The seconds spent in the current step, or 0 while the loop is idle."""
        began = self._step_began
        return 0.0 if began is None else time.monotonic() - began
