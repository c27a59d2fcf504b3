"""Each second of a generation goes to the thing that it waited for."""

import random

import pytest

from draftwire_draft.generation.stopwatch import Phase, Stopwatch

EVENTS = {
    "sent": Stopwatch.sent,
    "admitted": Stopwatch.admitted,
    "pass": lambda stopwatch: stopwatch.committed(1),
    "preempted": lambda stopwatch: stopwatch.begin(Phase.PREEMPTED),
    "lost": Stopwatch.lost_verifier,
    "paused": lambda stopwatch: stopwatch.begin(Phase.CLIENT),
    "end": Stopwatch.stop,
}
START = "1 sent 10 admitted 100 pass"


def timed(script):
    """A script is events, each after the seconds that pass before it. A pass takes 1 s."""
    now = 0
    stopwatch = Stopwatch(0, lambda: now)
    words = script.split()
    for seconds, event in zip(words[::2], words[1::2], strict=True):
        now += float(seconds)
        EVENTS[event](stopwatch)
    return {str(phase): seconds for phase, seconds in stopwatch.seconds.items() if seconds}


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("3 pass 3 pass 0 end", {"decode": 2, "window_wait": 4}),
        ("0.25 pass 0 end", {"decode": 0.25}),
        ("0 preempted 20 admitted 5 pass 0 end", {"preempted": 25}),
        ("1 pass 30 lost 2 sent 3 admitted 4 pass 0 end", {"decode": 1, "failover": 39}),
        ("0 paused 50 sent 1 admitted 2 pass 0 end", {"client": 53}),
    ],
)
def test_what_happens_after_the_first_token(rest, expected):
    assert timed(f"{START} {rest}") == {"prepare": 1, "queue": 10, "prefill": 100, **expected}


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("1 sent 30 end", {"queue": 30}),
        ("1 lost 3 lost 1 sent 2 admitted 5 pass 0 end", {"failover": 4, "queue": 2, "prefill": 5}),
        (
            "1 sent 30 lost 1 sent 2 admitted 5 pass 0 end",
            {"failover": 31, "queue": 2, "prefill": 5},
        ),
        ("1 sent 7 pass 0 end", {"prefill": 7}),
    ],
)
def test_what_happens_before_it(script, expected):
    assert timed(script) == {"prepare": 1, **expected}


def test_the_phases_always_add_up_to_the_whole():
    rng = random.Random(0)
    for _ in range(300):
        events = [*rng.choices([name for name in EVENTS if name != "end"], k=12), "end"]
        gaps = [3 * rng.random() for _ in events]
        seconds = timed(" ".join(f"{gap} {event}" for gap, event in zip(gaps, events, strict=True)))
        assert min(seconds.values()) > 0
        assert sum(seconds.values()) == pytest.approx(sum(gaps))
