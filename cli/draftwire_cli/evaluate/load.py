"""Sends requests at a set rate whatever the server does, and finds the highest that meets a goal."""

from __future__ import annotations

import itertools
import math
import random
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from draftwire_cli.evaluate.measure import Timing, quantile

GOAL_SHARE = 0.9
"""A rate meets a goal if this share of its requests do."""

# With fewer requests than this, one slow reply would decide the 90th percentile.
_MIN_REQUESTS = 20
# A side that has this many requests open is not keeping up. Each takes a thread here.
_MAX_OPEN_REQUESTS = 1024
# The search ends when the rates that meet and miss the goal are this close, or after this many runs.
_SEARCH_PRECISION = 1.2
MAX_SEARCH_RUNS = 8


class RefusedError(Exception):
    """A side has refused a request because of its load."""


class _AbandonedError(Exception):
    """The run no longer needs this reply."""


Send = Callable[[int, Callable[[object], None]], Timing]
"""Times the request with this number, and calls the function with each piece of its reply."""


@dataclass(frozen=True)
class Goal:
    """The longest acceptable wait for a reply's first token, and mean wait for each later one."""

    first_token_seconds: float | None = None
    token_seconds: float | None = None

    def is_met(self, latency: Latency) -> bool:
        limits = (
            (latency.first_token_seconds, self.first_token_seconds),
            (latency.token_seconds, self.token_seconds),
        )
        return all(limit is None or seconds <= limit for seconds, limit in limits)


@dataclass(frozen=True)
class LoadPlan:
    """The user's request rate and latency goal, either of which may be absent."""

    requests_per_second: float | None = None
    goal: Goal | None = None
    seconds: float = 30.0  # for which requests keep arriving, in each run


@dataclass(frozen=True)
class Latency:
    """One request's times. They count from when it was due, so a late sender hides nothing."""

    first_token_seconds: float
    token_seconds: float
    reply_seconds: float

    @classmethod
    def of(cls, timing: Timing, due: float) -> Latency:
        decoding_seconds = timing.last_token - timing.first_token
        return cls(
            timing.first_token - due,
            decoding_seconds / max(timing.later_tokens, 1),
            timing.last_token - due,
        )


@dataclass(frozen=True)
class LoadResult:
    """How one side answered at one rate. An overloaded side has no times."""

    requests_per_second: float
    requests: int
    overloaded: bool
    # None if there is no goal.
    meets_goal: bool | None
    reply_seconds_mean: float | None = None
    first_token_seconds_median: float | None = None
    first_token_seconds_p90: float | None = None
    token_seconds_median: float | None = None
    token_seconds_p90: float | None = None


def arrival_times(requests_per_second: float, seconds: float) -> list[float]:
    """Returns seeded Poisson arrivals, scaled so that their mean rate is exactly the one given."""
    count = max(_MIN_REQUESTS, round(requests_per_second * seconds))
    rng = random.Random(0)
    ends = list(itertools.accumulate(rng.expovariate(1) for _ in range(count)))
    scale = count / requests_per_second / ends[-1]
    return [0.0, *(end * scale for end in ends[:-1])]


class LoadRun:
    """One side at one rate. It ends early if the side refuses a request or falls far behind.

    With `stops_at_a_miss`, it also ends once too many requests have missed the goal.
    """

    def __init__(
        self, send: Send, requests_per_second: float, plan: LoadPlan, stops_at_a_miss: bool = False
    ) -> None:
        self._send = send
        self._rate = requests_per_second
        self._goal = plan.goal
        self._arrivals = arrival_times(requests_per_second, plan.seconds)
        self._allowed_misses = len(self._arrivals) - math.ceil(GOAL_SHARE * len(self._arrivals))
        self._stops_at_a_miss = stops_at_a_miss
        self._latencies: list[Latency] = []
        self._misses: list[Latency] = []
        self._failures: list[Exception] = []
        self._abandoned = threading.Event()

    def run(self) -> LoadResult:
        started = time.perf_counter()
        threads: list[threading.Thread] = []
        for number, offset in enumerate(self._arrivals):
            due = started + offset
            if len(threads) - len(self._latencies) >= _MAX_OPEN_REQUESTS:
                self._abandoned.set()
            if self._abandoned.wait(due - time.perf_counter()):
                break
            # A daemon thread does not hold up Ctrl-C.
            threads.append(threading.Thread(target=self._request, args=(number, due), daemon=True))
            threads[-1].start()
        for thread in threads:
            thread.join()
        if self._failures:
            raise self._failures[0]
        return self._result(len(threads))

    def _request(self, number: int, due: float) -> None:
        try:
            latency = Latency.of(self._send(number, self._raise_if_abandoned), due)
        except (RefusedError, _AbandonedError):
            self._abandoned.set()
        except Exception as error:
            self._failures.append(error)
            self._abandoned.set()
        else:
            self._record(latency)

    def _raise_if_abandoned(self, _: object) -> None:
        if self._abandoned.is_set():
            raise _AbandonedError

    def _record(self, latency: Latency) -> None:
        self._latencies.append(latency)
        if self._goal and not self._goal.is_met(latency):
            self._misses.append(latency)
        if self._stops_at_a_miss and len(self._misses) > self._allowed_misses:
            self._abandoned.set()

    def _result(self, num_sent: int) -> LoadResult:
        overloaded = len(self._latencies) < len(self._arrivals)
        meets_goal = not overloaded and len(self._misses) <= self._allowed_misses
        outcome = (self._rate, num_sent, overloaded, meets_goal if self._goal else None)
        if overloaded:
            return LoadResult(*outcome)
        first_tokens = [latency.first_token_seconds for latency in self._latencies]
        later_tokens = [latency.token_seconds for latency in self._latencies]
        return LoadResult(
            *outcome,
            reply_seconds_mean=statistics.mean(each.reply_seconds for each in self._latencies),
            first_token_seconds_median=quantile(first_tokens, 0.5),
            first_token_seconds_p90=quantile(first_tokens, 0.9),
            token_seconds_median=quantile(later_tokens, 0.5),
            token_seconds_p90=quantile(later_tokens, 0.9),
        )


def meets_goal_alone(timings: Sequence[Timing], goal: Goal) -> bool:
    """Returns whether requests that ran one at a time meet the goal. If not, no rate does."""
    num_met = sum(goal.is_met(Latency.of(timing, timing.sent)) for timing in timings)
    return num_met >= GOAL_SHARE * len(timings)


@dataclass
class RateSearch:
    """Doubles or halves a rate until the goal's outcome changes, and then bisects."""

    first_rate: float
    highest_met: float = 0.0
    lowest_missed: float = math.inf
    runs: int = 0

    @property
    def next_rate(self) -> float | None:
        """The rate to try next, or None when the search is over."""
        if (
            self.runs == MAX_SEARCH_RUNS
            or self.lowest_missed <= _SEARCH_PRECISION * self.highest_met
        ):
            return None
        if self.lowest_missed == math.inf:
            return 2 * self.highest_met or self.first_rate
        if self.highest_met == 0:
            return self.lowest_missed / 2
        return math.sqrt(self.highest_met * self.lowest_missed)

    def record(self, result: LoadResult) -> None:
        self.runs += 1
        if result.meets_goal:
            self.highest_met = result.requests_per_second
        else:
            self.lowest_missed = result.requests_per_second
