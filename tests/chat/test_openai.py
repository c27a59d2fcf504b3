"""The official client against a running pair."""

import asyncio
import gc
import ssl

import openai
import pydantic
import pytest

from draftwire import transport
from tests.chat.templates import CLOCK, WEATHER
from tests.services.test_access import issue
from tests.support.cluster import watch_generations
from tests.support.passes import passes_held
from tests.support.services import eventually
from tests.support.tiny import PROMPT

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # completions
CHAT = [{"role": "user", "content": "Hello"}]
ASK = {"model": "tiny", "messages": CHAT}
NO_THOUGHT = {"chat_template_kwargs": {"enable_thinking": False}}


def connect(draft, key="unused", scheme="http", **options):
    return openai.AsyncOpenAI(
        base_url=f"{scheme}://{draft.http_address}/v1", api_key=key, max_retries=0, **options
    )


@pytest.fixture
async def api(services):
    async with connect(services.draft) as client:
        yield client


async def test_plain_and_streamed_chats_equal_grpc_for_each_choice(api, services):
    shared = {
        "seed": 3,
        "temperature": 0.8,
        "top_p": 0.9,
        "frequency_penalty": 0.2,
        "top_logprobs": 2,
    }
    truths = [
        await services.client.generate(CHAT, choice=n, max_tokens=12, top_k=50, **shared)
        for n in range(2)
    ]
    ask = {
        "model": "alias",
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
        "n": 2,
        "max_completion_tokens": 12,
        "logprobs": True,
        "user": "me",
        **shared,
        "extra_body": {"top_k": 50, "unknown_but_null": None},
    }
    whole = await api.chat.completions.create(**ask)
    assert [choice.message.content for choice in whole.choices] == [truth.text for truth in truths]
    assert truths[0].text != truths[1].text
    for choice, truth in zip(whole.choices, truths, strict=True):
        entries = choice.logprobs.content
        assert [entry.logprob for entry in entries] == pytest.approx(
            [entry.logprob for entry in truth.logprobs], abs=1e-5
        )
        assert (
            b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == truth.text
        )
        assert choice.finish_reason == "length"
        assert len(entries[0].top_logprobs) == 2
    prompt = truths[0].finish.prompt_tokens
    assert whole.model == "alias"
    assert whole.usage.prompt_tokens == prompt
    assert whole.usage.total_tokens == prompt + 24

    stream = await api.chat.completions.create(
        **ask, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [chunk async for chunk in stream]
    for index, truth in enumerate(truths):
        choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
        assert "".join(choice.delta.content or "" for choice in choices) == truth.text
        assert choices[0].delta.role == "assistant"
        assert [c.finish_reason for c in choices if c.finish_reason] == ["length"]
    assert last.choices == []
    assert last.usage.completion_tokens == 24


async def test_completions_take_texts_and_ids_and_stop(api, services):
    truth = await services.client.generate("Once", seed=1, max_tokens=16)
    ask = {"model": "tiny", "seed": 1}
    batch = await api.completions.create(prompt=["Once", "Twice"], logprobs=1, **ask)
    assert batch.choices[0].text == truth.text
    assert len(batch.choices) == 2
    assert batch.usage.completion_tokens == 32
    assert batch.choices[0].logprobs.text_offset[:2] == [
        0,
        len(batch.choices[0].logprobs.tokens[0]),
    ]
    stopped = await api.completions.create(
        prompt=list(truth.start.prompt_token_ids), stop=truth.text[20:26], **ask
    )
    assert stopped.choices[0].text == truth.text[:20]
    assert stopped.choices[0].finish_reason == "stop"
    stream = await api.completions.create(prompt="Once", echo=True, stream=True, **ask)
    assert "".join([chunk.choices[0].text async for chunk in stream]) == "Once" + truth.text


async def test_streamed_choices_open_in_order(api):
    for _ in range(3):
        stream = await api.chat.completions.create(**ASK, n=8, max_tokens=1, stream=True)
        choices = [chunk.choices[0] async for chunk in stream]
        assert [choice.index for choice in choices if choice.delta.role] == list(range(8))


async def test_equal_prompts_share_their_noise_only_under_a_seed(api):
    for seed, texts in ((None, 3), (1, 1)):
        reply = await api.completions.create(model="tiny", prompt=["Once"] * 3, seed=seed)
        assert len({choice.text for choice in reply.choices}) == texts


async def test_vllms_harmless_fields_and_short_forms_pass(api):
    ask = {**ASK, "seed": 1, "max_tokens": 6, "n": 2}
    harmless = {
        "request_id": "a",
        "priority": 0,
        "bad_words": [],
        "length_penalty": 1.0,
        "best_of": 2,
    }
    harmless |= {"echo": False, "add_special_tokens": False, "include_reasoning": True}
    schema = {"guided_json": {"type": "object", "required": ["a"]}, **NO_THOUGHT}
    named = {"type": "function", "function": {"name": "clock"}}
    untyped = {"function": CLOCK["function"]}
    # A template prints a tool's keys in order, so the long form must have the usual order too.
    typed = {"type": "function", **untyped}
    for usual, other in (
        ({}, harmless),
        (schema, {**schema, "response_format": {"type": "json_object"}}),
        ({"tools": [typed], "tool_choice": named}, {"tools": [untyped], "tool_choice": untyped}),
    ):
        replies = [
            await api.chat.completions.create(**ask, extra_body=fields) for fields in (usual, other)
        ]
        assert replies[0].choices == replies[1].choices


async def test_usage_has_cached_accepted_and_rejected_tokens(cluster, services, says):
    lookup_only = {"http": "127.0.0.1:0", "served_model_name": "tiny"}
    draft = await cluster.draft(verifier_address=services.verifier.address, **lookup_only)
    api = await cluster.enter_async_context(connect(draft))
    text = "one two three four five six seven eight nine ten"
    long = [{"role": "user", "content": "word " * 40}]
    ask = {"model": "tiny", "messages": long, "extra_body": {"max_draft_tokens": 4}}
    with says(text):
        await api.chat.completions.create(**ask)
        reply = await api.chat.completions.create(
            **ask, prediction={"type": "content", "content": text.replace("four", "forty")}
        )
    details = reply.usage.completion_tokens_details
    assert reply.choices[0].message.content == text
    assert reply.usage.prompt_tokens_details.cached_tokens == 48
    assert min(details.accepted_prediction_tokens, details.rejected_prediction_tokens) > 0


async def test_a_whole_tool_loop_plain_and_streamed(api, says, services, tokenizer, monkeypatch):
    arguments = '{"city": "Zürich", "days": 2}'
    calls = f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>\n'
    calls += '<tool_call>{"name": "clock"}</tool_call>'
    ask = {"model": "tiny", "tools": [WEATHER, CLOCK], "seed": 1}
    with says(f"<think>\nAsk.\n</think>\n\n{calls}"):
        (choice,) = (await api.chat.completions.create(messages=CHAT, **ask)).choices
        async with api.chat.completions.stream(messages=CHAT, **ask) as stream:
            (streamed,) = (await stream.get_final_completion()).choices
    for reply in (choice, streamed):
        message = reply.message
        assert reply.finish_reason == "tool_calls"
        assert (message.content or None) is None
        assert message.reasoning == "Ask."
        assert [(c.function.name, c.function.arguments) for c in message.tool_calls] == [
            ("weather", arguments),
            ("clock", "{}"),
        ]
    assert [call.id for call in streamed.message.tool_calls] == [
        call.id for call in choice.message.tool_calls
    ]

    prompts = []
    add = services.verifier.engine.add
    monkeypatch.setattr(
        services.verifier.engine,
        "add",
        lambda request, *rest: (
            prompts.append(tokenizer.decode(request.token_ids)) or add(request, *rest)
        ),
    )
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "rain"}
        for call in choice.message.tool_calls
    ]
    with says("Take an umbrella."):
        for earlier in (choice.message, streamed.message):
            (answer,) = (
                await api.chat.completions.create(messages=[*CHAT, earlier, *results], **ask)
            ).choices
            assert answer.message.content == "Take an umbrella."
            assert answer.finish_reason == "stop"
    assert prompts[0] == prompts[1]
    assert all(part in prompts[0] for part in (arguments, "Ask.", "<tool_response>rain"))


