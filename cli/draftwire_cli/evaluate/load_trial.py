"""Runs every side at the user's request rate, and searches for the rate that each can take."""

from __future__ import annotations

import math
import secrets
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

import grpc

from draftwire_cli.evaluate import measure
from draftwire_cli.evaluate.baseline import BaselineError
from draftwire_cli.evaluate.load import (
    MAX_SEARCH_RUNS,
    Goal,
    LoadPlan,
    LoadResult,
    LoadRun,
    RateSearch,
    RefusedError,
    meets_goal_alone,
)
from draftwire_cli.evaluate.measure import Timing
from draftwire_cli.evaluate.sides import PLAIN
from draftwire_cli.evaluate.trial import Trial, is_refusal_for_load


@dataclass(frozen=True)
class UnderLoad:
    """One side's figures under load. A field is None if its flag was not given, or it is unknown."""

    at_rate: LoadResult | None
    # Plain decoding's mean time for a whole reply at that rate, over this side's.
    speed_up: float | None
    # The highest rate that was tried and met the goal, or 0 if none did.
    requests_per_second_within_goal: float | None
    # Whether the search ended before any rate had missed the goal.
    may_take_more: bool
    replicas_needed: int | None


@dataclass
class LoadTrial:
    """Follows a `Trial`, whose usable prompts it sends. What it has measured is usable at any moment."""

    trial: Trial
    plan: LoadPlan
    at_rate: dict[str, LoadResult] = field(default_factory=dict)
    # A side that misses the goal even with one request at a time has None.
    searches: dict[str, RateSearch | None] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        """The most times that `run` will call `advance`."""
        runs = bool(self.plan.requests_per_second) + MAX_SEARCH_RUNS * bool(self.plan.goal)
        return runs * len(self.trial.names)

    def run(self, advance: Callable[[str], None]) -> None:
        names = [name for name in self.trial.names if self._alone(name)]
        if rate := self.plan.requests_per_second:
            for name in names:
                advance(f"{rate:g} requests a second: {name}")
                self.at_rate[name] = self._run(name, rate)
        if self.plan.goal:
            self._search(names, self.plan.goal, advance)

    def _search(self, names: list[str], goal: Goal, advance: Callable[[str], None]) -> None:
        """Runs the sides' searches in turn, so that a slow minute on the machine hurts them alike."""
        searches = {}
        for name in names:
            if meets_goal_alone(self._alone(name), goal):
                searches[name] = RateSearch(self._first_rate(name))
            else:
                self.searches[name] = None
        for number in range(MAX_SEARCH_RUNS if searches else 0):
            for name in measure.in_turn(searches, number):
                search = searches[name]
                if rate := search.next_rate:
                    advance(f"searching, at {rate:.3g} requests a second: {name}")
                    search.record(self._run(name, rate, stops_at_a_miss=True))
                if search.next_rate is None:
                    self.searches[name] = search

    def _alone(self, name: str) -> list[Timing]:
        return [timings[name] for _, timings in self.trial.alone if name in timings]

    def _first_rate(self, name: str) -> float:
        """Returns the rate at which the side would have about two requests open."""
        return 2 / statistics.mean(timing.last_token - timing.sent for timing in self._alone(name))

    def _run(self, name: str, rate: float, stops_at_a_miss: bool = False) -> LoadResult:
        samples = [sample for sample, timings in self.trial.alone if name in timings]
        salt = secrets.token_hex(8)

        def send(number: int, on_piece: Callable[[object], None]) -> Timing:
            # Different prompts share a cached prefix, as in real use. A repeated one finds nothing.
            lap, index = divmod(number, len(samples))
            try:
                return self.trial.time_under_load(name, samples[index], f"{salt}-{lap}", on_piece)
            except (BaselineError, grpc.RpcError) as error:
                if is_refusal_for_load(error):
                    raise RefusedError from error
                raise

        return LoadRun(send, rate, self.plan, stops_at_a_miss).run()

    def figures(self, name: str) -> UnderLoad | None:
        """Returns what has been measured for a side, if anything has."""
        if name not in self.at_rate and name not in self.searches:
            return None
        at_rate = self.at_rate.get(name)
        seconds = at_rate.reply_seconds_mean if at_rate else None
        plain_seconds = self.at_rate[PLAIN].reply_seconds_mean if at_rate else None
        search = self.searches.get(name)
        capacity = None
        if name in self.searches:
            capacity = search.highest_met if search else 0.0
        wanted = self.plan.requests_per_second
        return UnderLoad(
            at_rate=at_rate,
            speed_up=plain_seconds / seconds if seconds and plain_seconds else None,
            requests_per_second_within_goal=capacity,
            may_take_more=search is not None and search.lowest_missed == math.inf,
            replicas_needed=math.ceil(wanted / capacity) if wanted and capacity else None,
        )
