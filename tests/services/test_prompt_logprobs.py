"""Prompt logprobs through both services, over gRPC and HTTP."""

import random
from contextlib import aclosing

import grpc
import openai
import pytest

from draftwire import GenerateRequest, Reply, Resume
from draftwire.errors import RequestError
from draftwire.resumption import Resumption
from draftwire.v1.generation_pb2 import GenerateResponse, GenerationStart
from draftwire.v1.verifier_pb2 import PromptLogprobs, VerifyRequest, VerifyStart
from draftwire_draft.api.openai import replies
from draftwire_draft.text.prompt_logprobs import PromptLogprobQueue
from draftwire_serving.wire import MalformedMessageError
from tests.support.cluster import failure_of
from tests.support.services import serve
from tests.support.tiny import PROMPT, TOKENS, VOCABULARY, text_of

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # completions
LONG_PROMPT = random.Random(0).choices(range(3, VOCABULARY), k=400)
GREEDY = {"temperature": 0, "max_tokens": 3}


def stock_logprobs(oracle, token_ids):
    """Each token's logprob but the first's, and the whole distribution that it comes from."""
    table = oracle.logits(token_ids)[:-1].log_softmax(-1)
    return table[range(len(table)), token_ids[1:]].tolist(), table


def assert_scored(entries, oracle, prompt):
    first, *rest = entries
    assert [entry.token_id for entry in entries] == prompt
    assert (first.logprob, first.rank, list(first.top)) == (0, 0, [])
    truth, table = stock_logprobs(oracle, prompt)
    assert [entry.logprob for entry in rest] == pytest.approx(truth, abs=2e-3)
    assert [entry.top[0].logprob for entry in rest] == pytest.approx(table.amax(1), abs=2e-3)


@pytest.mark.parametrize("prompt", [[7], PROMPT, LONG_PROMPT], ids=len)
async def test_they_come_before_the_output_and_change_nothing_else(pair, oracle, prompt):
    plain = await pair.client.generate(prompt, **GREEDY)
    responses = [piece async for piece in pair.client.stream(prompt, prompt_logprobs=2, **GREEDY)]
    reply = Reply.join(responses)
    assert_scored(reply.prompt_logprobs, oracle, prompt)
    assert (reply.token_ids, plain.prompt_logprobs) == (plain.token_ids, [])
    kinds = [
        bool(piece.token_ids) for piece in responses if piece.token_ids or piece.prompt_logprobs
    ]
    assert kinds == sorted(kinds)


@pytest.mark.parametrize("lost", ["verifier", "draft service"])
async def test_a_prompt_that_is_half_scored_goes_on_elsewhere(cluster, oracle, lost):
    settings = {"max_batch_rows": 16, "max_running": 4}
    verifiers = [await cluster.verifier(**settings) for _ in range(2)]
    drafts = [await cluster.draft(*verifiers) for _ in range(1 + (lost != "verifier"))]
    client = await cluster.client(*drafts)
    seen = []
    async with aclosing(client.stream(LONG_PROMPT, prompt_logprobs=1, **GREEDY)) as responses:
        async for response in responses:
            seen.append(response)
            if len(seen) == 4 and lost == "verifier":
                next(node for node in verifiers if node.busy).network.close()
            elif len(seen) == 4:
                next(node for node in drafts if node.connections.calls).network.close()
    reply = Reply.join(seen)
    assert_scored(reply.prompt_logprobs, oracle, LONG_PROMPT)
    assert reply.finish.failovers == (lost == "verifier")
    assert reply.token_ids == oracle.generate(LONG_PROMPT, 3, temperature=0)


async def test_verify_sends_the_rest_of_them_and_reuses_the_cache_for_the_others(pair, oracle):
    await pair.client.generate(LONG_PROMPT, **GREEDY)
    start = VerifyStart(prompt_token_ids=LONG_PROMPT, prompt_logprobs=0, prompt_logprobs_from=384)
    start.stopping.max_tokens = 1
    call = pair.verifier_stub.Verify(iter([VerifyRequest(start=start)]))
    _, scored, last = [response async for response in call]
    assert (scored.prompt_logprobs.position, last.verdict.cached_tokens) == (384, 368)
    truth, _ = stock_logprobs(oracle, LONG_PROMPT)
    assert list(scored.prompt_logprobs.logprobs) == pytest.approx(truth[383:], abs=2e-3)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"prompt_logprobs": 21}, "prompt_logprobs"),
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
        ({"prompt_logprobs": 1, "resume": Resume(prompt_logprobs=99)}, "resume.prompt_logprobs"),
        ({"prompt_logprobs": 1, "resume": Resume(output_token_ids=[9])}, "resume.prompt_logprobs"),
    ],
)
async def test_a_bad_request_is_refused_by_field(pair, options, field):
    error = await failure_of(pair.client.generate(PROMPT, **options))
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert error.details().startswith(f"{field}:")


async def test_an_older_verifier_is_refused_and_not_ignored(pair, monkeypatch):
    monkeypatch.setattr("draftwire_verifier.api.generation.REVISION", 0)
    error = await failure_of(pair.client.generate(PROMPT, prompt_logprobs=1, **GREEDY))
    assert error.code() == grpc.StatusCode.UNIMPLEMENTED
    assert "too old" in error.details()


