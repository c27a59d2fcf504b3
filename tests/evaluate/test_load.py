"""Load at a set rate, on made-up replies. No test depends on how long anything takes."""

import math
import random
import threading
import time
from itertools import pairwise

import pytest

from draftwire_cli.evaluate import tables
from draftwire_cli.evaluate.load import (
    Goal,
    LoadPlan,
    LoadResult,
    LoadRun,
    RateSearch,
    RefusedError,
    arrival_times,
)
from draftwire_cli.evaluate.load_trial import LoadTrial
from draftwire_cli.evaluate.measure import Timing
from draftwire_cli.evaluate.verdicts import conclude
from tests.evaluate.test_findings import trial_of

HOUR = 3600
# Twenty requests, all within a moment.
PLAN = LoadPlan(goal=Goal(first_token_seconds=HOUR), seconds=1e-3)


def reply(first_token_seconds, token_seconds=1):
    now = time.perf_counter()
    first_token = now + first_token_seconds
    return Timing(1, [], now, first_token, first_token + 10 * token_seconds, 10)


@pytest.mark.parametrize(("rate", "seconds", "count"), [(0.1, 30, 20), (50, 30, 1500)])
def test_arrivals_have_the_rate_and_come_at_random(rate, seconds, count):
    times = arrival_times(rate, seconds)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert len(times) == count
    assert times[-1] == pytest.approx(count / rate, rel=0.2)
    assert 0 < min(gaps) < max(gaps) / 5


def test_requests_are_sent_without_waiting_for_earlier_replies():
    everyone = threading.Barrier(20, timeout=60)

    def send(number, on_piece):
        everyone.wait()
        return reply(0, token_seconds=number)

    result = LoadRun(send, 1000, PLAN).run()
    assert (result.requests, result.overloaded, result.meets_goal) == (20, False, True)
    assert result.token_seconds_median == pytest.approx(10)
    assert result.token_seconds_p90 == pytest.approx(18)


@pytest.mark.parametrize(("slow", "meets_goal"), [(2, True), (3, False)])
def test_a_goal_needs_nine_requests_in_ten(slow, meets_goal):
    result = LoadRun(lambda number, _: reply(2 * HOUR * (number < slow)), 1000, PLAN).run()
    assert result.meets_goal is meets_goal


def test_a_refusal_ends_the_run_and_its_open_requests():
    def send(number, on_piece):
        if number == 5:
            raise RefusedError
        while True:
            on_piece(None)
            time.sleep(0.001)

    result = LoadRun(send, 1000, PLAN).run()
    assert (result.overloaded, result.meets_goal, result.reply_seconds_mean) == (True, False, None)


def test_another_failure_is_raised_and_not_counted_as_load():
    with pytest.raises(ZeroDivisionError):
        LoadRun(lambda number, _: 1 / 0, 1000, PLAN).run()


@pytest.mark.parametrize("seed", range(20))
def test_the_search_finds_a_rate_just_under_the_limit(seed):
    limit = 2 ** random.Random(seed).uniform(-4, 4)
    search = RateSearch(first_rate=1)
    while rate := search.next_rate:
        search.record(LoadResult(rate, 20, False, meets_goal=rate <= limit))
    assert limit / 1.2 <= search.highest_met <= limit


def answered(seconds, meets_goal=True):
    return LoadResult(10, 300, False, meets_goal, reply_seconds_mean=seconds)


OVERLOADED = LoadResult(10, 80, True, False)


@pytest.mark.parametrize(
    ("results", "recommended", "advice"),
    [
        ((answered(6), answered(4), answered(3)), "model", "2.00 times as fast."),
        ((answered(6), answered(4), answered(5)), "lookup", "1.50 times as fast."),
        ((answered(6), answered(4), answered(3, False)), "lookup", "1.50 times as fast."),
        ((answered(6, False), answered(6), answered(3, False)), "model", "2.00 times as fast."),
        ((answered(6), answered(5.9), answered(8)), None, "Do not speculate at 10 requests"),
        ((answered(6), OVERLOADED, OVERLOADED), None, "With one stream, model is 3.00 times"),
        ((OVERLOADED, answered(9), OVERLOADED), "lookup", "and plain decoding does not."),
        ((OVERLOADED, OVERLOADED, OVERLOADED), "model", "one pair does not keep up."),
        ((answered(6), answered(4)), "model", "Use model: 3.00 times"),  # interrupted
    ],
)
def test_the_users_rate_decides_the_recommendation(results, recommended, advice):
    trial = trial_of(lookup=[2, 2, 2], model=[3, 3, 3])
    at_rate = dict(zip(trial.names, results, strict=False))
    findings = conclude(trial, True, LoadTrial(trial, LoadPlan(10, Goal(token_seconds=1)), at_rate))
    assert findings.recommended == recommended
    assert advice in findings.recommendation


def test_the_gain_and_the_replicas_at_a_rate():
    trial = trial_of(lookup=[2, 2, 2], slow=[1, 1, 1])
    load = LoadTrial(trial, LoadPlan(10, Goal(token_seconds=1)))
    load.at_rate = {
        "plain": LoadResult(10, 300, False, True, reply_seconds_mean=6),
        "lookup": LoadResult(10, 300, False, True, reply_seconds_mean=4),
        "slow": LoadResult(10, 80, True, False),
    }
    load.searches = {
        "plain": RateSearch(1, 3, 3.5),
        "lookup": RateSearch(1, 128, math.inf),
        "slow": None,
    }
    findings = conclude(trial, True, load)
    assert findings.recommendation.endswith("a whole reply is 1.50 times as fast.")
    shown = {table.title: table.rows for table in tables.tables(findings)}
    assert shown["At 10 requests a second"][:2] == [
        ["Speed-up", "1.00", "1.50", "-"],
        ["Keeps up", "yes", "yes", "no"],
    ]
    assert shown["With 90% of requests within the goal"] == [
        ["Requests a second", "3", "at least 128", "0"],
        ["Replicas for your rate", "4", "1", "-"],
    ]
