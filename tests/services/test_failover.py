"""No generation is lost to a verifier's or a draft service's failure."""

import asyncio
import socket
import threading
from contextlib import ExitStack

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckResponse

from draftwire import AsyncClient, Client, Reply, Resume
from draftwire.errors import RequestError
from draftwire_cli.pair import free_address
from draftwire_draft.generation.context import Limits
from draftwire_engine.errors import StartupError
from draftwire_serving.listener import GENERATION_SERVICE, VERIFIER_SERVICE
from tests.support.cluster import disturbed, essence, failure_of
from tests.support.passes import fail_passes, observe_passes, passes_held
from tests.support.services import eventually, health
from tests.support.tiny import PROMPT, TOKENS

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING
OPTIONS = {
    "seed": 4,
    "max_tokens": 150,
    "ignore_eos": True,
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.1,
    "top_logprobs": 1,
    "timeout": 60,
}


@pytest.fixture(scope="module")
async def request_and_truth(pair):
    """Its stop string comes late, and its others keep some text held back at most times."""
    text = (await pair.client.generate(PROMPT, **OPTIONS)).text
    options = {**OPTIONS, "stop_strings": [text[120:124], *(f"{c}\0" for c in TOKENS[3:60])]}
    truth = await pair.client.generate(PROMPT, **options)
    assert truth.finish.stop_string
    return options, essence(truth)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("close", "broken"),
        ("silence", "stalled"),
        ("hang", "stalled"),
        ("stop", "handed_over"),
        ("die", "broken"),
    ],
)
async def test_a_reply_moves_to_another_verifier_unchanged(
    cluster, good_draft, request_and_truth, fault, cause
):
    options, truth = request_and_truth
    verifiers = [await cluster.verifier() for _ in range(2)]
    draft = await cluster.draft(*verifiers, model=good_draft, stall_timeout=1.5, metrics=True)
    client = await cluster.client(draft, resume_timeout=0)

    async def strike():
        (victim,) = (verifier for verifier in verifiers if verifier.busy)
        if fault == "hang":
            holds.enter_context(passes_held(victim))
        elif fault == "stop":
            await victim.stop()
        elif fault == "die":  # every pass fails, as on a broken device
            fail_passes(victim.engine.runner)
            with pytest.raises(StartupError, match="ZeroDivisionError"):
                await victim.vital[-1]
            with pytest.raises(StartupError, match="ZeroDivisionError"):
                await victim.stop()
        else:
            getattr(victim.network, fault)()

    with ExitStack() as holds:
        reply = await disturbed(client.stream(PROMPT, max_draft_tokens=1, **options), strike)
    assert essence(reply) == truth
    assert (
        reply.finish.failovers
        == (await draft.metrics())[f"draftwire_failovers_total{{{cause}}}"]
        == 1
    )


async def test_a_stream_waits_for_its_only_verifier_to_return(cluster, request_and_truth):
    options, truth = request_and_truth
    verifier = await cluster.verifier(listen=free_address())
    client = await cluster.client(await cluster.draft(verifier), resume_timeout=0)

    async def restart():
        await verifier.stop()
        await cluster.verifier(listen=verifier.address)

    assert essence(await disturbed(client.stream(PROMPT, **options), restart)) == truth


@pytest.mark.parametrize(("deadline", "code"), [(30, "UNAVAILABLE"), (1, "DEADLINE_EXCEEDED")])
async def test_a_stream_never_resumes_on_another_model(cluster, zoo, deadline, code):
    other, original = await cluster.verifier(zoo.model(seed=9)), await cluster.verifier()
    draft = await cluster.draft(other, original, failover_timeout=1.5)
    client = await cluster.client(draft, resume_timeout=0)
    responses = client.stream(PROMPT, **OPTIONS | {"timeout": deadline})
    assert (await failure_of(disturbed(responses, original.stop, after=1))).code().name == code


async def test_a_queued_stream_is_not_taken_for_a_stalled_one(cluster):
    verifier = await cluster.verifier(max_running=1, pass_seconds=0.02)
    client = await cluster.client(await cluster.draft(verifier, stall_timeout=1))
    first = client.stream(PROMPT, ignore_eos=True, max_draft_tokens=0)
    await anext(first)
    second = asyncio.create_task(client.generate(PROMPT, max_tokens=2))
    await asyncio.sleep(2.5)
    assert len(verifier.engine.scheduler.queued) == 1
    await first.aclose()
    assert (await second).finish.failovers == 0


