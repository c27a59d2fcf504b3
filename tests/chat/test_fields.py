"""Over HTTP, a field means what OpenAI says that it means, and an error names what was sent."""

import json

import openai
import pytest

from tests.chat.templates import WEATHER
from tests.chat.test_openai import ASK, CHAT, NO_THOUGHT, connect
from tests.support.services import serve

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # completions
PHRASE = "This model's maximum context length is"


@pytest.fixture
async def api(services):
    async with connect(services.draft) as client:
        yield client


async def test_parts_of_characters_have_logprobs_of_their_own(api, says, tokenizer):
    text = "緊鬱a"
    with says(text):
        reply = await api.completions.create(model="tiny", prompt="a", logprobs=5, max_tokens=20)
    logprobs = reply.choices[0].logprobs
    *spelled, letter, _ = logprobs.tokens
    assert "".join(token.removeprefix("bytes:") for token in spelled) == repr("緊鬱".encode())[2:-1]
    assert all(token.startswith("bytes:") for token in spelled)
    assert [len(top) for top in logprobs.top_logprobs] == [5] * len(logprobs.tokens)
    assert (letter, logprobs.text_offset[-2]) == ("a", text.index("a"))


async def test_guesses_are_not_reported_as_a_predictions(api):
    reply = await api.chat.completions.create(
        **ASK, max_tokens=30, seed=1, extra_body={"max_draft_tokens": 4}
    )
    details = reply.usage.completion_tokens_details
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (0, 0)
    assert reply.speculation["drafted_tokens"] > reply.speculation["accepted_tokens"] > 0


async def test_a_prompt_past_the_context_or_the_cache_has_the_code_and_the_phrase(zoo):
    async with (
        serve(zoo.model(), cache_size=2 * 8192, http="127.0.0.1:0") as small,
        connect(small.draft) as api,
    ):
        for ask, length in (
            ({"prompt": "a" * 600}, 512),
            ({"prompt": "a" * 600_000}, 512),
            ({"prompt": "a" * 2_000_000}, 512),
            ({"prompt": "a" * 33}, 32),
        ):
            with pytest.raises(openai.BadRequestError, match=f"{length} tokens") as caught:
                await api.completions.create(model="", **ask)
            assert f"{PHRASE} {length} tokens" in caught.value.body["message"]
            assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("route", "parameter", "fields"),
    [
        ("completions", "logprobs", {"logprobs": 21}),
        ("completions", "logprobs", {"logprobs": 2**40}),
        ("completions", "prompt", {"prompt": [10**6]}),
        ("chat/completions", "top_logprobs", {"logprobs": True, "top_logprobs": 21}),
        ("chat/completions", "max_completion_tokens", {"max_completion_tokens": 0}),
        ("chat/completions", "max_completion_tokens", {"max_completion_tokens": 2**40}),
        ("chat/completions", "structured_outputs.grammar", {"structured_outputs": {"grammar": ""}}),
        ("chat/completions", "structured_outputs.regex", {"structured_outputs": {"regex": "("}}),
        ("chat/completions", "structured_outputs.json", {"structured_outputs": {"json": "{"}}),
        ("chat/completions", "guided_choice", {"guided_choice": []}),
        ("chat/completions", "guided_json", {"guided_json": {"not": {}}}),
        ("chat/completions", "guided_regex", {"guided_regex": "a", "guided_choice": ["a"]}),
        ("chat/completions", "documents", {"documents": [{"text": "a"}]}),
        ("chat/completions", "temperature", {"top_p": 0, "temperature": -1}),
    ],
)
async def test_an_error_names_a_field_that_was_sent(api, route, parameter, fields):
    prompt = {"prompt": "a"} if route == "completions" else {"messages": CHAT}
    error = (await api._client.post(route, json=prompt | fields)).json()["error"]
    assert error["param"] == parameter
    assert error["message"].startswith(f"{parameter}: ")


async def test_a_lone_surrogate_is_a_replacement_character(api):
    async def reply(text):
        body = json.dumps({"prompt": text, "echo": True, "max_tokens": 1, "seed": 1})
        return (await api._client.post("completions", content=body)).json()["choices"][0]["text"]

    mended = await reply("\ud83d a \ude00\ud83d\U0001f600 \\ud83d")
    assert mended == await reply("\ufffd a \ufffd\ufffd\U0001f600 \\ud83d")
    assert mended.startswith("\ufffd a")