async def test_parse_gives_a_pydantic_model(api):
    class Verdict(pydantic.BaseModel):
        guilty: bool
        years: int = pydantic.Field(ge=0, le=9)

    reply = await api.chat.completions.parse(
        **ASK, response_format=Verdict, seed=1, extra_body=NO_THOUGHT
    )
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    chosen = await api.chat.completions.create(
        **ASK, extra_body={"structured_outputs": {"choice": ["a b"]}, **NO_THOUGHT}
    )
    assert chosen.choices[0].message.content == "a b"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("parameter", "fields"),
    [
        ("temperature", {"temperature": -1}),
        ("temperature", {"temperature": "hot"}),
        ("max_tokens", {"max_tokens": 2**40}),
        ("n", {"n": 0}),
        ("stop", {"stop": [""]}),
        ("top_logprobs", {"top_logprobs": 2}),
        ("reasoning_effort", {"reasoning_effort": "some"}),
        ("best_of", {"best_of": 3}),
        ("messages", {"messages": []}),
        ("messages", {"messages": [{"role": "user", "content": "a " * 3000}]}),
        (
            "messages[0].content[0].type",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        ),
        ("tools[0]", {"tools": [{"type": "custom"}]}),
        ("tool_choice", {"tool_choice": "sometimes"}),
        ("tool_choice.function.name", {"tool_choice": {"function": {}}}),
        ("structured_outputs.grammar", {"structured_outputs": {"grammar": "a"}}),
        ("bad_words", {"bad_words": [""]}),
        ("guided_regex", {"guided_regex": "("}),
        ("response_format", {"guided_regex": "a", "response_format": {"type": "json_object"}}),
    ],
)
async def test_a_refusal_names_its_parameter(api, stream, parameter, fields):
    with pytest.raises(openai.BadRequestError) as caught:
        await api.chat.completions.create(**ASK, stream=stream, extra_body=fields)
    assert caught.value.param == parameter
    assert caught.value.type == "invalid_request_error"


