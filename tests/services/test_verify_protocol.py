"""VerifierService as a drafter in another language would use it."""

import asyncio

import grpc
import pytest

from draftwire import transport
from draftwire.durations import to_duration
from draftwire.v1.verifier_pb2 import GetModelInfoRequest, VerifyRequest, Window
from draftwire_serving.wire import committed_ids
from draftwire_verifier.loading import load_target
from tests.support.bench import start_message, wrong
from tests.support.services import verifier_config
from tests.support.tiny import EOS, PROMPT, VOCABULARY

GREEDY = {"temperature": 0, "ignore_eos": True}


def start(max_wait=20, **options):
    message = start_message(PROMPT, **{"max_tokens": 30, **GREEDY, **options})
    message.max_wait.CopyFrom(to_duration(max_wait))
    return VerifyRequest(start=message)


async def opened(pair, **options):
    """A stream that has had its first token, and waits for a window."""
    call = pair.verifier_stub.Verify(timeout=15)
    await call.write(start(**options))
    assert (await call.read()).HasField("started")
    return call, (await call.read()).verdict


async def ask(call, **window):
    await call.write(VerifyRequest(window=Window(**window)))
    return (await call.read()).verdict


async def test_a_conversation(pair, oracle):
    truth, at = oracle.generate(PROMPT, 30, **GREEDY), len(PROMPT)
    call, first = await opened(pair)
    assert (first.position, committed_ids(first), first.needs_window) == (at, truth[:1], True)

    chain = await ask(call, position=at + 1, token_ids=[*truth[1:3], wrong(truth[3])], id=7)
    assert (chain.accepted_token_ids, chain.correction_token_id) == (truth[1:3], truth[3])
    assert (chain.verified_nodes, chain.late, chain.trimmed, chain.window_id) == (
        3,
        False,
        False,
        7,
    )

    tree = await ask(
        call, position=at + 4, token_ids=[wrong(truth[4]), *truth[4:6]], parents=[-1, -1, 1]
    )
    assert (tree.position, committed_ids(tree)) == (at + 4, truth[4:7])

    late = await ask(call, position=at + 5, token_ids=truth[5:9])
    assert (committed_ids(late), late.verified_nodes, late.late) == (truth[7:10], 2, True)

    await call.write(
        VerifyRequest(window=Window(position=at + 9, token_ids=[wrong(truth[9]), truth[10]]))
    )
    empty = await ask(call, position=at + 10)
    assert (committed_ids(empty), empty.verified_nodes) == (truth[10:11], 0)

    await call.done_writing()
    rest = []
    while (response := await call.read()) is not grpc.aio.EOF:
        rest += committed_ids(response.verdict)
    assert (rest, await call.code()) == (truth[11:], grpc.StatusCode.OK)


async def test_a_long_window_is_trimmed_and_its_remainder_starts_the_next_pass(pair, oracle):
    truth = oracle.generate(PROMPT, 30, **GREEDY)
    call, _ = await opened(pair, max_draft_tokens=4)
    first = await ask(call, position=len(PROMPT) + 1, token_ids=truth[1:9])
    second = (await call.read()).verdict
    assert (committed_ids(first), first.trimmed, first.needs_window) == (truth[1:6], True, False)
    assert (committed_ids(second), second.trimmed, second.needs_window) == (
        truth[6:10],
        False,
        True,
    )
    call.cancel()


async def test_a_silent_drafter_holds_up_neither_others_nor_itself_for_long(pair, oracle):
    silent, _ = await opened(pair)
    truth = oracle.generate(PROMPT, 30, **GREEDY)
    assert (
        await pair.client.generate(PROMPT, max_tokens=30, timeout=10, **GREEDY)
    ).token_ids == truth
    silent.cancel()
    brief = pair.verifier_stub.Verify(timeout=15)
    await brief.write(start(max_wait=0.005))
    assert [token async for response in brief for token in committed_ids(response.verdict)] == truth


AT = len(PROMPT) + 1
BAD_WINDOWS = [
    ("window.token_ids", Window(position=AT, token_ids=[VOCABULARY])),
    ("window.token_ids", Window(position=AT, token_ids=[-1])),
    ("window.token_ids", Window(position=AT, token_ids=[5] * 257)),
    ("window.token_ids", Window(position=AT, token_ids=[5, 5], parents=[-1, -1])),
    ("window.parents", Window(position=AT, token_ids=[5, 6], parents=[1, 0])),
    ("window.parents", Window(position=AT, token_ids=[5, 6], parents=[-1])),
    ("window.confidences", Window(position=AT, token_ids=[5], confidences=[float("nan")])),
    ("window.position", Window(position=AT + 1)),
    ("window.position", Window(position=-1)),
    ("window.max_wait", Window(position=AT, max_wait={"seconds": -1})),
]


@pytest.mark.parametrize(
    ("field", "message"),
    [*((f, VerifyRequest(window=w)) for f, w in BAD_WINDOWS), ("window", start())],
)
async def test_a_malformed_window_ends_only_its_own_stream(pair, oracle, field, message):
    (call, _), (neighbour, _) = await opened(pair), await opened(pair)
    await call.write(message)
    assert await call.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert (await call.details()).startswith(f"{field}:")
    assert (
        committed_ids(await ask(neighbour, position=AT)) == oracle.generate(PROMPT, 2, **GREEDY)[1:]
    )
    neighbour.cancel()


@pytest.mark.parametrize(
    ("code", "field", "message"),
    [
        ("INVALID_ARGUMENT", "start", VerifyRequest(window=Window())),
        ("INVALID_ARGUMENT", "prompt_token_ids", VerifyRequest(start={})),
        ("INVALID_ARGUMENT", "sampling.top_p", start(top_p=7)),
        ("INVALID_ARGUMENT", "stopping.stop_strings", start(stop_strings="a")),
        (
            "FAILED_PRECONDITION",
            "model_fingerprint",
            VerifyRequest(start={"model_fingerprint": "other"}),
        ),
    ],
)
async def test_a_failed_write_does_not_hide_the_servers_status(pair, code, field, message):
    async def refused():
        call = pair.verifier_stub.Verify()
        await transport.send(call, message)
        while not call.done():
            await transport.send(call, VerifyRequest(window=Window(token_ids=range(90))))
            await asyncio.sleep(0)
        return (await call.code()).name, (await call.details()).partition(":")[0]

    assert set(await asyncio.gather(*(refused() for _ in range(30)))) == {(code, field)}


async def test_model_info_reports_limits_and_backends(pair):
    info = await pair.verifier_stub.GetModelInfo(GetModelInfoRequest())
    assert (info.vocabulary_size, info.context_length, info.eos_token_ids) == (
        VOCABULARY,
        512,
        [EOS],
    )
    assert (info.max_window_nodes, info.runtime.device, info.runtime.dtype) == (
        256,
        "cpu",
        "float32",
    )
    assert info.runtime.acceptance_backend == pair.verifier.engine.runner.backend.name


def test_the_fingerprint_covers_weights_dtype_and_template_but_not_tuning(zoo, target):
    def fingerprint(folder, **settings):
        return load_target(verifier_config(folder, **settings)).info.fingerprint

    others = [
        fingerprint(zoo.model(seed=9)),
        fingerprint(target, dtype="bfloat16"),
        fingerprint(zoo.model(template="x")),
        fingerprint(zoo.model(generation={"temperature": 0.25})),
    ]
    assert len({fingerprint(target), *others}) == 5
    assert fingerprint(target) == fingerprint(target, cache_size=1 << 20, fuse=False)
