"""Many generations share one call to their verifier, and stay separate in everything else."""

import asyncio
import logging
import time

import grpc
import pytest

from draftwire import Reply
from draftwire_draft.generation.context import Limits
from draftwire_draft.generation.verify_call import BatchCall, SingleCall
from draftwire_verifier.api.service import VerifierService
from tests.support.cluster import disturbed, essence, failure_of, watch_generations
from tests.support.passes import passes_held
from tests.support.services import eventually
from tests.support.tiny import PROMPT, text_of

OPTIONS = {"temperature": 1, "ignore_eos": True, "max_tokens": 60}


async def started(client, count, **options):
    """Returns streams with seeds 0, 1 and so on, and the first response of each."""
    streams = [client.stream(PROMPT, seed=seed, **OPTIONS | options) for seed in range(count)]
    return streams, await asyncio.gather(*map(anext, streams))


async def rest_of(stream, start):
    return Reply.join([start, *[response async for response in stream]])


def loads(draft):
    return sorted(call.num_generations for call in draft.connections.calls)


async def test_generations_share_a_call_end_separately_and_the_idle_call_closes(cluster, oracle):
    verifier = await cluster.verifier(pass_seconds=0)
    draft = await cluster.draft(verifier, limits=Limits(idle_call_seconds=0.1))
    client = await cluster.client(draft, resume_timeout=0)
    with passes_held(verifier):
        streams, starts = await started(client, 6)
        assert loads(draft) == [6]
        await streams.pop().aclose()
        overdue = await failure_of(client.generate(PROMPT, timeout=0.3))
        assert overdue.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        await eventually(lambda: loads(draft) == [5])
    for seed, stream in enumerate(streams):
        reply = await rest_of(stream, starts[seed])
        truth = oracle.generate(PROMPT, 60, temperature=1, seed=seed, ignore_eos=True)
        assert (reply.token_ids, reply.finish.failovers) == (truth, 0)
    await eventually(lambda: not draft.connections.calls)
    assert (await client.generate(PROMPT, max_tokens=1)).token_ids


async def test_behind_a_proxy_calls_that_reach_one_verifier_are_merged(cluster, monkeypatch):
    describe = VerifierService.GetModelInfo

    async def with_a_proxys_header(service, request, context):
        await context.send_initial_metadata([("server", "proxy")])
        return await describe(service, request, context)

    monkeypatch.setattr(VerifierService, "GetModelInfo", with_a_proxys_header)
    verifier = await cluster.verifier(pass_seconds=0)
    draft = await cluster.draft(verifier, limits=Limits(idle_call_seconds=60))
    client = await cluster.client(draft)
    with passes_held(verifier):
        streams, starts = await started(client, 4)
        # The proxy still counts four calls.
        assert loads(draft) == [0, 0, 0, 4]
    await asyncio.gather(*map(rest_of, streams, starts))
    await eventually(lambda: loads(draft) == [0])


@pytest.mark.parametrize("code", [grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.PERMISSION_DENIED])
async def test_an_older_verifier_gets_verify_calls_and_one_warning(
    cluster, pair, good_draft, monkeypatch, caplog, code
):
    async def refuse(service, requests, context):
        await context.abort(code, "no")

    monkeypatch.setattr(VerifierService, "VerifyBatch", refuse)
    verifier = await cluster.verifier()
    draft = await cluster.draft(verifier, model=good_draft)
    client = await cluster.client(draft, resume_timeout=0)
    options = {"max_draft_tokens": 3, "top_logprobs": 0}
    with passes_held(verifier):
        streams, starts = await started(client, 3, **options)
        assert [type(call) for call in draft.connections.calls] == [SingleCall] * 3
    await streams.pop().aclose()
    for seed, stream in enumerate(streams):
        reply = await rest_of(stream, starts[seed])
        truth = await pair.client.generate(PROMPT, seed=seed, **OPTIONS | options)
        assert reply.token_ids == truth.token_ids == [entry.token_id for entry in reply.logprobs]
        assert (reply.finish.accepted_tokens > 0, reply.finish.failovers) == (True, 0)
    await eventually(lambda: not (draft.connections.calls or verifier.busy))
    assert [type(call) for call in pair.draft.connections.calls] == [BatchCall]
    (warning,) = (record for record in caplog.records if record.levelno >= logging.WARNING)
    assert "refuses VerifyBatch" in warning.getMessage()


async def test_a_running_generation_stops_waiting_for_windows_when_speculation_is_switched_off(
    cluster, good_draft, tmp_path
):
    switch = tmp_path / "speculation"
    verifier = await cluster.verifier(max_wait=600)
    draft = await cluster.draft(verifier, model=good_draft, speculation_file=str(switch))
    client = await cluster.client(draft)
    with passes_held(verifier, after=2) as held:
        (stream,), (start,) = await started(client, 1, max_draft_tokens=2, timeout=60)
        await eventually(held.is_set)
        switch.write_text("off")
        await asyncio.sleep(1.05)
    finish = (await rest_of(stream, start)).finish
    assert (finish.output_tokens, finish.fallback) == (60, "switched_off")
    assert finish.drafted_tokens > 0


async def test_under_load_passes_are_merged_and_the_first_token_and_stop_strings_do_not_wait(
    cluster, oracle
):
    verifier = await cluster.verifier(pass_seconds=0.01)
    generations = watch_generations(verifier)
    no_turns = Limits(responses_per_second=1e-6, max_response_delay=1e6)
    client = await cluster.client(await cluster.draft(verifier, limits=no_turns))
    options = {"seed": 1, "temperature": 1, "ignore_eos": True}
    truth = oracle.generate(PROMPT, 60, **options)
    options["max_draft_tokens"] = 0

    # This reply uses up the turns that an idle service has saved.
    responses = [r async for r in client.stream(PROMPT, max_tokens=60, **options)]
    assert Reply.join(responses).token_ids == truth
    assert [r.passes for r in responses] == [len(r.token_ids) for r in responses]
    assert responses[-1].passes > 1

    with passes_held(verifier, after=1):
        stream = client.stream(PROMPT, stop_strings=text_of(truth[30:36]), **options)
        head = [await anext(stream), await anext(stream)]
    (last,) = [response async for response in stream]
    assert [head[1].token_ids, last.token_ids] == [truth[:1], truth[1:36]]
    assert (last.passes, last.finish.output_tokens) == (35, 36)
    assert Reply.join([*head, last]).text == text_of(truth[:30])
    await eventually(lambda: not verifier.busy)
    assert len(generations[-1].token_ids) < 200


async def test_the_services_own_lag_is_not_blamed_on_the_verifier(cluster):
    verifier = await cluster.verifier()
    limits = Limits(remembered_seconds=2, new_request_patience=0.1)
    draft = await cluster.draft(verifier, stall_timeout=2, limits=limits)
    client = await cluster.client(draft, resume_timeout=0)
    truth = await client.generate(PROMPT, seed=1, **OPTIONS)

    async def block_the_loop():
        time.sleep(3.5)  # noqa: ASYNC251
        assert draft.fleet.is_available

    reply = await disturbed(client.stream(PROMPT, seed=1, **OPTIONS), block_the_loop)
    assert (essence(reply), reply.finish.failovers) == (essence(truth), 0)
    assert not draft.fleet.replicas[0].suspect
