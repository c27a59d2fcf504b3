"""Chat completions, Responses and Messages are one generation, and all routes share the same guards."""

import asyncio
import json
import logging

import anthropic
import httpx2
import openai
import pydantic
import pytest

from draftwire import transport
from tests.chat.clients import anthropic_client, openai_client
from tests.chat.templates import WEATHER
from tests.chat.test_openai import CHAT, NO_THOUGHT, connect
from tests.support.cluster import watch_generations
from tests.support.services import eventually

RULE = "Be brief."
FUNCTION = WEATHER["function"]
RESPONSES_TOOL = {"type": "function", **FUNCTION}
ANTHROPIC_TOOL = {
    "name": "weather",
    "description": FUNCTION["description"],
    "input_schema": FUNCTION["parameters"],
}
ARGUMENTS = {"city": "Zürich", "days": 2}
CALL = json.dumps({"name": "weather", "arguments": ARGUMENTS}, ensure_ascii=False)
BODIES = {
    "/v1/responses": {"input": "a", "max_output_tokens": 1},
    "/v1/messages": {"messages": CHAT, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": CHAT},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
}


class Apis:
    """Asks each API the same question, and returns its whole reply whether or not it is streamed."""

    def __init__(self, chat_client, responses_client, messages_client):
        self.chat_client = chat_client
        self.responses_client = responses_client
        self.messages_client = messages_client

    async def chat(self, stream, history=(), **fields):
        messages = [{"role": "system", "content": RULE}, *CHAT, *history]
        fields = {"model": "tiny", "messages": messages, "max_tokens": 60, **fields}
        completions = self.chat_client.chat.completions
        if not stream:
            return (await completions.create(**fields)).choices[0].message
        async with completions.stream(**fields) as events:
            await events.until_done()
            return events.current_completion_snapshot.choices[0].message

    async def responses(self, stream, history=(), **fields):
        items = [*CHAT, *history]
        fields = {"model": "tiny", "instructions": RULE, "input": items, **fields}
        if not stream:
            return await self.responses_client.responses.create(max_output_tokens=60, **fields)
        async with self.responses_client.responses.stream(max_output_tokens=60, **fields) as events:
            seen = [event async for event in events]
        deltas = [event.delta for event in seen if event.type == "response.output_text.delta"]
        assert "".join(deltas) == seen[-1].response.output_text
        return seen[-1].response

    async def messages(self, stream, history=(), **fields):
        fields = {"model": "tiny", "system": RULE, "messages": [*CHAT, *history], **fields}
        if not stream:
            return await self.messages_client.messages.create(max_tokens=60, **fields)
        async with self.messages_client.messages.stream(max_tokens=60, **fields) as events:
            return await events.get_final_message()


@pytest.fixture
async def apis(services):
    draft = services.draft
    async with (
        connect(draft) as chat,
        openai_client(draft) as responses,
        anthropic_client(draft) as messages,
    ):
        yield Apis(chat, responses, messages)


def http(draft):
    return httpx2.AsyncClient(base_url=f"http://{draft.http_address}", trust_env=False, timeout=60)


@pytest.fixture
async def raw(services):
    async with http(services.draft) as client:
        yield client


@pytest.fixture
def prompts(services, tokenizer):
    """Returns the text of each prompt that the verifier has got during the test."""
    generations = watch_generations(services.verifier)
    return lambda: [tokenizer.decode(list(each._start.prompt_token_ids)) for each in generations]


@pytest.mark.parametrize("stream", [False, True])
async def test_the_three_apis_give_one_text(apis, services, stream):
    options = {"seed": 5, "temperature": 0.9, "top_k": 40}
    chat = [{"role": "system", "content": RULE}, *CHAT]
    truth = await services.client.generate(chat, max_tokens=60, max_draft_tokens=0, **options)
    response = await apis.responses(stream, extra_body=options)
    message = await apis.messages(stream, extra_body=options)
    assert len(truth.text) > 60
    assert (await apis.chat(stream, extra_body=options)).content == truth.text
    assert (response.output_text, response.status) == (truth.text, "incomplete")
    assert [block.text for block in message.content] == [truth.text]
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 60)

    cached = response.usage.input_tokens_details.cached_tokens
    assert (response.usage.input_tokens, cached) == (truth.finish.prompt_tokens, 16)
    assert message.usage.cache_read_input_tokens == cached
    assert message.usage.input_tokens == truth.finish.prompt_tokens - cached