async def test_a_prompt_that_is_too_long_has_openais_code(api):
    # The second is so long that it is refused without being tokenized.
    for words in (3000, 200_000):
        with pytest.raises(openai.BadRequestError) as caught:
            await api.completions.create(model="tiny", prompt="a " * words)
        assert caught.value.code == "context_length_exceeded"
        assert caught.value.param == "prompt"


async def test_a_field_that_quotes_the_context_does_not_get_that_code(api):
    with pytest.raises(openai.BadRequestError) as caught:
        await api.completions.create(
            model="tiny", prompt="a", extra_body={"a: the model's context": 1}
        )
    assert caught.value.code is None
    assert caught.value.param == "a: the model's context"


@pytest.mark.parametrize(
    "body",
    [b"{", b"[]", b'{"prompt": "\xff"}', b"[" * 10**5, b" " * (transport.MAX_MESSAGE_BYTES + 1)],
    ids=range(5),
)
async def test_a_body_that_is_not_a_request_is_refused(api, body):
    response = await api._client.post("completions", content=body)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == "body"


async def test_models_and_unknown_names(api):
    assert [model.id async for model in api.models.list()] == ["tiny", "alias"]
    assert (await api.models.retrieve("alias")).max_model_len == 2048
    with pytest.raises(openai.NotFoundError, match="tiny or alias"):
        await api.chat.completions.create(model="other", messages=CHAT)
    with pytest.raises(openai.NotFoundError) as caught:
        await api.embeddings.create(model="tiny", input="a")
    assert caught.value.type == "invalid_request_error"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_disconnect_stops_every_choice_and_leaves_nothing(api, services, stream):
    scheduler = services.verifier.engine.scheduler
    ask = {**ASK, "n": 3, "extra_body": {"ignore_eos": True}}
    generations = watch_generations(services.verifier)
    await eventually(lambda: not services.draft.connections.calls)

    async def read():
        async with await api.chat.completions.create(**ask, stream=stream) as chunks:
            async for _ in chunks:
                pass

    gc.disable()
    try:
        tasks = len(asyncio.all_tasks())
        readers = [asyncio.create_task(read()) for _ in range(4)]
        await eventually(lambda: len(scheduler.running) == 12)
        for reader in readers:
            reader.cancel()
        await eventually(lambda: not (len(scheduler.running) or services.draft.drafter.num_streams))
        await eventually(lambda: len(asyncio.all_tasks()) <= tasks)
    finally:
        gc.enable()
    assert (
        max(len(generation.token_ids) for generation in generations)
        < services.verifier.dispatcher.info.context_length
    )
    assert scheduler.tables.usage == 0


async def test_it_shares_keys_tls_limits_and_request_ids_with_grpc(cluster, tmp_path):
    server, client = issue(tmp_path)
    verifier = await cluster.verifier()
    draft = await cluster.draft(verifier, http="127.0.0.1:0", token="key", max_streams=1, **server)

    def secure(key, with_certificate=True):
        context = ssl.create_default_context(cafile=client["tls_ca"])
        if with_certificate:
            context.load_cert_chain(client["client_cert"], client["client_key"])
        return connect(
            draft, key, "https", http_client=openai.DefaultAsyncHttpxClient(verify=context)
        )

    ask = {"model": verifier.config.target_model, "prompt": PROMPT, "max_tokens": 2}
    async with secure("key") as api, secure("other") as stranger, secure("key", False) as anonymous:
        for call in (stranger.models.list, lambda: stranger.completions.create(**ask)):
            with pytest.raises(openai.AuthenticationError):
                await call()
        with pytest.raises(openai.APIConnectionError):
            await anonymous.completions.create(**ask)
        with passes_held(verifier) as held:
            first = asyncio.create_task(
                api.completions.create(**ask, extra_headers={"x-request-id": "r1"})
            )
            await eventually(held.is_set)
            with pytest.raises(openai.RateLimitError, match="--max-streams") as caught:
                await api.completions.create(**ask)
        assert caught.value.response.headers["retry-after"] == "1"
        assert (await first)._request_id == "r1"
    issue(tmp_path)
    await asyncio.sleep(1.05)
    async with secure("key") as renewed:
        assert (await renewed.completions.create(**ask)).choices


async def test_a_failure_in_mid_stream_is_an_error_event(cluster):
    verifier = await cluster.verifier()
    async with connect(
        await cluster.draft(verifier, http="127.0.0.1:0", failover_timeout=0.1)
    ) as api:
        stream = await api.completions.create(
            model="", prompt=PROMPT, max_tokens=400, stream=True, extra_body={"ignore_eos": True}
        )
        await anext(stream)
        await verifier.stop()
        with pytest.raises(openai.APIError, match="no verifier took"):
            [chunk async for chunk in stream]
