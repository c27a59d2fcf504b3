"""Past a limit the refusal names it, and a slow reader costs a bounded amount."""

import asyncio
from unittest import mock

import grpc
import pytest

from draftwire import Reply, build_request, transport
from draftwire.errors import RequestError
from draftwire.v1.generation_pb2_grpc import GenerationServiceStub
from draftwire.v1.verifier_pb2 import VerifyRequest
from draftwire.v1.verifier_pb2_grpc import VerifierServiceStub
from draftwire_draft.api.http import endpoints
from draftwire_draft.generation.context import Limits
from draftwire_draft.text.processor import RequestProcessor
from draftwire_serving import wire
from draftwire_serving.parsing import MAX_NUMBERS
from draftwire_serving.wire import committed_ids
from tests.chat.test_openai import connect
from tests.support.bench import start_message
from tests.support.cluster import essence, failure_of, watch_generations
from tests.support.passes import passes_held
from tests.support.services import eventually
from tests.support.tiny import PROMPT

SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
LONG = {"seed": 1, "ignore_eos": True, "top_logprobs": 20, "max_tokens": 500, "max_draft_tokens": 0}


@pytest.mark.parametrize(("max_streams", "flag"), [(3, "--max-streams"), (9, "--max-queued")])
async def test_a_full_service_refuses_at_once_and_says_when_to_retry(cluster, max_streams, flag):
    verifier = await cluster.verifier(max_running=1, max_queued=2)
    client = await cluster.client(await cluster.draft(verifier, max_streams=max_streams))
    with passes_held(verifier):
        streams = [client.stream(PROMPT, max_tokens=2) for _ in range(3)]
        for responses in streams:
            await anext(responses)
        failure = await failure_of(client.generate(PROMPT))
    error = RequestError.from_rpc(failure)
    assert (error.code, error.retry_after) == (grpc.StatusCode.RESOURCE_EXHAUSTED, 1)
    assert flag in str(error)
    assert failure.trailing_metadata()["grpc-retry-pushback-ms"] == "1000"
    for responses in streams:
        assert [response async for response in responses][-1].HasField("finish")


async def test_of_a_burst_only_what_the_verifiers_can_take_is_parsed_or_tokenized(cluster):
    verifiers = [await cluster.verifier(max_running=1, max_queued=1) for _ in range(2)]
    draft = await cluster.draft(*verifiers, http="127.0.0.1:0")
    client = await cluster.client(draft)
    with (
        mock.patch.object(
            RequestProcessor, "prepare", autospec=True, side_effect=RequestProcessor.prepare
        ) as prepare,
        mock.patch.object(endpoints, "parse_body") as parse_body,
        passes_held(verifiers[0]),
        passes_held(verifiers[1]),
    ):
        streams = [client.stream(PROMPT, max_tokens=2) for _ in range(30)]
        firsts = await asyncio.gather(*map(anext, streams), return_exceptions=True)
        async with connect(draft) as api:
            response = await api._client.post("completions", json={"prompt": "a"})
    refusals = [first.code() for first in firsts if isinstance(first, grpc.RpcError)]
    assert (refusals, prepare.call_count) == ([grpc.StatusCode.RESOURCE_EXHAUSTED] * 26, 4)
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert not parse_body.called
    for stream in streams:
        await stream.aclose()
    await eventually(lambda: draft.fleet.room == 4)
    assert (await client.generate(PROMPT, max_tokens=2)).token_ids


async def test_more_starts_than_one_message_may_have_all_reach_the_verifier(cluster, monkeypatch):
    monkeypatch.setattr(wire, "MAX_STARTS", 1)
    client = await cluster.client(await cluster.draft(await cluster.verifier()), resume_timeout=0)
    replies = await asyncio.gather(*(client.generate(PROMPT, max_tokens=1) for _ in range(20)))
    assert [len(reply.token_ids) for reply in replies] == [1] * 20


async def test_a_verify_message_is_counted_before_it_is_parsed(pair):
    call = pair.verifier_stub.Verify()
    start = {"prompt_token_ids": [1] * (MAX_NUMBERS + 1)}
    await transport.send(call, VerifyRequest(start=start))
    assert (await call.details()).startswith("start.prompt_token_ids: there are too many numbers")


async def test_a_full_verifier_passes_requests_on_to_the_next(cluster):
    verifiers = [await cluster.verifier(max_running=1, max_queued=0) for _ in range(2)]
    client = await cluster.client(await cluster.draft(*verifiers))
    replies = await asyncio.gather(
        *(client.generate(PROMPT, **LONG | {"max_tokens": 50}) for _ in "ab")
    )
    assert essence(replies[0]) == essence(replies[1])


@pytest.mark.parametrize(
    ("complaint", "prompt", "options"),
    [
        ("sampling.logit_bias: has 1025", PROMPT, {"logit_bias": dict.fromkeys(range(1025), 1)}),
        ("stopping.stop_token_ids: has 1025", PROMPT, {"stop_token_ids": [5] * 1025}),
        ("chat.messages: has 4097", [{"role": "user", "content": ""}] * 4097, {}),
        (str(transport.MAX_MESSAGE_BYTES), "a" * (transport.MAX_MESSAGE_BYTES + 1), {}),
    ],
    ids=["bias", "stop ids", "messages", "bytes"],
)
async def test_an_oversized_request_is_refused_by_name(pair, complaint, prompt, options):
    assert complaint in (await failure_of(pair.client.generate(prompt, **options))).details()


async def test_a_stream_that_never_starts_gives_up_its_place(pair, monkeypatch):
    monkeypatch.setattr(pair.verifier.limits, "start_seconds", 0.1)
    call = pair.verifier_stub.Verify()
    assert (await call.details()).startswith("start: it must come within")


async def test_a_slow_client_is_parked_delays_no_one_on_its_channel_and_loses_nothing(cluster):
    verifier = await cluster.verifier(pass_seconds=0.001)
    draft = await cluster.draft(verifier, limits=Limits(max_undelivered_tokens=20))
    generations = watch_generations(verifier)
    async with grpc.aio.insecure_channel(draft.address, SMALL_WINDOW) as channel:
        stub, request = GenerationServiceStub(channel), build_request(PROMPT, **LONG)
        slow = stub.Generate(request)
        await eventually(
            lambda: generations and generations[0].record.has_prefilled and not verifier.busy
        )
        assert len(generations[0].token_ids) < 400
        quick = Reply.join([response async for response in stub.Generate(request)])
        late = Reply.join([response async for response in slow])
    assert (essence(late), late.finish.failovers) == (essence(quick), 0)


async def test_a_slow_drafter_is_paused_without_its_cache_and_loses_nothing(cluster, pair):
    verifier = await cluster.verifier(pass_seconds=0.001)
    verifier.limits.max_unread = 20
    allocator = verifier.engine.scheduler.tables.allocator
    async with grpc.aio.insecure_channel(verifier.address, SMALL_WINDOW) as channel:
        call = VerifierServiceStub(channel).Verify()
        await call.write(VerifyRequest(start=start_message(PROMPT, **LONG)))
        await eventually(lambda: verifier.busy)
        await eventually(lambda: allocator.available == allocator.block_count)
        assert verifier.engine.watchdog.steps < 400
        output = [token async for response in call for token in committed_ids(response.verdict)]
    assert output == (await pair.client.generate(PROMPT, **LONG)).token_ids
