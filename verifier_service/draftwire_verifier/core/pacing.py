"""Decides when the next pass starts, and with which of the requests that are ready.

A speculating request alternates between a pass and a wait for its next window. Left alone, such
requests drift apart, and every small group pays for a whole pass. So the engine keeps them in step in
one of two ways. Let B be the extra time that the rows take in two passes and not one, and D the time
that a window takes to come.

- If D < B, all requests share each pass, and the device idles for D.
- If D > B, two groups take turns, so that one is drafted while the other is verified.

A few streams always share each pass, since the drafter can then work ahead of it.
"""

from __future__ import annotations

import math
import statistics
from typing import NamedTuple

import numpy as np

from draftwire_accept.ragged import NO_INTS, Bools, Ints
from draftwire_speculation.pricing import FEW_STREAMS
from draftwire_verifier.core.scheduler import Scheduler
from draftwire_verifier.core.sequences import Status

# A request that is not speculating gains nothing from a wait. It waits for at most this share of a
# pass, and only for requests whose last window came that fast.
_FAST_RESPONSE_SHARE = 0.15
# A window is given up on after this many times what the last one took.
_RESPONSE_SLACK = 1.5
# A smaller group gets no turn of its own. Otherwise three groups could persist, each waiting two passes.
_SMALLEST_GROUP_SHARE = 0.4
# A few streams wait this much longer to share a pass, since only then can they be drafted ahead.
_SMALL_BATCH_WAIT_FACTOR = 2.0


class Pace(NamedTuple):
    """Either the requests to decode now, or for how many seconds to wait for windows."""

    decoding: Ints
    wait_seconds: float = 0.0


class Pacer:
    """Holds a pass back, or halves it, to keep the speculating requests in step."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._sequences = scheduler.sequences
        self.last_pass_ended = 0.0

    def pace(self, now: float) -> Pace:
        scheduler = self._scheduler
        ready = scheduler.ready(now)
        speculating = scheduler.running[self.is_speculating(scheduler.running)]
        if not len(speculating) or not len(ready) or scheduler.has_prefill:
            return Pace(ready)
        awaited = speculating[self._sequences.wait_left(speculating, now) > 0]
        if not self.is_speculating(ready).all():
            return Pace(ready, self._wait_for_fast_responders(awaited, now))

        split_seconds = self._split_seconds(ready, len(speculating))
        if self._should_take_turns(ready, len(speculating), split_seconds):
            return Pace(self._longest_waiting(ready, math.ceil(len(speculating) / 2)))
        if len(speculating) <= FEW_STREAMS:
            split_seconds *= _SMALL_BATCH_WAIT_FACTOR
        return Pace(ready, self._wait_to_share_a_pass(awaited, now, split_seconds))

    def next_turn(self, in_pass: Ints, now: float) -> Ints:
        """Returns the group that should follow the running pass, if any. All must be speculating."""
        running = self._scheduler.running
        ready = np.setdiff1d(self._scheduler.ready(now), in_pass, assume_unique=True)
        if len(ready) and self._should_take_turns(
            ready, len(running), self._split_seconds(ready, len(running))
        ):
            return self._longest_waiting(ready, math.ceil(len(running) / 2))
        return NO_INTS

    def _split_seconds(self, ready: Ints, num_speculating: int) -> float:
        guesses_each = self._sequences.window_sizes(ready).sum() / len(ready)
        return self._scheduler.cost_model.cost_of_splitting(
            round(num_speculating * (1 + guesses_each))
        )

    def is_speculating(self, seqs: Ints) -> Bools:
        """Returns which requests wait for a window after each pass."""
        sequences = self._sequences
        waits = (sequences.max_waits[seqs] > 0) & (sequences.max_draft_tokens[seqs] != 0)
        is_speculating: Bools = waits & ~sequences.have_status(seqs, Status.PREFILLING)
        return is_speculating

    def _wait_for_fast_responders(self, awaited: Ints, now: float) -> float:
        running = len(self._scheduler.running)
        one_pass = float(self._scheduler.cost_model.pass_seconds(running))
        is_fast = self._sequences.response_seconds[awaited] < _FAST_RESPONSE_SHARE * one_pass
        share = min(_FAST_RESPONSE_SHARE, int(is_fast.sum()) / running)
        return max(0.0, self.last_pass_ended + share * one_pass - now)

    def _should_take_turns(self, ready: Ints, num_speculating: int, split_seconds: float) -> bool:
        if num_speculating <= FEW_STREAMS or not self._sequences.separate_hardware[ready].all():
            return False
        if len(ready) < _SMALLEST_GROUP_SHARE * num_speculating:
            return False
        # A draft step has a fixed part and a part for each request, so D grows more slowly than the
        # group. The square root lies between the two.
        response_seconds: float = statistics.median(
            self._sequences.response_seconds[ready].tolist()
        )
        return response_seconds * math.sqrt(num_speculating / len(ready)) > split_seconds

    def _longest_waiting(self, ready: Ints, count: int) -> Ints:
        return ready[self._sequences.last_commits[ready].argsort(kind="stable")[:count]]

    def _wait_to_share_a_pass(self, awaited: Ints, now: float, split_seconds: float) -> float:
        """Waits for the windows that should come sooner than a pass of their own would take."""
        sequences = self._sequences
        response_seconds = sequences.response_seconds[awaited]
        commits = sequences.last_commits[awaited]
        is_soon = commits + response_seconds < now + split_seconds
        grace = _FAST_RESPONSE_SHARE * split_seconds
        deadlines = commits[is_soon] + _RESPONSE_SLACK * response_seconds[is_soon] + grace
        latest = min(deadlines.max(initial=now), self.last_pass_ended + 2 * split_seconds)
        return max(0.0, float(latest) - now)
