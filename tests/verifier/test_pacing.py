"""When a pass starts and who is in it, on a simulated clock."""

import math

import pytest

from draftwire_verifier.core.cost_model import CostModel
from draftwire_verifier.core.pacing import Pacer
from tests.support.bench import Tree
from tests.verifier.planning import Planner


def flat():
    """Every pass takes a second, so splitting one costs a second."""
    return CostModel({1: 1.0, 64: 1.0})


def linear():
    """Rows cost the same in any pass, so splitting one is free."""
    return CostModel({1: 0.25, 64: 16.0})


def passes_of(costs, response_seconds, separate_hardware=False, count=12):
    """Returns each pass's start and requests. Request i answers in `response_seconds[i]`.

    The last request's first window comes late, which puts it out of step.
    """
    on = Planner(costs=costs)
    pacer = Pacer(on)
    windows_due = {
        on.decoding(max_wait=20, separate_hardware=separate_hardware): 0.0 for _ in response_seconds
    }
    windows_due[len(response_seconds) - 1] = 0.4
    now = 0.0
    passes = []
    while len(passes) < count:
        for seq in [seq for seq, due in windows_due.items() if due <= now]:
            on.offer(seq, Tree(), now=windows_due.pop(seq))
        decoding, wait_seconds = pacer.pace(now)
        if wait_seconds or not len(decoding):
            now = min([now + (wait_seconds or math.inf), *windows_due.values()]) + 1e-9
            continue
        passes.append((now, sorted(decoding.tolist())))
        now = pacer.last_pass_ended = now + costs.pass_seconds(len(decoding))
        for seq in decoding.tolist():
            on.commit(seq, [5], now)
            windows_due[seq] = now + response_seconds[seq]
    return passes


@pytest.mark.parametrize("separate_hardware", [False, True])
def test_requests_that_drifted_apart_come_to_share_each_pass(separate_hardware):
    passes = passes_of(flat(), [0.2, 0.25, 0.3, 0.3], separate_hardware)
    assert passes[0][1] == [0, 1, 2]
    assert [seqs for _, seqs in passes[4:]] == [[0, 1, 2, 3]] * 8
    assert passes[-1][0] - passes[-2][0] == pytest.approx(1.3)


def test_a_slow_drafter_is_not_waited_for():
    passes = passes_of(flat(), [0.1, 0.1, 8])
    assert all(seqs[:2] == [0, 1] for _, seqs in passes[3:])
    assert (passes[-1][0] - passes[3][0]) / 8 < 1.25


def test_two_groups_take_turns_and_keep_the_device_busy_if_splitting_is_cheap():
    passes = passes_of(linear(), [0.4] * 12, separate_hardware=True)[-6:]
    first, second = passes[0][1], passes[1][1]
    assert (len(first), sorted(first + second)) == (6, list(range(12)))
    assert [seqs for _, seqs in passes] == [first, second] * 3
    assert passes[-1][0] - passes[0][0] == pytest.approx(5 * 1.5)


@pytest.mark.parametrize(
    ("separate_hardware", "streams", "size"), [(True, 12, 6), (False, 12, 12), (True, 4, 4)]
)
def test_only_many_streams_whose_drafter_has_its_own_hardware_are_halved(
    separate_hardware, streams, size
):
    on = Planner(costs=linear())
    for _ in range(streams):
        on.offer(on.decoding(max_wait=20, separate_hardware=separate_hardware), Tree(), now=0.4)
    assert len(Pacer(on).pace(0.4).decoding) == size


def test_a_pass_waits_briefly_for_a_prompt_drafter_and_not_for_a_slow_or_silent_one():
    on = Planner(costs=flat())
    prompt, slow, silent, plain = (on.decoding(max_wait=wait) for wait in (20, 20, 20, 0))
    for seq, seconds in ((prompt, 0.01), (slow, 0.5)):
        on.offer(seq, Tree(), now=seconds)
    for seq in (prompt, slow, silent, plain):
        on.commit(seq, [5], now=100)
    pacer = Pacer(on)
    pacer.last_pass_ended = 100
    assert pacer.pace(100).wait_seconds == pytest.approx(0.15)
    on.offer(prompt, Tree(), now=100.01)
    decoding, wait_seconds = pacer.pace(100.01)
    assert (decoding.tolist(), wait_seconds) == ([prompt, plain], 0)


def test_nothing_is_waited_for_while_a_prompt_is_being_prefilled():
    on = Planner(costs=flat())
    on.decoding(max_wait=20)
    on.decoding(max_wait=20, window=Tree())
    pacer = Pacer(on)
    assert pacer.pace(0).wait_seconds > 0
    on.queue(5000)
    on.plan()
    assert pacer.pace(0).wait_seconds == 0
