"""Splits a generation's time between the things that it waited for."""

from __future__ import annotations

import enum
import time
from collections.abc import Callable


class Phase(enum.StrEnum):
    """What a generation is waiting for. The values name the fields of its log line."""

    PREPARE = "prepare"  # its body is read and tokenized, and its grammar compiled
    QUEUE = "queue"  # a verifier has it, but no place or cache for it yet
    PREFILL = "prefill"  # from its admission to its first token
    DECODE = "decode"  # the target's passes after the first token
    WINDOW_WAIT = "window_wait"  # between those passes: drafting, the network and others' turns
    PREEMPTED = "preempted"  # from giving up its cache to its next token
    FAILOVER = "failover"  # from the last progress on a verifier that it lost, to its next token
    CLIENT = "client"  # its client is not reading


class Stopwatch:
    """Gives each moment of one generation to exactly one `Phase`."""

    def __init__(self, began: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.seconds = dict.fromkeys(Phase, 0.0)
        self.has_tokens = False
        self._clock = clock
        self._phase = Phase.PREPARE
        self._since = began
        # A pass's time is put down as waiting at first, and moved when the stopwatch stops.
        self._pass_seconds = 0.0
        # The time of the last pass, while it is decoding.
        self._committed_at: float | None = None

    def sent(self) -> None:
        """The generation has been sent to a verifier."""
        self._begin_unless_resuming(Phase.QUEUE)

    def admitted(self) -> None:
        if self._phase is Phase.QUEUE:
            self._begin_unless_resuming(Phase.PREFILL)

    def committed(self, pass_seconds: float) -> None:
        """A pass has given it tokens. This runs for each generation in each pass."""
        if self._committed_at is not None:
            self._pass_seconds += pass_seconds
            self._committed_at = self._clock()
            return
        if self._phase is Phase.QUEUE:
            # An older verifier reports no admission, so its queue counts as prefill.
            self._phase = Phase.PREFILL
        self.has_tokens = True
        self.begin(Phase.WINDOW_WAIT)
        self._committed_at = self._since

    def lost_verifier(self) -> None:
        """The time since the last progress was lost too, as when a verifier falls silent."""
        if self._phase is Phase.PREPARE:
            self.begin(Phase.FAILOVER)
        elif self._committed_at is not None:
            self.begin(Phase.FAILOVER, at=self._committed_at)
        self._phase = Phase.FAILOVER

    def begin(self, phase: Phase, at: float | None = None) -> None:
        now = self._clock() if at is None else at
        self.seconds[self._phase] += now - self._since
        self._phase = phase
        self._since = now
        self._committed_at = None

    def stop(self) -> None:
        self.begin(self._phase)
        # The passes are timed on the verifier, and verdicts can arrive closer together than they left.
        self.seconds[Phase.DECODE] = min(self._pass_seconds, self.seconds[Phase.WINDOW_WAIT])
        self.seconds[Phase.WINDOW_WAIT] -= self.seconds[Phase.DECODE]

    def _begin_unless_resuming(self, phase: Phase) -> None:
        """A second queue and prefill count towards whatever made them necessary."""
        if not self.has_tokens:
            self.begin(phase)
