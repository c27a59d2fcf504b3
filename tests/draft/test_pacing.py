"""When generations get their turns to write."""

import asyncio
import time
from functools import partial

from draftwire_draft.generation.pacing import ResponsePacer
from tests.support.services import eventually

NEVER = {"rate": 1e-6, "max_delay": 1e6}


async def iterations(count):
    for _ in range(count):
        await asyncio.sleep(0)


def ask_for_turns(ask, names, woken):
    for name in names:
        ask(partial(woken.append, name))


async def test_a_small_batch_goes_at_once_in_slices_and_the_rest_waits_for_the_rate():
    pacer = ResponsePacer(**NEVER)
    woken = []
    ask_for_turns(pacer.ask, range(100), woken)
    await iterations(1)
    assert woken == [0, 1]
    await iterations(100)
    assert woken == list(range(32))


async def test_first_and_last_tokens_pass_the_queue_the_rate_and_a_hold():
    pacer = ResponsePacer(**NEVER)
    woken = []
    ask_for_turns(pacer.ask, range(100), woken)
    await iterations(100)
    woken.clear()
    pacer.hold()
    ask_for_turns(pacer.ask_urgently, "abcdefghij", woken)
    await iterations(5)
    assert "".join(woken) == "abcdefghij"


async def test_turns_come_in_order_and_no_faster_than_the_rate():
    began = time.monotonic()
    pacer = ResponsePacer(rate=1000, max_delay=1e6)
    woken = []
    ask_for_turns(pacer.ask, range(232), woken)
    await eventually(lambda: len(woken) == 232)
    assert woken == list(range(232))
    assert time.monotonic() - began >= 0.2


async def test_the_rate_gives_way_to_the_longest_delay():
    pacer = ResponsePacer(rate=1e-6, max_delay=0.05)
    woken = []
    ask_for_turns(pacer.ask, range(500), woken)
    await eventually(lambda: len(woken) == 500)


async def test_turns_wait_for_the_drafters_windows_but_not_for_ever():
    pacer = ResponsePacer(**NEVER, hold_seconds=1e6)
    woken = []
    pacer.hold()
    ask_for_turns(pacer.ask, "a", woken)
    await iterations(10)
    assert woken == []
    pacer.release()
    await iterations(1)
    assert woken == ["a"]

    pacer = ResponsePacer(**NEVER, hold_seconds=0.01)
    pacer.hold()
    ask_for_turns(pacer.ask, "b", woken)
    await eventually(lambda: woken == ["a", "b"])