async def test_a_request_that_kills_verifiers_is_stopped_after_two(cluster):
    verifiers, killed = [await cluster.verifier() for _ in range(3)], []

    def mine(verifier):
        def mined(segments):
            if any(list(segment.token_ids[:2]) == [13, 13] for segment in segments):
                killed.append(verifier)
                threading.Event().wait(0.2)  # a process would have flushed its socket
                verifier.network.close()

        observe_passes(verifier.engine.runner, mined)

    for verifier in verifiers:
        mine(verifier)
    client = await cluster.client(await cluster.draft(*verifiers))
    assert (await failure_of(client.generate([13, 13]))).code() == grpc.StatusCode.ABORTED
    assert len(killed) == 2
    assert (await client.generate(PROMPT, max_tokens=1)).token_ids


async def test_a_draining_verifier_finishes_what_runs_and_hands_over_what_is_queued(cluster):
    other_address = free_address()
    leaving = await cluster.verifier(
        max_running=1, grace_period=60, health_listen=(probes := free_address())
    )
    draft = await cluster.draft(
        verifier_address=f"{leaving.address},{other_address}", stall_timeout=8
    )
    client = await cluster.client(draft)
    with passes_held(leaving, after=3) as held:
        running = asyncio.create_task(client.generate(PROMPT, **OPTIONS))
        await eventually(held.is_set)
        queued = asyncio.create_task(client.generate(PROMPT, **OPTIONS))
        await eventually(lambda: leaving.dispatcher.load().num_queued)
        await cluster.verifier(listen=other_address)
        stopping = asyncio.create_task(leaving.stop())
        assert (await queued).finish.failovers == 1
        assert await health(probes, VERIFIER_SERVICE) == NOT_SERVING
        assert await health(probes, "") == SERVING
        assert (await client.generate(PROMPT, max_tokens=1)).finish.failovers == 0
    assert ((await running).finish.failovers, essence(await running)) == (0, essence(await queued))
    await stopping


async def test_streams_finish_when_every_service_is_stopping_at_once(cluster):
    verifier = await cluster.verifier(max_running=1, grace_period=60, pass_seconds=0.01)
    draft = await cluster.draft(
        verifier, grace_period=60, stall_timeout=4, limits=Limits(remembered_seconds=1.5)
    )
    client = await cluster.client(draft, resume_timeout=0)
    streams = [client.stream(PROMPT, max_draft_tokens=0, **OPTIONS) for _ in range(2)]
    for responses in streams:
        await anext(responses)
    await asyncio.gather(draft.stop(), verifier.stop())
    for responses in streams:  # the second was queued, with nowhere else to go
        assert [response async for response in responses][-1].finish.output_tokens == 150


async def test_a_stopping_draft_service_lets_go_of_its_connections(cluster):
    """One address before two pods, as a ClusterIP is: a connection stays with the pod that it has."""
    verifier = await cluster.verifier(pass_seconds=0.05)
    old, new = [await cluster.draft(verifier, grace_period=60) for _ in range(2)]
    client = await cluster.client(old)
    long = client.stream(PROMPT, ignore_eos=True, max_draft_tokens=0)
    await anext(long)
    old.network._destination = new.network._destination
    stopping = asyncio.create_task(old.stop())
    await asyncio.sleep(0.1)
    assert (await client.generate(PROMPT, max_tokens=1)).token_ids
    assert not stopping.done()
    await long.aclose()
    await stopping


async def test_a_request_goes_only_to_a_verifier_whose_cache_can_hold_it(
    cluster, request_and_truth
):
    options, truth = request_and_truth
    small, address = await cluster.verifier(cache_size=2 * 8192), free_address()
    draft = await cluster.draft(verifier_address=f"{small.address},{address}")
    client, large = (
        await cluster.client(draft, resume_timeout=0),
        await cluster.verifier(listen=address),
    )
    await eventually(lambda: all(replica.models for replica in draft.fleet.replicas))

    async def restart():
        await large.stop()
        await cluster.verifier(listen=address)

    assert essence(await disturbed(client.stream(PROMPT, **options), restart)) == truth


