"""VerifyBatch as a drafter in another language would use it."""

import asyncio
import gc
import math
from collections import defaultdict
from contextlib import AsyncExitStack, asynccontextmanager

import grpc
import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from draftwire import FINISH_REASON_LENGTH
from draftwire.durations import to_duration
from draftwire.errors import RequestError
from draftwire.v1 import verifier_pb2 as pb
from draftwire.v1.verifier_pb2_grpc import VerifierServiceStub
from draftwire_serving import wire
from draftwire_serving.parsing import MAX_FIELDS, MAX_NUMBERS
from draftwire_serving.telemetry import Telemetry
from draftwire_verifier.api.generation import Generation
from tests.support.bench import Tree, chain, start_message, wrong
from tests.support.passes import delay_passes, observe_passes, passes_held
from tests.support.services import eventually, running_verifier, verifier_config
from tests.support.tiny import PROMPT, VOCABULARY

GREEDY = {"temperature": 0, "ignore_eos": True}
LENGTH = 12
AT = len(PROMPT) + 1
TOKEN = {"authorization": "Bearer secret"}
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
MAX_RUNNING, MAX_QUEUED = 3, 1


def start(generation_id, prompt=PROMPT, max_wait=20, metadata=TOKEN, timeout=None, **options):
    message = start_message(prompt, **{"max_tokens": LENGTH, **GREEDY, **options})
    message.max_wait.CopyFrom(to_duration(max_wait))
    timeout = timeout and to_duration(timeout)
    return pb.BatchStart(id=generation_id, start=message, metadata=metadata, timeout=timeout)


def windows(trees, position=AT, max_wait=math.nan):
    """`trees` are by generation id."""
    return pb.WindowBatch(
        ids=trees,
        positions=[position] * len(trees),
        max_waits=[max_wait] * len(trees),
        sizes=[len(tree.token_ids) for tree in trees.values()],
        token_ids=[token for tree in trees.values() for token in tree.token_ids],
        parents=[parent for tree in trees.values() for parent in tree.parents],
        confidences=[1 for tree in trees.values() for _ in tree.parents],
    )


class Caller:
    """One call, and all that has come on it."""

    def __init__(self, call):
        self.call = call
        self.messages = []
        self.started = set()
        self.outputs = defaultdict(list)
        self.finished = {}
        self.errors = {}

    async def send(self, **fields):
        await self.call.write(pb.VerifyBatchRequest(**fields))

    async def until(self, condition):
        while not condition():
            assert await self.read(), "the call ended"

    async def read(self):
        message = await self.call.read()
        if message is grpc.aio.EOF:
            return False
        self.messages.append(message)
        self.started |= {started.id for started in message.started}
        if message.HasField("verdicts"):
            verdicts = wire.read_verdicts(message.verdicts)
            for row, token_ids in enumerate(verdicts.committed()):
                generation_id = verdicts.request_ids[row]
                assert generation_id in self.started
                self.outputs[generation_id] += token_ids
                if reason := verdicts.finish_reasons[row]:
                    self.finished[generation_id] = reason
        for failure in message.failures:
            self.errors[failure.id] = RequestError.from_status(Status.FromString(failure.status))
        return True

    async def open(self, *starts):
        """Returns when each generation has its first token, or has failed."""
        await self.send(starts=starts)
        await self.until(lambda: all(self.outputs[s.id] or s.id in self.errors for s in starts))

    async def finish(self):
        """Half-closes the call, and reads it to its end."""
        await self.call.done_writing()
        while await self.read():
            pass

    @property
    def codes(self):
        return {generation_id: error.code.name for generation_id, error in self.errors.items()}


@asynccontextmanager
async def calling(verifier, options=()):
    async with grpc.aio.insecure_channel(verifier.address, options) as channel:
        stub = VerifierServiceStub(channel)
        yield Caller(stub.VerifyBatch(metadata=list(TOKEN.items()), timeout=30))


@pytest.fixture(scope="module")
def spans():
    return InMemorySpanExporter()