def test_an_older_draft_service_is_refused_and_not_ignored():
    resumption = Resumption(GenerateRequest(text="a", prompt_logprobs=0), None, None, 1, 1)
    with pytest.raises(RequestError, match="too old"):
        resumption.observe(GenerateResponse(start=GenerationStart(prompt_token_ids=[4])))


@pytest.mark.parametrize(
    "change",
    [
        {"position": 2},
        {"ranks": []},
        {"token_ids": [9, 5]},
        {"token_ids": [4, 10]},
        {"logprobs": []},
    ],
    ids=str,
)
def test_a_piece_that_does_not_fit_the_prompt_is_a_broken_protocol(change):
    queue = PromptLogprobQueue(
        VerifyStart(prompt_token_ids=[3, 4, 5], prompt_logprobs=1), 10, bytes
    )
    sound = {"position": 1, "ranks": [2], "token_ids": [4, 5], "logprobs": [-2, -1]}
    with pytest.raises(MalformedMessageError):
        queue.put(PromptLogprobs(**sound | change))
    queue.put(PromptLogprobs(**sound))


@pytest.fixture(scope="module")
async def completions(target):
    async with serve(target, http="127.0.0.1:0", served_model_name="tiny") as services:
        url = f"http://{services.draft.http_address}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=0) as client:
            yield client.completions


@pytest.mark.parametrize("max_tokens", [0, 2])
async def test_echo_scores_each_prompt_of_a_batch_as_harnesses_expect(
    completions, oracle, max_tokens
):
    prompts = [LONG_PROMPT, LONG_PROMPT[:40]]
    ask = {"model": "tiny", "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    reply = await completions.create(prompt=prompts, **ask)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        token_ids = prompt + oracle.generate(prompt, max_tokens, temperature=0)
        truth, table = stock_logprobs(oracle, token_ids)
        logprobs = choice.logprobs
        assert (choice.text, choice.finish_reason) == (text_of(token_ids), "length")
        assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
        assert logprobs.token_logprobs[1:] == pytest.approx(truth, abs=2e-3)
        best = [max(top.values()) for top in logprobs.top_logprobs[1:]]
        assert best == pytest.approx(table.amax(1), abs=2e-3)
        for token, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True):
            assert choice.text.startswith(token, offset)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (440, 2 * max_tokens)

    stream = await completions.create(prompt=text_of(LONG_PROMPT), stream=True, **ask)
    chunks = [chunk.choices[0] async for chunk in stream]
    whole = reply.choices[0]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    for name in ("tokens", "text_offset"):
        streamed = [value for chunk in chunks for value in getattr(chunk.logprobs, name)]
        assert streamed == getattr(whole.logprobs, name)


async def test_prompt_logprobs_have_vllms_shape(completions, oracle):
    ask = {"model": "tiny", "prompt": PROMPT, "max_tokens": 1, "extra_body": {"prompt_logprobs": 2}}
    (choice,) = (await completions.create(**ask)).choices
    first, *rest = choice.prompt_logprobs
    assert (first, choice.logprobs) == (None, None)
    _, table = stock_logprobs(oracle, PROMPT)
    for token_id, entries, row in zip(PROMPT[1:], rest, table, strict=True):
        order = row.argsort(descending=True).tolist()
        assert list(map(int, entries)) == list(dict.fromkeys([token_id, *order[:2]]))
        assert entries[str(token_id)] == {
            "logprob": pytest.approx(float(row[token_id]), abs=2e-3),
            "rank": order.index(token_id) + 1,
            "decoded_token": TOKENS[token_id],
        }
    with pytest.raises(openai.BadRequestError, match="prompt_logprobs: cannot be streamed"):
        await completions.create(stream=True, **ask)


async def test_a_reply_that_would_not_fit_in_memory_is_refused(completions, monkeypatch):
    monkeypatch.setattr(replies, "MAX_PROMPT_LOGPROBS", 1000)
    ask = {"model": "tiny", "prompt": LONG_PROMPT, "echo": True, "logprobs": 1, "max_tokens": 1}
    with pytest.raises(openai.BadRequestError, match="echo: one reply holds at most 1000"):
        await completions.create(n=2, **ask)
    assert len((await completions.create(**ask)).choices[0].logprobs.tokens) == 401


@pytest.mark.parametrize("stream", [False, True])
async def test_each_choice_echoes_and_scores_what_was_kept_of_its_prompt(
    completions, oracle, stream
):
    kept = LONG_PROMPT[-30:]
    ask = {"model": "tiny", "echo": True, "logprobs": 0, "max_tokens": 0, "n": 3, "stream": stream}
    reply = await completions.create(
        prompt=text_of(LONG_PROMPT), extra_body={"truncate_prompt_tokens": 30}, **ask
    )
    pieces = [chunk.choices[0] async for chunk in reply] if stream else reply.choices
    truth, _ = stock_logprobs(oracle, kept)
    for index in range(3):
        own = [piece for piece in pieces if piece.index == index]
        first, *logprobs = [value for piece in own for value in piece.logprobs.token_logprobs]
        assert ("".join(piece.text for piece in own), first) == (text_of(kept), None)
        assert logprobs == pytest.approx(truth, abs=2e-3)