async def test_a_draft_service_starts_if_its_model_fits_any_target(cluster, zoo, good_draft):
    misfit, address = (
        await cluster.verifier(zoo.model(tokens=[*TOKENS[:3], *reversed(TOKENS[3:])], seed=2)),
        free_address(),
    )
    fitting = await cluster.verifier(listen=address)
    fitting.network.silence()
    asyncio.get_running_loop().call_later(1, fitting.network.reset)
    assert (await cluster.draft(misfit, fitting, model=good_draft)).drafter


async def test_new_requests_move_to_a_new_model_while_running_ones_finish(cluster, zoo, good_draft):
    swapped = zoo.model(tokens=[*TOKENS[:3], *reversed(TOKENS[3:])], seed=2)
    old, address = await cluster.verifier(), free_address()
    draft = await cluster.draft(verifier_address=f"{old.address},{address}", model=good_draft)
    client = await cluster.client(draft)
    before = await client.generate("abc", **OPTIONS)

    async def roll_out():
        await cluster.verifier(swapped, listen=address)
        await eventually(lambda: len(draft.fleet.targets) == 2)
        after = await client.generate("abc", max_tokens=5, max_draft_tokens=2)
        assert after.start.model_fingerprint != before.start.model_fingerprint
        assert after.start.prompt_token_ids != before.start.prompt_token_ids
        assert after.finish.fallback == "tokenizer_mismatch"

    assert essence(await disturbed(client.stream("abc", **OPTIONS), roll_out)) == essence(before)
    pinned = Resume(model_fingerprint=before.start.model_fingerprint)
    assert essence(await client.generate("abc", resume=pinned, **OPTIONS)) == essence(before)
    unknown = await failure_of(client.generate("abc", resume=Resume(model_fingerprint="gone")))
    assert unknown.code() == grpc.StatusCode.FAILED_PRECONDITION


async def test_a_conversation_returns_to_its_prefix_through_any_draft_service(cluster):
    verifiers = [await cluster.verifier(pass_seconds=0) for _ in range(2)]
    clients = [await cluster.client(await cluster.draft(*verifiers)) for _ in range(2)]
    for topic in range(24):
        chat = [{"role": "user", "content": f"{topic} is what this conversation is about"}]
        await clients[0].generate(chat, max_tokens=1)
        chat += [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Go on"}]
        assert (await clients[1].generate(chat, max_tokens=1)).finish.cached_tokens >= 48
    assert all(verifier.engine.scheduler.tables.allocator._evictable for verifier in verifiers)


async def test_a_name_stands_for_all_its_addresses_as_they_change(cluster, monkeypatch):
    port, hosts = free_address().rpartition(":")[2], ["127.0.0.1"]
    first, second = [await cluster.verifier(listen=f"127.0.0.{n}:{port}") for n in (1, 2)]

    async def records(host, *_, **__):
        assert host == "verifiers.test"
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (ip, 0)) for ip in hosts]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", records)
    draft = await cluster.draft(verifier_address=f"dns:///verifiers.test:{port}")
    client = await cluster.client(draft)
    with passes_held(first, after=2) as held:
        running = asyncio.create_task(client.generate(PROMPT, **OPTIONS))
        await eventually(held.is_set)
        hosts[:] = ["127.0.0.2"]
        await eventually(
            lambda: [r.suspect for r in draft.fleet.replicas if r.models] == [True, False]
        )
        assert (await client.generate(PROMPT, max_tokens=1)).token_ids
    assert (await running).finish.failovers == 0
    await eventually(lambda: [r.name for r in draft.fleet.replicas] == [second.address])


@pytest.mark.parametrize("fault", ["close", "silence", "stop"])
async def test_the_client_resumes_on_another_draft_service(cluster, request_and_truth, fault):
    options, truth = request_and_truth
    verifier = await cluster.verifier()
    drafts = [await cluster.draft(verifier) for _ in range(2)]
    client = await cluster.client(*drafts, stall_timeout=2)

    async def strike():
        (victim,) = (draft for draft in drafts if draft.drafter.num_streams)
        await victim.stop() if fault == "stop" else getattr(victim.network, fault)()

    async with asyncio.timeout(25):  # gRPC's own ping timeout is a minute
        assert essence(await disturbed(client.stream(PROMPT, **options), strike)) == truth