@pytest.fixture(scope="module")
async def verifier(target, spans):
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    config = verifier_config(target, token="secret", max_running=MAX_RUNNING, max_queued=MAX_QUEUED)
    async with running_verifier(config, Telemetry(provider.get_tracer("test"))) as running:
        yield running


@pytest.fixture
async def caller(verifier):
    """On the way out it checks that the call left nothing behind."""
    async with calling(verifier) as caller:
        yield caller
    await eventually(lambda: not verifier.engine.sequences.seq_of)
    await eventually(lambda: verifier.dispatcher.load() == (0, 0, 0))


@pytest.fixture(scope="module")
def truth(oracle):
    return oracle.generate(PROMPT, LENGTH, **GREEDY)


async def test_one_message_of_windows_gets_one_message_of_verdicts(caller, truth):
    await caller.open(start(1), start(2), start(2**64 - 1))
    assert caller.messages[0].verifier_id
    siblings = Tree([wrong(truth[1]), truth[1]], [-1, -1])
    await caller.send(windows=windows({1: chain(truth[1:4]), 2: siblings, 2**64 - 1: Tree()}))
    await caller.read()
    verdicts = caller.messages[-1].verdicts
    rows = zip(verdicts.ids, verdicts.verified_nodes, verdicts.num_accepted, strict=True)
    assert sorted(rows) == [(1, 3, 3), (2, 2, 1), (2**64 - 1, 0, 0)]

    # Their max_wait is 20 s, so they end in time only because the call is half-closed.
    await caller.finish()
    assert list(caller.outputs.values()) == [truth] * 3
    assert set(caller.finished.values()) == {FINISH_REASON_LENGTH}


async def test_two_calls_may_use_the_same_id(verifier, caller, oracle, truth):
    async with calling(verifier) as other:
        await caller.open(start(1))
        await other.open(start(1, PROMPT[:4], top_logprobs=2))
        await asyncio.gather(caller.finish(), other.finish())
    assert caller.outputs[1] == truth
    assert other.outputs[1] == oracle.generate(PROMPT[:4], LENGTH, **GREEDY)
    assert sum(len(message.verdicts.logprobs) for message in other.messages) == 3 * LENGTH


async def test_a_generation_is_cancelled_or_times_out_by_itself(verifier, caller, truth):
    await caller.open(start(1), start(2), start(3, timeout=1))
    await caller.send(cancelled=[2, 2, 99])
    await caller.until(lambda: caller.errors)
    await eventually(lambda: len(verifier.engine.sequences.seq_of) == 1)
    await caller.send(windows=windows({2: chain([5]), 3: chain([-7])}))
    await caller.finish()
    assert caller.codes == {3: "DEADLINE_EXCEEDED"}
    assert caller.outputs == {1: truth, 2: truth[:1], 3: truth[:1]}


async def test_a_generation_is_refused_or_fails_by_itself(verifier, caller, truth):
    bad_grammar = start(5, ignore_eos=False)
    bad_grammar.start.grammar = "start: ("
    own_heartbeat = start(6)
    own_heartbeat.start.heartbeat_interval.FromSeconds(1)
    with observe_passes(
        verifier.engine.runner, lambda segments: 1 / all(s.token_ids != [7, 7] for s in segments)
    ):
        await caller.open(start(1), start(2, [7, 7]), start(3, top_p=7), start(4, metadata={}))
    await caller.open(bad_grammar, own_heartbeat, start(7, metadata={"authorization": "Bearer x"}))
    await caller.finish()
    assert caller.outputs[1] == truth
    fields = {number: getattr(caller.errors[number], "field", None) for number in (3, 5, 6)}
    assert fields == {3: "sampling.top_p", 5: "grammar", 6: "start.heartbeat_interval"}
    codes = [caller.codes[number] for number in (2, 4, 7)]
    assert codes == ["INTERNAL", "UNAUTHENTICATED", "UNAUTHENTICATED"]
    assert caller.started == {1, 2}


