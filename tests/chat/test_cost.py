"""No request ends a process, and one that is past a limit is refused before the work that it asks for."""

import gc
import json
import os
import random
import signal
import string
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import grpc
import psutil
import pytest

from draftwire import GenerateRequest, Resume, build_request, transport
from draftwire.errors import InvalidFieldError, RequestError
from draftwire.v1.verifier_pb2 import VerifyRequest
from draftwire_draft.api.grpc_request import parse_request
from draftwire_draft.api.openai.bodies import parse_body
from draftwire_draft.api.openai.requests import chat_requests, completion_requests
from draftwire_draft.api.openai.schema import ChatBody, CompletionBody
from draftwire_draft.text import tokenizing, transcript
from draftwire_draft.text.chat.calls import CallParser
from draftwire_engine import grammar_trial
from draftwire_engine.grammar import GrammarError
from tests.chat.small import CHAT, small_target
from tests.chat.templates import CHATML, HERMES
from tests.chat.test_openai import connect
from tests.support.bench import start_message
from tests.support.cluster import failure_of
from tests.support.services import serve
from tests.support.tiny import PROMPT

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # completions
MIB = 1 << 20
CONTEXT = 131_072


def chain(links):
    """A schema in which each definition is an array of the next."""
    arrays = {
        str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(links)
    }
    return {"$ref": "#/$defs/0", "$defs": {**arrays, str(links): {}}}


def rule_chain(rule, count):
    return "start: A0\n" + "".join(rule.format(n, n + 1) + "\n" for n in range(count))


@pytest.fixture(scope="module")
async def served(target):
    async with serve(target, http="127.0.0.1:0") as running:
        yield running


async def test_a_long_chain_of_definitions_ends_neither_service(served):
    failure = await failure_of(served.client.generate(PROMPT, json_schema=chain(1500)))
    assert failure.details() == "structure: its definitions are nested too deeply"

    start = start_message(PROMPT)
    start.grammar = "start: %json " + json.dumps(chain(4000), separators=(",", ":"))
    call = served.verifier_stub.Verify()
    await transport.send(call, VerifyRequest(start=start))
    error = RequestError.from_rpc(await failure_of(call.read()))
    assert (error.code, error.field) == (grpc.StatusCode.INVALID_ARGUMENT, "grammar")

    reply = await served.client.generate(PROMPT, json_schema=chain(100), max_tokens=1)
    assert reply.text == "["


@pytest.mark.parametrize(
    "lark",
    [
        rule_chain('A{}: "a" A{}?', 11_000) + 'A11000: "b"',
        (rule_chain("A{}: A{}", 16_000) + 'A16000: "b"').lower(),
        "start: /" + r"\w" * 100_000 + "/",
        "start: /" + "a?" * 100_000 + "/",
        "start: /(?i)" + r"[\w\W]" * 30_000 + "/",
    ],
    ids=["terminals", "rules", "classes", "options", "case-folding"],
)
def test_a_grammar_that_would_take_the_stack_the_memory_or_minutes_is_refused(lark):
    with pytest.raises(GrammarError, match=r"nested too deeply|takes more than"):
        small_target(CHATML).processor.grammars.compiler.compile(lark)


def test_a_trial_server_that_was_killed_is_replaced():
    before = set(psutil.Process().children())
    pool = grammar_trial.TrialPool(1)
    vocabulary = grammar_trial.Vocabulary(2, 0, ((0, b"<end>"), (1, b"<a>")))
    grammars = ["start: <a>", "start: <b>"]
    assert pool.run(vocabulary, grammars).compiled == (True, False)
    (server,) = set(psutil.Process().children()) - before
    os.kill(server.pid, signal.SIGKILL)
    assert pool.run(vocabulary, grammars).compiled == (True, False)


def repeated(member, count):
    return "[" + ",".join([member] * count) + "]"


def tool_with(parameters):
    return f'[{{"function": {{"name": "f", "parameters": {{"a": {parameters}}}}}}}]'