async def test_the_blocking_client_resumes_a_reply_that_had_no_seed(cluster):
    draft = await cluster.draft(await cluster.verifier())

    def generate():
        with Client(f"{draft.network.address},{free_address()}") as client:
            responses = []
            for response in client.stream(PROMPT, max_tokens=60, ignore_eos=True):
                responses.append(response)
                if len(responses) in (5, 25):
                    draft.network.reset()
            reply = Reply.join(responses)
            return reply, client.generate(
                PROMPT, max_tokens=60, ignore_eos=True, seed=reply.start.seed
            )

    reply, truth = await asyncio.to_thread(generate)
    assert essence(reply) == essence(truth)
    assert reply.finish.target_passes < truth.finish.target_passes


async def test_the_draft_may_start_first_and_is_ready_only_with_a_verifier(cluster):
    limits = Limits(remembered_seconds=2, new_request_patience=0.2)
    address, verifier_address = free_address(), free_address()
    starting = asyncio.create_task(
        cluster.draft(listen=address, verifier_address=verifier_address, limits=limits)
    )

    async def refused():
        while await health(address, GENERATION_SERVICE) == SERVING:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        assert await health(address, "") == SERVING
        error = RequestError.from_rpc(await failure_of(client.generate(PROMPT)))
        return error.code == grpc.StatusCode.UNAVAILABLE and error.retry_after is not None

    async with AsyncClient(address, resume_timeout=0) as client:
        assert await refused()
        verifier = await cluster.verifier(listen=verifier_address)
        await starting
        assert (await client.generate(PROMPT, max_tokens=1)).token_ids
        await verifier.stop()
        assert await refused()


async def test_a_hung_engine_fails_liveness_until_it_moves_again(cluster):
    probes = free_address()
    verifier = await cluster.verifier(hang_timeout=0.5, health_listen=probes)
    client = await cluster.client(await cluster.draft(verifier))
    await asyncio.sleep(0.8)
    assert await health(probes, "") == SERVING  # idle is not hung
    with passes_held(verifier):
        reply = asyncio.create_task(client.generate(PROMPT, max_tokens=1))
        await until_health(probes, "", NOT_SERVING)
        assert await health(probes, VERIFIER_SERVICE) == NOT_SERVING
    await reply
    await until_health(probes, VERIFIER_SERVICE, SERVING)


async def until_health(address, service, status):
    async with asyncio.timeout(30):
        while await health(address, service) != status:  # noqa: ASYNC110
            await asyncio.sleep(0.05)


async def test_a_hung_draft_model_leaves_plain_decoding_and_fails_liveness(
    cluster, good_draft, request_and_truth
):
    options, truth = request_and_truth
    verifier = await cluster.verifier(max_wait=0.5)
    draft = await cluster.draft(
        verifier, model=good_draft, hang_timeout=0.5, limits=Limits(draft_stall_seconds=0.3)
    )
    client, released = await cluster.client(draft), threading.Event()
    observe_passes(draft.drafter.model.runner, lambda segments: released.wait())
    try:
        reply = await client.generate(PROMPT, max_draft_tokens=2, **options)
        assert (essence(reply), reply.finish.fallback) == (truth, "draft_stalled")
        await until_health(draft.address, "", NOT_SERVING)
    finally:
        released.set()


async def test_speculation_is_switched_off_and_on_without_a_restart(cluster, good_draft, tmp_path):
    switch = tmp_path / "speculation"
    draft = await cluster.draft(
        await cluster.verifier(), model=good_draft, speculation_file=str(switch), metrics=True
    )
    client = await cluster.client(draft)

    async def outcome(setting):
        if setting:
            switch.write_text(setting)
            await asyncio.sleep(1.05)
        finish = (await client.generate(PROMPT, max_tokens=9, max_draft_tokens=2, seed=1)).finish
        enabled = (await draft.metrics())["draftwire_speculation_enabled"]
        return finish.drafted_tokens > 0, finish.fallback, enabled

    assert await outcome(None) == (True, "", 1)
    assert await outcome("OFF\r\n") == await outcome("nonsense") == (False, "switched_off", 0)
    assert await outcome("on") == (True, "", 1)
    assert (await draft.metrics())["draftwire_fallbacks_total{switched_off}"] == 2
