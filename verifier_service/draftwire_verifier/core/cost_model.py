"""What a pass costs by its rows, measured, and so what a guess must be worth."""

from __future__ import annotations

import bisect
import math
import statistics
import time
from collections.abc import Mapping, Sequence

from draftwire.v1.verifier_pb2 import Outlook
from draftwire_engine.batch import Segment
from draftwire_engine.cache.blocks import BLOCK_SLOTS, blocks_for
from draftwire_engine.runner import Runner

_MEASURED_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 64, 128, 256, 512, 1024, 2048)
_SWEEPS = 4
_LINEAR_FROM = 3.0  # a pass this many times the cheapest is compute-bound, so the rest extrapolates
_OUTLOOK_NODES = 32
_SCALE_RATE, _SHAPE_RATE, _SPEEDUP_RATE = 0.2, 0.02, 0.04


class PassCosts:
    """Measured at start-up, then kept up to date by the passes that run."""

    def __init__(self, seconds_by_rows: Mapping[int, float]) -> None:
        self._rows = sorted(seconds_by_rows)
        self._seconds = [seconds_by_rows[rows] for rows in self._rows]
        self._scale = 1.0  # context length and neighbours on the host move all sizes together
        self._tokens, self._plain_passes = 1.5, 1.0
        self._smooth()

    def _smooth(self) -> None:
        """More rows never cost less, nor more a row. Noise must not make a size look bad for good."""
        rows, seconds = self._rows, self._seconds
        for index in reversed(range(len(rows) - 1)):
            seconds[index] = min(seconds[index], seconds[index + 1])
        for index in range(1, len(rows)):
            seconds[index] = min(seconds[index], seconds[index - 1] * rows[index] / rows[index - 1])

    def seconds(self, rows: int) -> float:
        above = bisect.bisect_left(self._rows, rows)
        if above == len(self._rows):
            return self._scale * self._seconds[-1] * rows / self._rows[-1]
        if above == 0:
            return self._scale * self._seconds[0]
        (few, many), (fast, slow) = (
            self._rows[above - 1 : above + 1],
            self._seconds[above - 1 : above + 1],
        )
        return self._scale * (fast + (slow - fast) * (rows - few) / (many - few))

    def rows_within(self, seconds: float, limit: int) -> int:
        return bisect.bisect_right(range(1, limit + 1), seconds, key=self.seconds)

    def tokens_per_second(self, requests: int) -> float:
        """What each of so many requests can expect: the price of time, in tokens."""
        return max(1.0, self._tokens / self._plain_passes) / self.seconds(requests)

    def observe_pass(self, rows: int, seconds: float) -> None:
        error = min(max(seconds / self.seconds(rows), 0.5), 2.0)
        self._scale *= error**_SCALE_RATE
        self._seconds[min(bisect.bisect_left(self._rows, rows), len(self._rows) - 1)] *= (
            error**_SHAPE_RATE
        )
        self._smooth()

    def observe_round(self, requests: int, tokens: int, seconds: float) -> None:
        """One automatic request's progress from commit to commit, waiting included."""
        plain_passes = min(seconds / self.seconds(requests), 5.0)
        self._tokens += _SPEEDUP_RATE * (tokens - self._tokens)
        self._plain_passes += _SPEEDUP_RATE * (plain_passes - self._plain_passes)

    def outlook(self, requests: int) -> Outlook:
        return Outlook(
            pass_seconds=[self.seconds(requests * (1 + n)) for n in range(_OUTLOOK_NODES + 1)],
            tokens_per_second=self.tokens_per_second(requests),
            running_requests=requests,
        )


def denoise(samples: Mapping[int, Sequence[float]]) -> dict[int, float]:
    """A time for each size, from a few noisy ones.

    A size that looked slow by chance would never be tried again. So a curve is fitted to all
    samples, flat up to a knee and then linear, and a size leaves it only as far as all its own
    samples do.
    """

    def fit(knee: float, sharpness: int) -> tuple[float, dict[int, float]]:
        shape = {rows: (1 + (rows / knee) ** sharpness) ** (1 / sharpness) for rows in samples}
        levels = [math.log(seconds / shape[rows]) for rows in samples for seconds in samples[rows]]
        level = statistics.median(levels)
        error = sum(abs(other - level) for other in levels)
        return error, {rows: math.exp(level) * value for rows, value in shape.items()}

    fits = (fit(1.1**step, sharpness) for step in range(90) for sharpness in (1, 2, 4, 8))
    _, curve = min(fits, key=lambda candidate: candidate[0])
    return {rows: min(max(curve[rows], min(own)), max(own)) for rows, own in samples.items()}


def measure(runner: Runner, max_rows: int) -> PassCosts:
    """Times passes on the still empty cache, which also warms the model up."""

    def timed(rows: int) -> float:
        token_ids = [row % runner.model.vocab_size for row in range(rows)]  # varied, for mixtures
        started = time.perf_counter()
        float(
            runner.forward([Segment(range(blocks_for(rows)), 0, token_ids, (), range(rows))])[0, 0]
        )
        return time.perf_counter() - started

    limit = min(max_rows, runner.model.context_length, runner.cache.block_count * BLOCK_SLOTS)
    timed(1)
    samples: dict[int, list[float]] = {}
    for rows in (rows for rows in _MEASURED_ROWS if rows <= limit):
        samples[rows] = [timed(rows)]
        if rows >= 16 and samples[rows][0] > _LINEAR_FROM * min(min(samples.values())):
            break
    for _ in range(_SWEEPS - 1):
        for rows, seconds in samples.items():
            seconds.append(timed(rows))
    return PassCosts(denoise(samples))
