"""When to try a broken generation again. The clients and the draft service follow the same rules."""

from __future__ import annotations

import random
import time

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.02, 1.0
_BREAKS_WITHOUT_A_TOKEN = 2


class Recovery:
    """Covers the time since a generation's last new token."""

    def __init__(self) -> None:
        self.attempts = 0
        self._breaks = 0
        self._first_failure = 0.0

    def failed(self, *, was_taken: bool = False, warned: bool = False) -> None:
        """A server that had taken the request may have warned that it would let go of it."""
        if was_taken or not self.attempts:  # time in its queue was no time without a server
            self.attempts, self._first_failure = 0, time.monotonic()
        self.attempts += 1
        self._breaks += was_taken and not warned

    def progressed(self) -> None:
        self.attempts = self._breaks = 0

    @property
    def is_harmful(self) -> bool:
        """The request itself may be what kills servers, so it must not visit the rest."""
        return self._breaks >= _BREAKS_WITHOUT_A_TOKEN

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._first_failure

    def backoff(self) -> float:
        """Fully jittered, so that a dead server's streams do not arrive at the next one together."""
        doubled = _FIRST_BACKOFF * 2.0 ** min(self.attempts - 1, 10)
        return random.uniform(0, min(doubled, _LONGEST_BACKOFF))
