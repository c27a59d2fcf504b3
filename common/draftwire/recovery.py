"""When to try a broken generation again. The clients and the draft service follow the same rules."""

from __future__ import annotations

import random
import time
from collections.abc import Callable

# The backoff doubles from a barely noticeable pause to one that does not load a restarting server.
_FIRST_BACKOFF = 0.02
_LONGEST_BACKOFF = 1.0
# Enough to pass the longest backoff. A larger exponent could overflow.
_MAX_DOUBLINGS = 10
# One crash can be chance. A second with no progress between points at the request.
_BREAKS_WITHOUT_A_TOKEN = 2


class Recovery:
    """Counts a generation's failed attempts since its last new token."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self.attempts = 0
        self._breaks = 0
        self._first_failure = 0.0

    def failed(self, *, was_taken: bool = False, warned: bool = False) -> None:
        """Records a failed attempt.

        `was_taken` means that a server had admitted the request. `warned` means that the server
        then gave it up on purpose, as when it drains, so the failure is not counted as a crash.
        """
        # Time spent queued on a server does not count as time spent looking for one.
        if was_taken or not self.attempts:
            self.attempts = 0
            self._first_failure = self._clock()
        self.attempts += 1
        if was_taken and not warned:
            self._breaks += 1

    def progressed(self) -> None:
        """Records a new token, which clears the earlier failures."""
        self.attempts = 0
        self._breaks = 0

    @property
    def is_harmful(self) -> bool:
        """Whether the request itself may be crashing servers, and so must not be sent to another."""
        return self._breaks >= _BREAKS_WITHOUT_A_TOKEN

    @property
    def seconds(self) -> float:
        """The time since the first failure of the current run of attempts."""
        return self._clock() - self._first_failure

    def backoff(self) -> float:
        """Returns the seconds to wait before the next attempt.

        The delay is fully jittered, so that a dead server's streams do not all reach the next one
        together.
        """
        doubled = _FIRST_BACKOFF * 2.0 ** min(self.attempts - 1, _MAX_DOUBLINGS)
        return random.uniform(0, min(doubled, _LONGEST_BACKOFF))