# Each is the field at fault, and a function that writes the body's fields as JSON.
LARGE_BODIES = {
    "huge-prompt": ("prompt", lambda: {"n": 128, "prompt": f'"🙂{"a" * 15 * MIB}"'}),
    "many-choices": ("n", lambda: {"n": 128, "prompt": f'"{"a" * MIB}"'}),
    "many-prompts": ("prompt", lambda: {"prompt": repeated(f'"{"a" * 120_000}"', 128)}),
    "many-ids": ("body", lambda: {"prompt": repeated("1", 8_000_000)}),
    "bad-ids": ("prompt[0]", lambda: {"prompt": repeated("1.5", 200_000)}),
    "many-messages": ("body", lambda: {"messages": repeated(json.dumps(CHAT[0]), 400_000)}),
    "bad-messages": ("messages", lambda: {"messages": repeated("{}", 100_000)}),
    "many-objects": ("body", lambda: {"prompt": '"a"', "user": repeated("{}", 5_000_000)}),
    "deep": ("body", lambda: {"prompt": '"a"', "user": "[" * 101 + "]" * 101}),
    "many-keys": ("k0", lambda: {"prompt": '"a"', **{f"k{n}": 1 for n in range(100_000)}}),
    "huge-stop": ("stop", lambda: {"prompt": '"a"', "stop": f'"🙂{"a" * 15 * MIB}"'}),
    "huge-tool": (
        "tools",
        lambda: {"messages": "[]", "tools": tool_with(repeated("1e300", 300_000))},
    ),
}


@pytest.mark.parametrize("name", LARGE_BODIES)
def test_a_large_body_is_refused_in_bounded_memory(name):
    field, make_fields = LARGE_BODIES[name]
    fields = make_fields()
    raw = ("{" + ",".join(f'"{key}": {value}' for key, value in fields.items()) + "}").encode()
    assert len(raw) <= transport.MAX_MESSAGE_BYTES
    body_type, to_requests = (
        (ChatBody, chat_requests) if "messages" in fields else (CompletionBody, completion_requests)
    )
    tracemalloc.start()
    try:
        with pytest.raises(InvalidFieldError) as caught:
            to_requests(parse_body(body_type, raw, CONTEXT), CONTEXT)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert caught.value.field == field
    assert peak < 100 * MIB


def field(number, content):
    """Serializes a length-delimited field, with its length padded to four bytes."""
    length = bytes(len(content) >> 7 * n & 0x7F | 0x80 * (n < 3) for n in range(4))
    return bytes([number << 3 | 2]) + length + content


@pytest.mark.parametrize(
    ("name", "numbers", "entry"),
    [
        ("chat.messages", [2], b"\x0a\x00"),
        ("chat.messages.tool_calls", [2, 1], b"\x22\x00"),
        ("stopping.stop_strings", [5], b"\x1a\x00"),
        ("tokens.ids", [3, 1], b"\x01\x01"),
        ("request", [], b"\xff\xff"),
    ],
)
async def test_a_generate_request_of_millions_of_entries_is_never_parsed(name, numbers, entry):
    data = entry * 8_000_000
    for number in reversed(numbers):
        data = field(number, data)
    with (
        mock.patch.object(GenerateRequest, "FromString") as parse,
        pytest.raises(InvalidFieldError) as caught,
    ):
        await parse_request(data)
    assert caught.value.field == name
    assert not parse.called


async def test_the_largest_chat_is_parsed():
    call = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
    turn = {"role": "assistant", "content": "a", "tool_calls": [call]}
    request = build_request([turn] * 4096, temperature=0.5, logit_bias={1: 2}, stop_token_ids=[300])
    assert await parse_request(request.SerializeToString()) == request


@pytest.fixture
def tokenized():
    """Returns the lengths of the texts that have been given to a tokenizer."""
    with mock.patch.object(tokenizing, "_ids_of", wraps=tokenizing._ids_of) as spy:
        yield lambda: [len(call.args[1]) for call in spy.call_args_list]