async def test_each_generation_has_its_own_trace(caller, spans):
    def traced(number):
        parent = f"00-{number:032x}-{number:016x}-01"
        return start(number, metadata=TOKEN | {"traceparent": parent, "x-request-id": f"r{number}"})

    await caller.open(traced(1), traced(2))
    await caller.send(cancelled=[2])
    await caller.finish()
    for number, code in ((1, "OK"), (2, "CANCELLED")):
        trace = [span for span in spans.get_finished_spans() if span.context.trace_id == number]
        (root,) = [span for span in trace if span.parent.span_id == number]
        assert root.attributes["draftwire.request_id"] == f"r{number}"
        assert root.attributes["rpc.status_code"] == code
        assert {"queue", "prefill"} <= {span.name for span in trace}


@pytest.mark.parametrize(
    ("field", "tree"),
    [
        ("window.token_ids", chain([VOCABULARY])),
        ("window.token_ids", chain([5] * 257)),
        ("window.token_ids", Tree([5, 5], [-1, -1])),
        ("window.parents", Tree([5, 6], [1, 0])),
    ],
)
async def test_a_bad_window_ends_only_its_own_generation(caller, truth, field, tree):
    await caller.open(start(1), start(2), start(3))
    await caller.send(windows=windows({1: chain(truth[1:3]), 2: tree, 3: chain(truth[1:5])}))
    await caller.until(lambda: caller.errors and len(caller.outputs[3]) > 1)
    assert {number: error.field for number, error in caller.errors.items()} == {2: field}
    assert caller.outputs == {1: truth[:4], 2: truth[:1], 3: truth[:6]}


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("starts.id", {"starts": [start(1)]}),
        ("heartbeat_interval", {"heartbeat_interval": to_duration(0.001)}),
        ("window.positions", {"windows": {"ids": [1]}}),
        (
            "window.token_ids",
            {"windows": {"ids": [1], "positions": [0], "max_waits": [0], "sizes": [2**32 - 1]}},
        ),
        ("window.ids", {"windows": windows(dict.fromkeys(range(5000), Tree()))}),
        ("starts", {"starts": [{"id": 2}] * 1025}),
        ("starts", {"starts": [{"id": 2}] * 100_000}),
        ("cancelled", {"cancelled": [2] * (MAX_NUMBERS + 1)}),
        ("windows.confidences", {"windows": {"confidences": [1] * (MAX_NUMBERS + 1)}}),
        (
            "starts.start.stopping.stop_strings",
            {"starts": [{"start": {"stopping": {"stop_strings": [""] * MAX_FIELDS}}}]},
        ),
    ],
)
async def test_a_message_that_no_one_generation_is_to_blame_for_ends_the_call(
    caller, field, message
):
    await caller.open(start(1))
    await caller.send(**message)
    assert await caller.call.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert (await caller.call.details()).startswith(f"{field}:")


async def test_a_huge_grammar_or_metadata_ends_only_its_own_generation(caller, truth):
    huge_grammar = start(2)
    huge_grammar.start.grammar = "a" * (2 << 20)
    await caller.open(start(1), huge_grammar, start(3, metadata={**TOKEN, "a": "a" * 20_000}))
    await caller.finish()
    fields = {number: error.field for number, error in caller.errors.items()}
    assert (fields, caller.outputs[1]) == ({2: "grammar", 3: "starts.metadata"}, truth)


async def test_an_empty_batch_and_a_window_that_comes_with_its_start_are_harmless(caller, truth):
    await caller.send(windows=pb.WindowBatch())
    early = windows({1: chain([5])}, position=len(PROMPT), max_wait=0)
    await caller.send(starts=[start(1)], windows=early)
    await caller.until(lambda: caller.finished)
    assert caller.outputs[1] == truth


async def test_a_generation_that_was_resumed_at_its_end_finishes_at_once(caller, truth):
    await caller.send(starts=[start(1, output=truth)])
    await caller.finish()
    assert (caller.outputs, caller.finished) == ({1: []}, {1: FINISH_REASON_LENGTH})


