"""Times passes at start-up, which gives the cost model its first table and warms the model up."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence

from draftwire_engine.batch import synthetic_segment
from draftwire_engine.cache.blocks import BLOCK_SLOTS
from draftwire_engine.runner import Runner
from draftwire_verifier.core.cost_model import CostModel

_MEASURED_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 64, 128, 256, 512, 1024, 2048)
_SWEEPS = 4
# A slow pass varies little. Once timing has taken this long, only disturbed sizes are timed again.
_ENOUGH_SECONDS = 0.75
# A size was disturbed if it took this many times as long as the other sizes allow.
_TOLERANCE = 1.12
# A pass of at least these rows that takes this many times the cheapest is bound by arithmetic. Larger
# ones extrapolate from it.
_MIN_LINEAR_ROWS = 16
_LINEAR_FROM = 3.0
# The cost of context is measured on a pass of these rows, behind at most this many tokens.
_DEEP_ROWS = 8
_DEEP_CONTEXT = 2048


def measure_costs(runner: Runner, max_rows: int) -> CostModel:
    """Times passes of several sizes, on the model's miniature if it has one.

    The cache must still be empty, since the passes write into it.
    """
    miniature = runner.model.miniature
    time_pass = runner.time_miniature if miniature else runner.time_pass
    share = miniature.share if miniature else 1.0

    def timed(rows: int, context: int = 0) -> float:
        return time_pass([synthetic_segment(rows, runner.model.vocab_size, context=context)])

    longest = min(runner.model.context_length, runner.cache.block_count * BLOCK_SLOTS)
    timed(1)
    samples: dict[int, list[float]] = {}
    for rows in _MEASURED_ROWS:
        if rows > min(max_rows, longest):
            break
        if rows > _DEEP_ROWS and rows.bit_count() > 1 and _has_had_enough(samples):
            continue
        samples[rows] = [timed(rows)]
        cheapest = min(seconds for (seconds,) in samples.values())
        if rows >= _MIN_LINEAR_ROWS and samples[rows][0] > _LINEAR_FROM * cheapest:
            break
    for _ in range(_SWEEPS - 1):
        for rows in _disturbed_sizes(samples) if _has_had_enough(samples) else samples:
            samples[rows].append(timed(rows))

    context = min(_DEEP_CONTEXT, longest - _DEEP_ROWS)
    seconds_per_context_token = 0.0
    if _DEEP_ROWS in samples and context > 0:
        repeats = min(len(samples[_DEEP_ROWS]), _SWEEPS - 1)
        deep = min(timed(_DEEP_ROWS, context) for _ in range(repeats))
        extra = max(0.0, deep - min(samples[_DEEP_ROWS]))
        seconds_per_context_token = extra / (_DEEP_ROWS * context)
    seconds_by_rows = {rows: seconds / share for rows, seconds in denoise(samples).items()}
    return CostModel(seconds_by_rows, seconds_per_context_token / share, runner.graph_sizes)


def _has_had_enough(samples: Mapping[int, Sequence[float]]) -> bool:
    return sum(map(sum, samples.values())) > _ENOUGH_SECONDS


def _disturbed_sizes(samples: Mapping[int, Sequence[float]]) -> list[int]:
    """Returns the sizes that took longer than a larger one, or longer for each row than a smaller one."""
    best = {rows: min(seconds) for rows, seconds in samples.items()}

    def bound(rows: int) -> float:
        return min(seconds * max(1.0, rows / other) for other, seconds in best.items())

    return [rows for rows, seconds in best.items() if seconds > _TOLERANCE * bound(rows)]


def denoise(samples: Mapping[int, Sequence[float]]) -> dict[int, float]:
    """Returns one time for each size, from a few noisy ones.

    A size that looked slow by chance would never be tried again. So a curve is fitted to all samples,
    flat up to a knee and then linear, and a size leaves that curve only as far as all its samples do.
    """

    def fit(knee: float, sharpness: int) -> tuple[float, dict[int, float]]:
        shape = {rows: (1 + (rows / knee) ** sharpness) ** (1 / sharpness) for rows in samples}
        levels = [math.log(seconds / shape[rows]) for rows in samples for seconds in samples[rows]]
        level = statistics.median(levels)
        error = sum(abs(other - level) for other in levels)
        return error, {rows: math.exp(level) * value for rows, value in shape.items()}

    # The knees run from 1 row to about 5,000.
    fits = (fit(1.1**step, sharpness) for step in range(90) for sharpness in (1, 2, 4, 8))
    _, curve = min(fits, key=lambda candidate: candidate[0])
    return {rows: min(max(curve[rows], min(times)), max(times)) for rows, times in samples.items()}