@pytest.mark.parametrize("stream", [False, True])
async def test_a_tool_call_is_completed_on_each_api_with_one_prompt(apis, says, prompts, stream):
    with says(f"<think>\nAsk.\n</think>\n\nOne moment.\n<tool_call>\n{CALL}\n</tool_call>"):
        reply = await apis.chat(False, tools=[WEATHER])
        response = await apis.responses(stream, tools=[RESPONSES_TOOL])
        message = await apis.messages(stream, tools=[ANTHROPIC_TOOL])
    (chat_call,) = reply.tool_calls
    thought, remark, call = response.output
    assert (thought.content[0].text, remark.content[0].text) == ("Ask.", "One moment.")
    assert (call.name, json.loads(call.arguments)) == ("weather", ARGUMENTS)
    assert response.status == call.status == "completed"
    thinking, text, use = message.content
    assert (thinking.thinking, text.text, use.input) == ("Ask.", "One moment.", ARGUMENTS)
    assert thinking.signature
    assert message.stop_reason == "tool_use"

    chat_result = {"role": "tool", "tool_call_id": chat_call.id, "content": "rain"}
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "rain"}
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result]},
    ]
    with says("Take an umbrella."):
        reply = await apis.chat(False, [reply, chat_result], tools=[WEATHER])
        response = await apis.responses(stream, [*response.output, output], tools=[RESPONSES_TOOL])
        message = await apis.messages(stream, turns, tools=[ANTHROPIC_TOOL])
    assert reply.content == response.output_text == message.content[0].text == "Take an umbrella."
    assert message.stop_reason == "end_turn"
    first, second = prompts()[::3]
    assert prompts() == [first] * 3 + [second] * 3
    assert all(part in second for part in (CALL, "Ask.", "One moment.", "<tool_response>rain"))


async def test_each_api_parses_structured_output(apis):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    fields = {"model": "tiny", "extra_body": {"seed": 1}}
    response = await apis.responses_client.responses.parse(
        input=CHAT, text_format=Verdict, reasoning={"effort": "none"}, **fields
    )
    message = await apis.messages_client.messages.parse(
        messages=CHAT,
        max_tokens=300,
        output_format=Verdict,
        thinking={"type": "disabled"},
        **fields,
    )
    assert isinstance(response.output_parsed, Verdict)
    assert message.parsed_output == response.output_parsed


async def test_a_thinking_budget_ends_the_reasoning_on_each_api(apis, says):
    with says("<think> one two three four five six"):
        reply = await apis.chat(False, extra_body={"thinking_token_budget": 2})
        message = await apis.messages(True, thinking={"type": "enabled", "budget_tokens": 2})
        unlimited = await apis.chat(False, extra_body={"thinking_token_budget": -1})
        budget = {"thinking_token_budget": 2, "guided_choice": ["yes"]}
        chosen = await apis.chat(False, extra_body=budget)
    assert (reply.reasoning, reply.content) == (" one two", " four five six")
    assert (message.content[0].thinking, message.content[1].text) == (
        reply.reasoning,
        reply.content,
    )
    assert unlimited.reasoning == " one two three four five six"
    assert (chosen.reasoning, chosen.content) == (" one two", "yes")


@pytest.mark.parametrize("route", BODIES)
async def test_each_route_checks_its_body_and_its_model(raw, route):
    async def error_of(status, **request):
        response = await raw.post(route, **request)
        assert response.status_code == status
        assert (response.json().get("type") == "error") == route.startswith("/v1/messages")
        return response.json()["error"]["message"]

    body = BODIES[route]
    assert (await raw.post(route, json=body | {"model": "alias"})).status_code == 200
    assert "tiny or alias" in await error_of(404, json=body | {"model": "other"})
    assert await error_of(400, json=body | {"odd": 1}) == "odd: is not supported"
    assert "body: is not JSON" in await error_of(400, content=b"{")
    assert "the limit is" in await error_of(400, content=b" " * (transport.MAX_MESSAGE_BYTES + 1))


@pytest.mark.parametrize(
    ("route", "field", "kind"),
    [
        ("/v1/chat/completions", "messages", "image_url"),
        ("/v1/responses", "input", "input_image"),
        ("/v1/messages", "messages", "image"),
    ],
)
async def test_a_large_image_is_refused_as_an_image(raw, route, field, kind):
    message = {"role": "user", "content": [{"type": kind, "data": "a" * 2_000_000}]}
    error = (await raw.post(route, json={field: [message]})).json()["error"]
    assert error["message"].startswith(f"{field}[0].content[0].type: {kind} is not supported")


async def test_an_overflow_is_reported_as_each_client_expects(apis, raw):
    long = [{"role": "user", "content": "a " * 3000}]
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: .* 2048 tokens"):
        await apis.messages(True, long)
    with pytest.raises(openai.BadRequestError) as caught:
        await apis.responses(False, long)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")
    *_, name, data = (
        (await raw.post("/v1/responses", json={"input": long, "stream": True}))
        .text.strip()
        .split("\n")
    )
    failed = json.loads(data.removeprefix("data: "))["response"]
    assert (name, failed["error"]["code"]) == ("event: response.failed", "context_length_exceeded")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_disconnect_stops_the_generation(apis, services, stream):
    scheduler = services.verifier.engine.scheduler
    generations = watch_generations(services.verifier)
    endless = {"ignore_eos": True, **NO_THOUGHT}
    readers = [
        asyncio.create_task(
            apis.responses(stream, extra_body=endless | {"max_output_tokens": 10**6})
        ),
        asyncio.create_task(apis.messages(stream, extra_body=endless | {"max_tokens": 10**6})),
    ]
    await eventually(lambda: len(scheduler.running) == 2)
    for reader in readers:
        reader.cancel()
    await eventually(lambda: not len(scheduler.running))
    assert max(generation.length for generation in generations) < 2048


