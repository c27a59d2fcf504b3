"""A damaged request is either prepared, or refused with an error that names one of its fields."""

import copy
import json
from contextlib import suppress
from functools import partial

import pytest
from google.protobuf.message import DecodeError

from draftwire import GenerateRequest
from draftwire.errors import InvalidFieldError
from draftwire.v1.generation_pb2 import GenerationStart
from draftwire.v1.verifier_pb2 import GetModelInfoResponse
from draftwire_draft.api import grpc_request, tokenizer
from draftwire_draft.api.anthropic import requests as anthropic
from draftwire_draft.api.anthropic.replies import MessageBuilder
from draftwire_draft.api.anthropic.schema import CountTokensBody, MessagesBody
from draftwire_draft.api.http.errors import error_response
from draftwire_draft.api.openai.bodies import parse_body
from draftwire_draft.api.openai.errors import PARAMETERS, as_sent
from draftwire_draft.api.openai.replies import ReplyBuilder
from draftwire_draft.api.openai.requests import chat_requests, completion_requests
from draftwire_draft.api.openai.schema import ChatBody, CompletionBody
from draftwire_draft.api.responses import requests as responses
from draftwire_draft.api.responses.replies import ResponseBuilder
from draftwire_draft.api.responses.schema import ResponsesBody
from draftwire_draft.text.json_input import Shape, load_object
from draftwire_draft.text.records import Response
from draftwire_serving import parsing
from tests.chat.agents import CLAUDE_CODE, CODEX
from tests.chat.small import small_target
from tests.chat.templates import GEMMA, HERMES, LLAMA31, RETRIEVAL, WEATHER
from tests.fuzz.cases import generators

pytestmark = pytest.mark.fuzz

CONTEXT = 8192
CALL = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": '{"a": 1}'}}
SCHEMA = {"name": "a", "strict": False, "schema": WEATHER["function"]["parameters"]}
SHARED = {"n": 2, "seed": 1, "top_p": 0.5, "stop": ["a"], "logit_bias": {"5": 1}, "min_tokens": 1}
CHAT_BODY = {
    "messages": [
        {"role": "developer", "content": [{"type": "text", "text": "a"}]},
        {"role": "user", "content": "b", "name": "c"},
        {"role": "assistant", "content": None, "reasoning": "d", "tool_calls": [CALL]},
        {"role": "tool", "content": "e", "tool_call_id": "c"},
    ],
    "tools": [WEATHER],
    "tool_choice": "required",
    "response_format": {"type": "json_schema", "json_schema": SCHEMA},
    "chat_template_kwargs": {"enable_thinking": False},
    "prediction": {"content": "f"},
    "max_completion_tokens": 9,
    **SHARED,
}
COMPLETION_BODY = {"prompt": ["a", "b"], "logprobs": 2, "guided_regex": "a+", **SHARED}
OPTIONS_BODY = {
    "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}],
    "continue_final_message": True,
    "truncate_prompt_tokens": 9,
    "thinking_token_budget": 3,
    "bad_words": ["a b"],
    "priority": 1,
    "reasoning_effort": "low",
    "structured_outputs": {"grammar": 'root ::= "a"'},
}
ODD_VALUES = [
    *(None, True, 0, -1, 2**31, 2**64, 10**400, 0.5, 1e308, float("nan"), float("inf")),
    *("", "a", "\0", "\ud83d", "<|im_end|>", "{", "(", '{"a": 1e999}', "system", "none"),
    *([], [[]], [5], ["a"], {}, {"": {}}, {"$ref": "#"}, {"type": "text"}),
]
ODD_KEYS = [
    *("pattern", "required", "properties", "patternProperties", "format", "discriminator"),
    *(
        "maximum",
        "maxLength",
        "propertyNames",
        "anyOf",
        "strict",
        "documents",
        "x-guidance",
        "\ud83d",
    ),
    *ChatBody.model_fields,
    *ResponsesBody.model_fields,
    *MessagesBody.model_fields,
]


def containers_in(value):
    if isinstance(value, dict | list):
        yield value
        for member in value.values() if isinstance(value, dict) else value:
            yield from containers_in(member)


def damaged_value(rng, original):
    value = json.loads(json.dumps(original))
    for _ in range(rng.randint(1, 3)):
        container = rng.choice(list(containers_in(value)))
        odd = copy.deepcopy(rng.choice(ODD_VALUES))
        keys = list(container) if isinstance(container, dict) else range(len(container))
        action = rng.choice(["add", "replace", "remove"]) if keys else "add"
        if action == "replace":
            container[rng.choice(keys)] = odd
        elif action == "remove":
            del container[rng.choice(keys)]
        elif isinstance(container, dict):
            container[rng.choice(ODD_KEYS)] = odd
        else:
            container.append(odd)
    return value


