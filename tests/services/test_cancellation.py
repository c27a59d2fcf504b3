"""A request's state lives exactly as long as its stream, with no help from the garbage collector."""

import asyncio
import gc

import grpc
import pytest

from draftwire import build_request
from draftwire.v1.generation_pb2_grpc import GenerationServiceStub
from tests.support.cluster import disturbed, failure_of, watch_generations
from tests.support.passes import passes_held
from tests.support.services import eventually, serve
from tests.support.tiny import PROMPT

STREAMS, CONTEXT = 50, 4096
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]


@pytest.fixture(scope="module")
async def services(zoo):
    long_context = zoo.model(max_position_embeddings=CONTEXT)
    async with serve(long_context, long_context, max_running=STREAMS) as running:
        yield running


@pytest.fixture
async def stub(services):
    """Checks on the way out that nothing is left, and that no request just ran to the context's end."""
    generations = watch_generations(services.verifier)
    scheduler = services.verifier.engine.scheduler
    drafter = services.draft.drafter
    await eventually(lambda: not services.draft.connections.calls)
    gc.disable()
    tasks = len(asyncio.all_tasks())
    try:
        async with grpc.aio.insecure_channel(services.draft.address, SMALL_WINDOW) as channel:
            yield GenerationServiceStub(channel)
            await eventually(
                lambda: not (len(scheduler.running) or scheduler.queued or drafter.num_streams)
            )
            await eventually(lambda: len(asyncio.all_tasks()) <= tasks + 1)
        for tables in (scheduler.tables, drafter.model.tables):
            await eventually(lambda tables=tables: tables.usage == 0)
            tables.allocator.check_integrity([])
        assert max(len(generation.token_ids) for generation in generations) < CONTEXT
    finally:
        gc.enable()


async def open_streams(stub, prompt, count=STREAMS, **options):
    options = {"ignore_eos": True, "max_draft_tokens": 2, **options}
    calls = [
        stub.Generate(build_request(prompt, cache_salt=str(n), **options)) for n in range(count)
    ]
    for call in calls:
        assert (await call.read()).HasField("start")
    return calls


def cancel(calls):
    assert all([call.cancel() for call in calls])  # noqa: C419  every one, not up to the first False


async def test_cancelled_while_queued(services, stub):
    scheduler = services.verifier.engine.scheduler
    calls = await open_streams(stub, PROMPT, 2 * STREAMS)
    await eventually(lambda: len(scheduler.queued) == STREAMS)
    cancel(calls[STREAMS:])
    await eventually(lambda: not scheduler.queued)
    assert len(scheduler.running) == STREAMS
    cancel(calls[:STREAMS])


async def test_cancelled_in_prefill(services, stub):
    with passes_held(services.verifier, after=2) as held:
        calls = await open_streams(stub, PROMPT * 200)
        await eventually(held.is_set)
        scheduler = services.verifier.engine.scheduler
        assert scheduler.tables.num_uncomputed(scheduler.running).min() > 1
        cancel(calls)


async def test_cancelled_while_decoding(stub):
    calls = await open_streams(stub, PROMPT)
    for call in calls * 3:
        assert (await call.read()).token_ids
    cancel(calls)


async def test_cancelled_while_blocked_on_a_write(services, stub):
    """Unread streams finish on the verifier, and their handlers stay blocked."""
    tasks = len(asyncio.all_tasks())
    calls = await open_streams(stub, PROMPT, top_logprobs=20, max_tokens=60, max_draft_tokens=0)
    await eventually(lambda: not len(services.verifier.engine.scheduler.running))
    reply = await services.client.generate(PROMPT, max_tokens=5, ignore_eos=True)
    assert len(reply.token_ids) == 5
    assert len(asyncio.all_tasks()) >= tasks + 2 * STREAMS
    cancel(calls)


async def test_ended_by_its_deadline(services, stub):
    with passes_held(services.verifier):
        call = stub.Generate(build_request(PROMPT, ignore_eos=True), timeout=1)
        assert await call.code() == grpc.StatusCode.DEADLINE_EXCEEDED


async def test_a_deadline_reaches_the_verifier(cluster):
    """The network goes silent, so no cancellation can stop the generation in the deadline's place."""
    verifier = await cluster.verifier(pass_seconds=0.02)
    generations = watch_generations(verifier)
    client = await cluster.client(await cluster.draft(verifier, stall_timeout=60))
    responses = client.stream(PROMPT, ignore_eos=True, max_draft_tokens=0, timeout=2)

    async def silence():
        verifier.network.silence()

    failure = await failure_of(disturbed(responses, silence, after=1))
    assert failure.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    await eventually(lambda: not verifier.busy)
    assert len(generations[0].token_ids) < len(PROMPT) + 2 * (2 / 0.02)


async def test_a_stop_string_stops_the_verifier(services, stub):
    reply = await services.client.generate(
        PROMPT, logit_bias={3: 100}, stop_strings="aaa", ignore_eos=True, max_draft_tokens=1
    )
    assert reply.token_ids == [3, 3, 3]
