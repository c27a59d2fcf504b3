"""What a step costs, by its rows and their depth in the context, and so what a guess must be worth."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from draftwire_accept.ragged import Floats, Ints
from draftwire_speculation.pricing import PRICED_GUESSES, Outlook

# How fast each estimate follows the steps that run. The scale moves all sizes together, as neighbours
# on the host do. The shape moves one size, so it must average over many steps.
_SCALE_RATE = 0.2
_SHAPE_RATE = 0.02
_HOST_RATE = 0.1
_SPEEDUP_RATE = 0.04
# One step that was disturbed moves an estimate as if it were off by at most this factor.
_LARGEST_ERROR = 2.0
# A round that took longer than this many plain steps was held up by something other than guessing.
_LONGEST_ROUND = 5.0
_FIRST_SPEEDUP = 1.5


class CostModel:
    """Predicts a step's seconds as the sum of three parts.

    1. The pass, from a table by rows. It is measured at start-up and follows the passes that run. A
       pass that is replayed from a graph costs as much as the graph's size.
    2. Attention, in proportion to the rows times the tokens of context behind each.
    3. The host's work between two passes, for each request.
    """

    def __init__(
        self,
        seconds_by_rows: Mapping[int, float],
        seconds_per_context_token: float = 0.0,
        graph_sizes: Sequence[int] = (),
    ) -> None:
        self._rows = sorted(seconds_by_rows)
        self._seconds = [seconds_by_rows[rows] for rows in self._rows]
        self._seconds_per_context_token = seconds_per_context_token
        self._graph_sizes = list(graph_sizes)
        self._scale = 1.0
        self._mean_context = 0.0  # of the rows in recent decoding passes
        self._host_seconds_per_request = 0.0
        # Averages over the rounds of automatic requests. Their ratio is speculation's speed-up.
        self._tokens_per_round = _FIRST_SPEEDUP
        self._plain_steps_per_round = 1.0
        # What the draft head reports of itself, for `Outlook`.
        self.head_tokens = 0.0
        self.head_seconds = 0.0
        self._smooth()

    def _smooth(self) -> None:
        """More rows never cost less, nor more a row. Noise must not make a size look bad for good."""
        rows = self._rows
        seconds = self._seconds
        for index in reversed(range(len(rows) - 1)):
            seconds[index] = min(seconds[index], seconds[index + 1])
        for index in range(1, len(rows)):
            seconds[index] = min(seconds[index], seconds[index - 1] * rows[index] / rows[index - 1])

    def pass_seconds(self, rows: Ints | int, context: float | None = None) -> Any:
        """Returns the device's time for `rows`, with `context` tokens behind each, or as many as lately."""
        context = self._mean_context if context is None else context
        padded = rows
        if self._graph_sizes:
            sizes = np.array([*self._graph_sizes, 0])
            padded = np.maximum(sizes[sizes[:-1].searchsorted(rows)], rows)
        # Past the largest size that was measured, a pass is bound by arithmetic, so it is linear.
        table = np.interp(padded, self._rows, self._seconds) * np.maximum(
            padded / self._rows[-1], 1
        )
        return self._scale * (table + rows * context * self._seconds_per_context_token)

    def step_seconds(self, requests: int, rows: Ints | int) -> Any:
        """Returns the time from one pass's start to the next one's, if nothing is waited for."""
        return self.pass_seconds(rows) + requests * self._host_seconds_per_request

    def rows_within(self, seconds: float, limit: int) -> int:
        """Returns the most decoding rows, up to `limit`, whose pass takes no longer than `seconds`."""
        return bisect.bisect_right(range(1, limit + 1), seconds, key=self.pass_seconds)

    def prefill_rows_within(self, seconds: float, limit: int, beside: int, context: int) -> int:
        """The same for a chunk behind `context` cached tokens, in a pass with `beside` decoding rows."""

        def seconds_with(rows: int) -> Any:
            # A row attends to the rows of its chunk that come before it, too.
            attended = beside * self._mean_context + rows * (context + rows / 2)
            return self.pass_seconds(beside + rows, attended / (beside + rows))

        return bisect.bisect_right(range(1, limit + 1), seconds, key=seconds_with)

    def cost_of_splitting(self, rows: int) -> float:
        """Returns how much longer `rows` take in two passes than in one."""
        half, whole = self.pass_seconds(np.array([-(-rows // 2), rows]))
        return float(2 * half - whole)

    def tokens_per_second(self, requests: int) -> float:
        """Returns the rate that each of so many requests can expect. It turns seconds into tokens."""
        speedup = max(1.0, self._tokens_per_round / self._plain_steps_per_round)
        return speedup / float(self.step_seconds(requests, requests))

    def outlook(self, requests: int) -> Outlook:
        rows = requests * np.arange(1, PRICED_GUESSES + 2)
        return Outlook(
            self.step_seconds(requests, rows),
            self.tokens_per_second(requests),
            requests,
            self.head_tokens,
            self.head_seconds,
        )

    def observe_pass(self, rows: int, seconds: float, context: float = 0.0) -> None:
        """Learns from a decoding pass, whose rows had `context` tokens behind them on average."""
        self._mean_context = context
        error = seconds / float(self.pass_seconds(rows))
        error = min(max(error, 1 / _LARGEST_ERROR), _LARGEST_ERROR)
        self._scale *= error**_SCALE_RATE
        nearest = min(bisect.bisect_left(self._rows, rows), len(self._rows) - 1)
        self._seconds[nearest] *= error**_SHAPE_RATE
        self._smooth()

    def observe_host(self, requests: int, seconds: float) -> None:
        """Learns from the host's time to schedule and commit one decoding pass."""
        seconds = min(seconds, float(self.pass_seconds(requests)))
        self._host_seconds_per_request += _HOST_RATE * (
            seconds / requests - self._host_seconds_per_request
        )

    def observe_rounds(self, running: int, tokens: Ints, seconds: Floats) -> None:
        """Learns from automatic requests' progress from one commit to the next, waiting included."""
        plain_steps = np.minimum(seconds / self.step_seconds(running, running), _LONGEST_ROUND)
        rate = 1 - (1 - _SPEEDUP_RATE) ** len(tokens)
        self._tokens_per_round += rate * (float(tokens.mean()) - self._tokens_per_round)
        self._plain_steps_per_round += rate * (
            float(plain_steps.mean()) - self._plain_steps_per_round
        )
