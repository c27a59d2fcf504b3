"""Decides whether the head is worth its time, from what it has been adding.

After each pass, a request's surplus is the accepted guesses that only the head had made, less the
tokens that the head's time and rows would have yielded anyway. The head rests while that is
negative, as it is for a useless head, under heavy load, or beside a draft service that guesses as well.
"""

from __future__ import annotations

import logging
import math

import numpy as np

from draftwire_accept.ragged import Floats

logger = logging.getLogger(__name__)

# The share of the time that goes to finding out whether a resting head would pay again.
_PROBE_SHARE = 0.005
# What a head is hoped to gain before it has run, in tokens, and how far off that may be.
_HOPED_SURPLUS = 0.5
_HOPED_SPREAD = 1.0
_PRIOR_SAMPLES = 2
_MEMORY = 200
# A resting head has few samples, so each must count for more.
_RESTING_MEMORY = 16
# When the load has fallen by this factor, what was measured before no longer holds.
_LOAD_FACTOR = 4
# One disturbed sample of a duration counts as at most this many times the mean.
_LARGEST_ERROR = 3.0
_FADE = 0.999


class Estimate:
    """A mean and its spread, which follow the first samples fast and then forget slowly."""

    def __init__(self, guess: float, weight: float, memory: float, spread: float = 0.0) -> None:
        self.mean = guess
        self.memory = memory
        self._mean_square = guess**2 + spread**2
        self._weight = weight

    def add(self, samples: Floats) -> None:
        if count := len(samples):
            self._add(float(samples.mean()), float(samples @ samples) / count, count)

    def add_seconds(self, seconds: float) -> None:
        """Adds a duration, but caps an outlier: one stall must not stop the drafting."""
        seconds = min(seconds, _LARGEST_ERROR * self.mean) if self.mean else seconds
        self._add(seconds, seconds**2, 1)

    def _add(self, mean: float, mean_square: float, count: int) -> None:
        # Large batches lengthen the memory, so that none replaces it.
        self._weight = min(self._weight + count, self.memory * math.sqrt(count))
        share = min(1.0, count / self._weight)
        self.mean += share * (mean - self.mean)
        self._mean_square += share * (mean_square - self._mean_square)

    def fade(self) -> None:
        self.mean *= _FADE

    @property
    def upper_bound(self) -> float:
        """The mean plus its standard error."""
        return self.mean + math.sqrt(max(0.0, self._mean_square - self.mean**2) / self._weight)


def _hoped_surplus() -> Estimate:
    return Estimate(_HOPED_SURPLUS, _PRIOR_SAMPLES, _MEMORY, _HOPED_SPREAD)


class HeadPolicy:
    """Rests the head for automatic requests while it does not pay, and tries it now and then."""

    def __init__(self) -> None:
        self.is_resting = False
        self._surplus = _hoped_surplus()
        self._measured_load = 0
        self._probe_seconds = 0.0
        self._probe_credit = 0.0

    def should_draft(self, running: int, pass_seconds: float) -> bool:
        """Call it once for each pass that has automatic requests."""
        if self.is_resting and running * _LOAD_FACTOR <= self._measured_load:
            self._surplus = _hoped_surplus()
            self._set_resting(False, "the load has fallen")
        if not self.is_resting:
            return True
        self._probe_credit += _PROBE_SHARE * pass_seconds
        if self._probe_credit < self._probe_seconds:
            return False
        self._probe_credit = 0.0
        return True

    def observe(self, gains: Floats, cost: float, seconds: float, running: int) -> None:
        """Takes the tokens that the head added to each request, and its cost in tokens and seconds."""
        self._probe_seconds = seconds
        self._measured_load = running
        self._surplus.memory = _RESTING_MEMORY if self.is_resting else _MEMORY
        self._surplus.add(np.asarray(gains - cost))
        # In doubt the head stays as it is, so that a close call does not flap.
        surplus = self._surplus.mean if self.is_resting else self._surplus.upper_bound
        if (surplus <= 0) != self.is_resting:
            gain = max(0.0, self._surplus.mean + cost)
            reason = f"it adds {gain:.2f} tokens a pass, and its time is worth {cost:.2f}"
            self._set_resting(surplus <= 0, reason)

    def _set_resting(self, is_resting: bool, reason: str) -> None:
        self.is_resting = is_resting
        state = "Not using the draft head" if is_resting else "Using the draft head again"
        logger.info("%s: %s.", state, reason)