async def test_the_tokenizers_routes_agree_with_generation(apis, raw, services, tokenizer):
    async def post(route, **body):
        return (await raw.post(route, json=body)).json()

    text = "<|im_start|>Grüße " * 1000
    ids = tokenizer.encode(text)
    reply = await post("/tokenize", prompt=text, add_special_tokens=False, return_token_strs=True)
    assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (ids, len(ids), 2048)
    assert reply["token_strs"] == tokenizer.convert_ids_to_tokens(ids)
    assert await post("/detokenize", tokens=ids) == {"prompt": text}
    assert (await post("/tokenize", prompt="a " * 100_000))["count"] == 100_001

    start = (await services.client.generate(CHAT, tools=[WEATHER], max_tokens=1)).start
    assert (await post("/tokenize", messages=CHAT, tools=[WEATHER]))[
        "tokens"
    ] == start.prompt_token_ids
    counted = await apis.messages_client.messages.count_tokens(
        model="tiny", messages=CHAT, tools=[ANTHROPIC_TOOL]
    )
    assert counted.input_tokens == len(start.prompt_token_ids)
    for route, parameter, body in (
        ("/detokenize", "tokens", {"tokens": [10**30]}),
        ("/detokenize", "tokens", {"tokens": [-1]}),
        ("/tokenize", "body", {}),
        ("/tokenize", "tools", {"prompt": "a", "tools": []}),
        ("/tokenize", "messages[0].role", {"messages": [{"role": "?"}]}),
    ):
        assert (await post(route, **body))["error"]["param"] == parameter

    info = (await raw.get("/tokenizer_info")).json()
    assert (info["eos_token"], info["bos_token"]) == (tokenizer.eos_token, tokenizer.bos_token)
    assert "<tool_call>" in info["chat_template"]


async def test_an_unknown_route_is_logged_as_text(raw, caplog):
    response = await raw.post("/v1/messages/batches%0Aforged?key=secret")
    assert (response.status_code, response.json()["error"]["type"]) == (404, "not_found_error")
    assert (await raw.get("/tokenize")).status_code == 405
    assert [text for text in caplog.messages if "No route" in text] == [
        r"No route for POST '/v1/messages/batches\nforged' (404).",
        "No route for GET '/tokenize' (405).",
    ]


async def test_keys_unknown_fields_failures_and_health(cluster, caplog):
    verifier = await cluster.verifier()
    settings = {"token": "key", "ignore_unknown_fields": True, "failover_timeout": 0.1}
    draft = await cluster.draft(verifier, http="127.0.0.1:0", **settings)
    raw = await cluster.enter_async_context(http(draft))
    key = {"x-api-key": "key"}
    for route, body in BODIES.items():
        assert (await raw.post(route, json=body, headers={"x-api-key": "no"})).status_code == 401
        response = await raw.post(route, json=body | {"odd\nname": 1}, headers=key)
        assert response.status_code == 200
    (warning,) = [r for r in caplog.records if r.levelno == logging.WARNING and "odd" in r.message]
    assert r"'odd\nname'" in warning.message
    known = {"prompt": "a", "use_beam_search": True}
    assert (await raw.post("/v1/completions", json=known, headers=key)).status_code == 400
    for route in ("/version", "/tokenizer_info"):
        assert (await raw.get(route)).status_code == 401
    assert (await raw.get("/version", headers=key)).json()["version"][0].isdigit()
    both = {"x-api-key": "other", "authorization": "Bearer key"}
    assert (await raw.get("/version", headers=both)).status_code == 200
    assert (await raw.post("/ping")).status_code == 200

    messages = await cluster.enter_async_context(anthropic_client(draft, "key"))
    responses = await cluster.enter_async_context(openai_client(draft, "key"))
    endless = {"model": "", "stream": True, "extra_body": {"ignore_eos": True}}
    blocks = await messages.messages.create(messages=CHAT, max_tokens=400, **endless)
    items = await responses.responses.create(input="a", **endless)
    await verifier.stop()
    with pytest.raises(anthropic.APIStatusError, match=r"no verifier took.*overloaded_error"):
        [event async for event in blocks]
    with pytest.raises(openai.APIError, match="no verifier took"):
        [event async for event in items]

    draft.fleet.replicas[0]._remembered_seconds = 0
    health = await raw.get("/health")
    assert (health.status_code, health.json()["error"]["message"]) == (503, "no verifier answers")
