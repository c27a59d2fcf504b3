"""Decides whether the draft model pays, from measured acceptance, step time, round trip and pass cost."""

from __future__ import annotations

import math

from draftwire.v1.verifier_pb2 import Outlook
from draftwire_speculation.tree import worthwhile

_LONGEST_CHAIN = 8
_PROBE_SHARE = 0.01  # of the time, spent on finding out whether a resting model would pay again
PROBE_ROUNDS = 3
SURE_GUESS = 0.85
_SLACK_SECONDS = 0.02


class Average:
    """A mean that starts from a guess, follows its first samples fast, and then forgets slowly."""

    def __init__(self, guess: float, guess_weight: float, memory: float) -> None:
        self.value, self._weight, self._memory = guess, guess_weight, memory

    def add(self, sample: float) -> None:
        self._weight = min(self._weight + 1, self._memory)
        self.value += (sample - self.value) / self._weight

    @property
    def hopeful_share(self) -> float:
        """For an average of zeros and ones: the most that the true share is likely to be."""
        return min(1.0, self.value + 2 * math.sqrt(self.value * (1 - self.value) / self._weight))

    def add_seconds(self, sample: float) -> None:
        """One stall must not switch speculation off."""
        self.add(min(sample, 3 * self.value + 1e-3) if self._weight else sample)


class Policy:
    def __init__(self, step_seconds: float = 0.0, prefill_row_seconds: float = 0.0) -> None:
        self.acceptance = Average(0.75, 4, 100)  # of the model's first guess
        self.step_seconds = Average(step_seconds, 1, 12)
        self.round_trip = Average(0.0, 0, 8)
        self.worth_of_waiting = Average(0.0, 0, 20)  # in tokens; see shaping.ahead_window
        self._prefill_row_seconds = prefill_row_seconds
        self._probe_credit = 0.0

    @staticmethod
    def rows_to_spare(outlook: Outlook) -> bool:
        """False when the verifier is so busy that even a nearly sure guess is not worth its row."""
        return worthwhile([SURE_GUESS], outlook.pass_seconds, outlook.tokens_per_second) > 0

    def model_pays(self, outlook: Outlook) -> bool:
        """Whether a chain of some length could beat plain decoding.

        Resting ends most measuring, so a run of hard tokens must not be enough to cause it.
        """
        plain, tokens = outlook.pass_seconds[0], 1.0
        for length in range(1, _LONGEST_CHAIN + 1):
            tokens += self.acceptance.hopeful_share**length
            drafting = length * self.step_seconds.value + self.round_trip.value
            if tokens * plain > drafting + outlook.pass_seconds[length]:
                return True
        return False

    def __str__(self) -> str:
        return (
            f"its first guess is right {self.acceptance.value:.0%} of the time, a step takes "
            f"{1e3 * self.step_seconds.value:.1f} ms and a round trip {1e3 * self.round_trip.value:.1f} ms"
        )

    def take_probe(self, outlook: Outlook, uncomputed_rows: int) -> bool:
        """Call once for each verdict while the model rests. True when a probe has been saved up for."""
        self._probe_credit += _PROBE_SHARE * outlook.pass_seconds[0] / outlook.running_requests
        rounds = PROBE_ROUNDS * (self.step_seconds.value + self.round_trip.value)
        if self._probe_credit < uncomputed_rows * self._prefill_row_seconds + rounds:
            return False
        self._probe_credit = 0.0
        return True

    def model_wait(self, outlook: Outlook) -> float:
        """Generous, since a window ends the wait: it may follow another stream's pass, then drafting."""
        drafting = 2 * _LONGEST_CHAIN * self.step_seconds.value
        return drafting + 2 * (self.round_trip.value + outlook.pass_seconds[0]) + _SLACK_SECONDS

    def lookup_wait(self, outlook: Outlook, expected_tokens: float) -> float:
        """Waits for a lookup if that costs little, or if the last one promised more than a round trip."""
        if self.round_trip.value > max(expected_tokens, 0.04) * outlook.pass_seconds[0]:
            return 0.0
        return 2 * self.round_trip.value + _SLACK_SECONDS