def damaged_bytes(rng, original):
    data = bytearray(original)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        data[at : at + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
    return bytes(data)


def random_target(rng):
    return small_target(rng.choice([HERMES, LLAMA31, GEMMA, RETRIEVAL]))


def generating(to_requests, builder):
    """Returns what a route does with a body, up to its first event."""

    def answer(body, processor):
        requests = to_requests(body, CONTEXT)
        replies = builder(body, requests, "model", "id")
        processor.prepare(requests[0])
        return replies.add(0, Response(start=GenerationStart()))

    return answer


ROUTES = {
    "chat": (CHAT_BODY, ChatBody, PARAMETERS, generating(chat_requests, ReplyBuilder)),
    "options": (OPTIONS_BODY, ChatBody, PARAMETERS, generating(chat_requests, ReplyBuilder)),
    "completions": (
        COMPLETION_BODY,
        CompletionBody,
        PARAMETERS,
        generating(completion_requests, ReplyBuilder),
    ),
    "responses": (
        CODEX,
        ResponsesBody,
        responses.PARAMETERS,
        generating(responses.responses_requests, ResponseBuilder),
    ),
    "messages": (
        CLAUDE_CODE,
        MessagesBody,
        anthropic.PARAMETERS,
        generating(
            anthropic.messages_requests,
            partial(MessageBuilder, model_info=lambda _: GetModelInfoResponse()),
        ),
    ),
    "count_tokens": (CLAUDE_CODE, CountTokensBody, anthropic.PARAMETERS, tokenizer.count_tokens),
    "tokenize": (
        {"messages": CHAT_BODY["messages"], "tools": [WEATHER], "return_token_strs": True},
        tokenizer.TokenizeBody,
        PARAMETERS,
        tokenizer.tokenize,
    ),
    "detokenize": ({"tokens": [5, 6]}, tokenizer.DetokenizeBody, {}, tokenizer.detokenize),
}


def refusal_of(target, body_type, parameters, answer, raw):
    try:
        body = parse_body(body_type, raw, CONTEXT)
    except InvalidFieldError as error:
        return error
    try:
        json.dumps(answer(body, target.processor), allow_nan=False)
    except InvalidFieldError as error:
        return as_sent(error, body, parameters)
    return None


@pytest.mark.parametrize("name", ROUTES)
def test_http_bodies(name):
    original, *route = ROUTES[name]
    outcomes = set()
    for seed, rng in generators():
        fields = damaged_value(rng, original)
        raw = json.dumps(fields).encode()
        is_intact = rng.random() < 0.9
        error = refusal_of(
            random_target(rng), *route, raw if is_intact else damaged_bytes(rng, raw)
        )
        outcomes.add(error is None)
        if error:
            parameter = json.loads(error_response(error, {}).body)["error"]["param"]
            names = {"body", "\ufffd", *original, *fields}
            assert not is_intact or parameter.split(".")[0].split("[")[0] in names, (seed, error)
    assert outcomes == {True, False}


async def test_generate_requests(monkeypatch):
    """Counting a request's fields refuses nothing that protobuf would parse."""
    (request, _) = chat_requests(ChatBody.model_validate(CHAT_BODY), CONTEXT)
    original = request.SerializeToString(deterministic=True)
    monkeypatch.setattr(parsing, "SMALL_BYTES", 0)
    for seed, rng in generators():
        data = damaged_bytes(rng, original)
        expected = parsed = None
        with suppress(DecodeError):
            expected = GenerateRequest.FromString(data).SerializeToString(deterministic=True)
        with suppress(InvalidFieldError):
            damaged = await grpc_request.parse_request(data)
            parsed = damaged.SerializeToString(deterministic=True)
            random_target(rng).processor.prepare(damaged)
        assert parsed == expected, seed


def test_json_is_measured_and_read_as_the_standard_library_reads_it():
    def depth_of(value):
        members = value.values() if isinstance(value, dict) else value
        return 1 + max(map(depth_of, members), default=0) if isinstance(value, dict | list) else 0

    characters = ["\\", '"', "[", "}", ",", "u", "d83d", "\ud83d", "\ude00", "水"]
    for seed, rng in generators():
        texts = ["".join(rng.choices(characters, k=rng.randint(0, 6))) for _ in range(3)]
        value = {"a": texts, "b": [{"c": [texts[0]]}] * rng.randint(0, 2)}
        raw = json.dumps(value).encode()
        shape = Shape.of(raw)
        assert (shape.nodes, shape.depth) == (8 + 4 * len(value["b"]), depth_of(value)), seed
        whole = [
            text.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for text in texts
        ]
        assert load_object("body", raw)["a"] == whole, seed