async def test_a_place_and_an_id_are_free_as_soon_as_their_generation_ends(caller, truth):
    await caller.send(starts=[start(number) for number in range(MAX_RUNNING + MAX_QUEUED)])
    await caller.until(lambda: len(caller.outputs) == MAX_RUNNING and 3 in caller.started)
    for _ in range(10):
        caller.started.remove(3)
        await caller.send(cancelled=[3])
        await caller.send(starts=[start(3)])
        await caller.until(lambda: 3 in caller.started or caller.errors)
    await caller.send(cancelled=[0, 3])
    for _ in range(10):
        await caller.send(starts=[start(4, max_wait=0)])
        await caller.until(lambda: caller.finished or caller.errors)
        assert (caller.outputs.pop(4), caller.errors) == (truth, {})
        caller.finished.clear()


async def test_starts_past_the_limit_are_refused_in_messages_of_bounded_size(caller):
    limit = MAX_RUNNING + MAX_QUEUED
    await caller.send(
        heartbeat_interval=to_duration(0.05), starts=[start(number) for number in range(600)]
    )
    await caller.until(lambda: len(caller.errors) == 600 - limit)
    refusals = {(error.code.name, error.retry_after) for error in caller.errors.values()}
    assert refusals == {("RESOURCE_EXHAUSTED", 1)}
    assert max(len(message.failures) for message in caller.messages) <= 256
    await caller.until(lambda: caller.messages[-1].heartbeat.queued == [limit - 1])


async def test_heartbeats_come_during_a_long_pass(verifier, caller):
    with passes_held(verifier):
        await caller.send(heartbeat_interval=to_duration(0.05), starts=[start(1)])
        await caller.until(
            lambda: any(m.heartbeat.progress.step_age.nanos > 2e8 for m in caller.messages)
        )
    assert not caller.outputs


async def test_a_dropped_call_leaves_no_generation_for_the_garbage_collector(verifier):
    def generations():
        return sum(type(thing) is Generation for thing in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        async with calling(verifier) as caller:
            await caller.open(start(1), start(2), start(3))
            assert generations() == 3
        await eventually(lambda: not verifier.engine.sequences.seq_of)
        await eventually(lambda: not generations(), seconds=5)
    finally:
        gc.enable()


async def test_an_idle_call_is_ended(verifier, monkeypatch):
    monkeypatch.setattr(verifier.limits, "idle_seconds", 0.1)
    async with calling(verifier) as caller:
        await caller.read()
        assert await caller.call.code() == grpc.StatusCode.OK


async def test_a_slow_reader_is_paused_without_its_cache_and_loses_nothing(
    verifier, caller, monkeypatch
):
    monkeypatch.setattr(verifier.limits, "max_unread", 10)
    options = {"max_wait": 0, "max_tokens": 200, "top_logprobs": 20, "temperature": 1, "seed": 1}
    tables = verifier.engine.scheduler.tables
    async with calling(verifier, SMALL_WINDOW) as slow:
        steps = verifier.engine.watchdog.steps
        with delay_passes(verifier.engine.runner, 0.002):
            await slow.open(start(1, **options), start(2, **options))
            await eventually(lambda: tables.usage == 0)
        assert verifier.engine.watchdog.steps - steps < 150
        await caller.open(start(1, **options))
        await caller.finish()
        await slow.finish()
    assert len(caller.outputs[1]) == 200
    assert slow.outputs[1] == slow.outputs[2] == caller.outputs[1]


async def test_draining_finishes_what_it_can_and_sends_the_rest_elsewhere(target, truth):
    async with AsyncExitStack() as stack:
        config = verifier_config(target, grace_period=2)
        verifier = await stack.enter_async_context(running_verifier(config))
        async with calling(verifier) as caller:
            await caller.send(heartbeat_interval=to_duration(0.05))
            await caller.open(start(1), start(2))
            stopping = asyncio.create_task(stack.aclose())
            await caller.until(lambda: caller.messages[-1].heartbeat.stopping)
            await caller.send(starts=[start(3)], windows=windows({1: Tree()}, max_wait=0))
            while await caller.read():
                pass
            await stopping
    assert caller.outputs == {1: truth, 2: truth[:1]}
    assert caller.codes == {2: "UNAVAILABLE", 3: "UNAVAILABLE"}
    assert [error.retry_after for error in caller.errors.values()] == [0, 0]