async def test_top_p_of_0_is_greedy(api):
    greedy, narrowest = [
        await api.chat.completions.create(**ASK, max_tokens=8, **options)
        for options in ({"temperature": 0}, {"top_p": 0, "temperature": 2})
    ]
    assert narrowest.choices == greedy.choices


async def test_a_seed_of_minus_1_is_no_seed(api):
    reply = await api.completions.create(model="tiny", prompt=["a"] * 3, seed=-1)
    assert len({choice.text for choice in reply.choices}) == 3


async def test_a_special_token_stops_a_reply(api, says):
    with says("Hi.<|im_start|>user"):
        for fields in ({}, {"tools": [WEATHER], "parallel_tool_calls": False}):
            reply = await api.chat.completions.create(**ASK, stop="<|im_start|>", **fields)
            assert reply.choices[0].message.content == "Hi."
            assert reply.choices[0].finish_reason == "stop"


@pytest.mark.parametrize(
    ("arguments", "reason"), [('{"city": "Os', "stop"), ('{"city": "Oslo"}', "tool_calls")]
)
async def test_half_a_call_is_not_a_reason_to_call(api, says, arguments, reason):
    with says(f'<tool_call>\n{{"name": "weather", "arguments": {arguments}'):
        reply = await api.chat.completions.create(**ASK, tools=[WEATHER], extra_body=NO_THOUGHT)
    assert reply.choices[0].finish_reason == reason


@pytest.mark.parametrize("stream", [False, True])
async def test_token_ids_and_the_stop_reason_are_returned(api, services, stream):
    async def chunks_of(create, **fields):
        reply = await create(model="tiny", seed=1, max_tokens=8, stream=stream, **fields)
        return [chunk async for chunk in reply] if stream else [reply]

    truth = await services.client.generate(CHAT, seed=1, max_tokens=8)
    prompt = list(truth.start.prompt_token_ids)
    extra = {"return_token_ids": True, "stop_token_ids": truth.token_ids[4:5]}
    chat = await chunks_of(api.chat.completions.create, messages=CHAT, extra_body=extra)
    text = await chunks_of(api.completions.create, prompt=prompt, extra_body=extra)
    assert chat[0].prompt_token_ids == text[0].choices[0].prompt_token_ids == prompt
    for chunks in (chat, text):
        assert [id_ for chunk in chunks for id_ in chunk.choices[0].token_ids] == truth.token_ids[
            :5
        ]
        assert chunks[-1].choices[0].stop_reason == truth.token_ids[4]


async def test_vllms_options_reach_the_generation(api, says, tokenizer):
    async def choice_of(**fields):
        fields = {"return_token_ids": True, "max_tokens": 20, "seed": 1, **fields}
        reply = await api.chat.completions.create(**ASK, extra_body=fields)
        return tokenizer.decode(reply.prompt_token_ids), reply.choices[0]

    with says("one<|im_start|> two three"):
        shown = {"skip_special_tokens": False, "include_stop_str_in_output": True, "stop": "two"}
        _, choice = await choice_of(priority=3, **shown)
        assert (choice.message.content, choice.stop_reason) == ("one<|im_start|> two", "two")
        _, choice = await choice_of(bad_words=["two"])
        assert choice.message.content.startswith("one")
        assert "two" not in choice.message.content
        prompt, _ = await choice_of(reasoning_effort="none")
        assert prompt.endswith("</think>\n\n")
        prompt, _ = await choice_of(continue_final_message=True, truncate_prompt_tokens=1)
        assert prompt == "Hello"
        prompt, _ = await choice_of(add_generation_prompt=False)
        assert prompt.endswith("Hello<|im_end|>\n")
        _, choice = await choice_of(structured_outputs={"grammar": 'root ::= "on" [a-d]'})
        assert choice.message.content in ("ona", "onb", "onc", "ond")
    cut = {"truncate_prompt_tokens": -1}
    reply = await api.completions.create(model="tiny", prompt=[9] * 3000, extra_body=cut)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (2047, 1)
    cut = {"truncate_prompt_tokens": 1, "max_tokens": 0}
    reply = await api.completions.create(model="tiny", prompt="a b", echo=True, extra_body=cut)
    assert reply.choices[0].text == " b"