@pytest.mark.parametrize("size", [MIB, 10 * MIB])
@pytest.mark.parametrize("text", ["a1", "<|im_end|>"])
def test_a_prompt_far_past_the_context_is_not_read_to_its_end(tokenized, text, size):
    prompt = [{"role": "user", "content": text * (size // len(text))}]
    with pytest.raises(InvalidFieldError, match="maximum context length is 131072"):
        small_target(CHATML, context_length=CONTEXT).prepare(prompt)
    assert sum(tokenized()) < 2 * CONTEXT


def test_a_long_prompt_that_fits_is_tokenized_whole():
    target = small_target(CHATML, context_length=CONTEXT)
    text = "<|im_start|>" * 20_000 + "a" * (CONTEXT - 20_001)
    assert target.prepare(text).start.prompt_token_ids == target.ids(text)


def test_a_prediction_is_cut_at_the_context(tokenized):
    target = small_target(CHATML, context_length=CONTEXT)
    assert target.prepare("a", prediction="b" * 10 * MIB).prediction == target.ids("b") * CONTEXT
    assert sum(tokenized()) < 2 * CONTEXT


def turn_with_calls(count, arguments="{}"):
    call = {"function": {"name": "f", "arguments": arguments}}
    return [{"role": "assistant", "content": "", "tool_calls": [call] * count}]


@pytest.mark.parametrize(
    ("complaint", "prompt", "options"),
    [
        ("4097 tool calls", turn_with_calls(4097), {}),
        ("too many values", turn_with_calls(101, f'{{"a": {repeated("1", 1000)}}}'), {}),
        ("structure: it is too large", CHAT, {"regex": "a" * 2 * MIB}),
        ("200000", CHAT, {"json_schema": f'{{"enum": {repeated("{}", 300_000)}}}'}),
    ],
    ids=range(4),
)
def test_json_inside_a_request_is_bounded_too(complaint, prompt, options):
    with pytest.raises(InvalidFieldError, match=complaint):
        small_target(HERMES).prepare(prompt, **options)


def test_a_resumed_reply_of_very_long_tokens_is_bounded():
    target = small_target(CHATML, markers=("x" * 200,))
    resume = Resume(output_token_ids=target.ids("x" * 200) * 8000)
    with pytest.raises(InvalidFieldError, match=r"resume\.output_token_ids: .* 1048576 bytes"):
        target.prepare(resume=resume)


@pytest.mark.parametrize("token", ["x" * 50, "z<" * 25], ids=["plain", "near misses"])
def test_a_resumed_reply_with_tools_and_stop_strings_is_read_a_token_at_a_time(token):
    target = small_target(HERMES, markers=(token,))
    resume = Resume(output_token_ids=target.ids(token) * 100)
    tools = [{"type": "function", "function": {"name": "f"}}]
    with mock.patch.object(
        CallParser, "_in_text", autospec=True, side_effect=CallParser._in_text
    ) as read:
        target.prepare(resume=resume, tools=tools, stop_strings="zq")
    assert read.call_count == 100


def test_a_resumed_call_full_of_stop_strings_keeps_none_of_its_pieces():
    target = small_target(HERMES, markers=("d" * 50, "d]" * 10))
    opening = target.ids('<tool_call>{"name": "f", "arguments": {"a": "')
    resume = Resume(output_token_ids=opening + target.ids("d" * 50 + "d]" * 10) * 2000)
    tools = [{"type": "function", "function": {"name": "f"}}]
    with mock.patch.object(transcript, "join_calls") as join_calls:
        prepared = target.prepare(resume=resume, tools=tools, stop_strings="d")
    assert not prepared.transcript.stopped
    assert not join_calls.called


@pytest.mark.parametrize(
    ("prompt", "complaint"),
    [
        ([1] * CONTEXT, "leaves no room for a reply"),
        ([[1], [1] * CONTEXT], "leaves no room for a reply"),
        ("\ud800" * 200_001, "over 200000 lone surrogates"),
    ],
    ids=["ids", "a batch of ids", "surrogates"],
)
def test_a_prompt_is_counted_before_it_is_copied(prompt, complaint):
    with pytest.raises(InvalidFieldError, match=complaint):
        parse_body(CompletionBody, json.dumps({"prompt": prompt}).encode(), CONTEXT)


async def test_the_choices_of_a_prompt_tokenize_it_once(served, tokenized):
    async with connect(served.draft) as api:
        reply = await api.completions.create(model="", prompt=["ab", "cde"], n=8, max_tokens=1)
    assert len(reply.choices) == 16
    assert sorted(tokenized()) == [2, 3]


async def test_a_refused_request_is_freed_without_a_collection(served):
    def live_records():
        return sum(type(thing).__name__ == "GenerationRecord" for thing in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = live_records()
        async with connect(served.draft) as api:
            for _ in range(10):
                body = {"prompt": "a", "guided_regex": "("}
                assert (await api._client.post("completions", json=body)).status_code == 400
                await failure_of(served.client.generate(PROMPT, regex="("))
        assert live_records() == before
    finally:
        gc.enable()


def test_new_words_leave_nothing_behind_on_the_threads_that_tokenize_them():
    target = small_target(CHATML)
    rng = random.Random(0)

    def tokenize_new_words():
        for _ in range(20):
            words = ("".join(rng.choices(string.ascii_lowercase, k=12)) for _ in range(500))
            target.prepare(" ".join(words))

    with ExitStack() as stack:
        before = psutil.Process().memory_info().rss
        for _ in range(8):
            stack.enter_context(ThreadPoolExecutor(1)).submit(tokenize_new_words).result()
        assert psutil.Process().memory_info().rss - before < 24 * MIB
