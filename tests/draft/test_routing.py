"""Choosing a model and a replica, and backing off between attempts."""

from collections import Counter

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftwire import Credentials
from draftwire.recovery import Recovery
from draftwire.v1.verifier_pb2 import GetModelInfoResponse
from draftwire_draft.fleet.replica import Replica
from draftwire_draft.fleet.routing import Router, newest_model


@pytest.fixture(scope="module")
def replica():
    def make(name, model="a", since=0, streams=0):
        made = Replica(str(name), unused, Credentials())
        made.saw(
            GetModelInfoResponse(fingerprint=model, ready_since={"seconds": since}, max_running=4)
        )
        made.streams = streams
        return made

    with grpc.insecure_channel("unix:unused") as unused:
        yield make


@given(st.integers(1, 6), st.lists(st.sampled_from("abc"), max_size=80))
def test_no_replica_exceeds_the_load_bound_however_hot_a_conversation(replica, count, keys):
    replicas = [replica(name) for name in range(count)]
    router = Router()
    for placed, key in enumerate(keys):
        chosen = router.choose(replicas, "a", key, ())
        assert chosen.load <= 1.25 * placed / count + 1
        chosen.streams += 1
        router.settle(key, chosen)


def test_conversations_spread_evenly_and_only_a_lost_replicas_move(replica):
    replicas = [replica(name) for name in range(4)]
    before, after = (
        [Router().choose(fleet, "a", str(key), ()).name for key in range(1000)]
        for fleet in (replicas, replicas[1:])
    )
    assert min(Counter(before).values()) > 200
    assert {old for old, new in zip(before, after, strict=True) if old != new} == {"0"}


def test_a_conversation_stays_where_it_spilled_to(replica):
    replicas = [replica(name) for name in range(2)]
    router = Router()
    home = router.choose(replicas, "a", "key", ())
    home.streams = 9
    router.settle("key", spill := router.choose(replicas, "a", "key", ()))
    home.streams = 0
    assert router.choose(replicas, "a", "key", ()) is spill is not home


def test_the_new_model_takes_requests_until_it_is_full_even_if_an_old_replica_restarts(replica):
    old = [replica(0, "old", since=1), replica(1, "old", since=9)]
    assert newest_model([*old, replica(2, "new", since=5, streams=3)]) == "new"
    assert newest_model([*old, replica(2, "new", since=5, streams=4)]) == "old"
    assert newest_model([*old, replica(2, "new", since=5)], avoided=["new"]) == "old"
    assert newest_model([]) is None


def test_backoff_is_jittered_grows_and_is_capped():
    recovery = Recovery()
    longest = []
    for _ in range(12):
        recovery.failed()
        delays = {recovery.backoff() for _ in range(200)}
        assert len(delays) > 190
        longest.append(max(delays))
    assert longest[0] <= 0.02 < 0.5 < longest[-1] <= 1
    assert not recovery.is_harmful


def test_time_in_a_queue_does_not_count_as_time_without_a_server():
    now = 0
    recovery = Recovery(clock=lambda: now)
    recovery.failed(was_taken=True)
    now = 100
    assert recovery.seconds > 99
    recovery.failed(was_taken=True, warned=True)
    assert recovery.seconds == 0
    assert recovery.is_harmful is False
