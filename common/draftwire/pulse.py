"""How a model's thread shows the event loop that it is not stuck."""

from __future__ import annotations

import time


class Pulse:
    def __init__(self) -> None:
        self.steps = 0
        self._began: float | None = None

    def beat(self) -> None:
        """A step of work begins."""
        self.steps += 1
        self._began = time.monotonic()

    def rest(self) -> None:
        self._began = None

    @property
    def age(self) -> float:
        """Seconds in the current step; 0 while there is nothing to do."""
        began = self._began
        return 0.0 if began is None else time.monotonic() - began
