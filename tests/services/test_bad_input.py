"""Bad input gets INVALID_ARGUMENT naming the field, and disturbs no other request."""

import asyncio
import math

import grpc
import pytest

from draftwire import GenerateRequest, Resume, build_request
from tests.support.services import serve
from tests.support.tiny import EOS, PROMPT, VOCABULARY

BAD_OPTIONS = [
    *(("sampling.temperature", {"temperature": value}) for value in (-1, math.nan, math.inf)),
    ("sampling.top_k", {"top_k": -1}),
    *(("sampling.top_p", {"top_p": value}) for value in (0, 1.01)),
    ("sampling.min_p", {"min_p": 2}),
    ("sampling.repetition_penalty", {"repetition_penalty": 0}),
    ("sampling.presence_penalty", {"presence_penalty": math.inf}),
    ("sampling.frequency_penalty", {"frequency_penalty": math.nan}),
    ("sampling.top_logprobs", {"top_logprobs": 21}),
    *(
        ("sampling.logit_bias", {"logit_bias": bias})
        for bias in ({VOCABULARY: 1}, {-1: 1}, {5: math.nan})
    ),
    ("stopping.max_tokens", {"max_tokens": 0}),
    ("stopping.min_tokens", {"min_tokens": -1}),
    ("stopping.min_tokens", {"min_tokens": 5, "max_tokens": 4}),
    *(
        ("stopping.stop_strings", {"stop_strings": stops})
        for stops in ([""], ["a"] * 65, ["a" * 1025])
    ),
    ("stopping.stop_token_ids", {"stop_token_ids": [VOCABULARY]}),
    ("stopping.stop_token_ids", {"stop_token_ids": range(VOCABULARY), "min_tokens": 1}),
    *(("speculation.max_draft_tokens", {"max_draft_tokens": value}) for value in (-1, 257)),
    ("cache_salt", {"cache_salt": "a" * 257}),
    *(
        ("resume.output_token_ids", {"resume": Resume(output_token_ids=ids)})
        for ids in ([-1], [EOS, 5], [5] * 600)
    ),
    ("resume.output_token_ids", {"resume": Resume(output_token_ids=[3, 4]), "stop_strings": "a"}),
    *(
        ("resume.text_bytes", {"resume": Resume(output_token_ids=[5], text_bytes=n)})
        for n in (-1, 2)
    ),
]
BAD_REQUESTS = [
    *((field, build_request(PROMPT, **options)) for field, options in BAD_OPTIONS),
    ("prompt", GenerateRequest()),
    *(("text", build_request(text)) for text in ("", "a" * 512, "a" * 5_000_000)),
    *(("tokens.ids", build_request(ids)) for ids in ([], [VOCABULARY], [-1], [5] * 512)),
    ("chat.messages", GenerateRequest(chat={})),
    *(
        ("chat.messages[0].role", build_request([{"role": role, "content": "a"}]))
        for role in ("", "user<close>")
    ),
]


async def refusal(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    return caught.value.details()


async def test_each_bad_request_names_its_field_while_a_good_one_runs(pair):
    options = {"seed": 1, "ignore_eos": True, "max_tokens": 500, "max_draft_tokens": 2}
    beside = asyncio.create_task(pair.client.generate(PROMPT, **options))
    for field, request in BAD_REQUESTS:
        details = await refusal(pair.client.generate(request))
        assert details.removeprefix("verifier: ").startswith(field), (field, details)
    assert (await beside).token_ids == (await pair.client.generate(PROMPT, **options)).token_ids


async def test_a_prompt_that_can_never_fit_is_refused_and_a_long_reply_fills_the_cache(zoo):
    async with serve(zoo.model(template=None), cache_size=2 * 8192, lookup=False) as services:
        generate = services.client.generate
        assert "tokens.ids: the prompt's 33 tokens can never fit" in await refusal(
            generate([5] * 33)
        )
        for limits in ({}, {"max_tokens": 25}, {"max_tokens": 2**31 - 1, "min_tokens": 100}):
            assert len((await generate(PROMPT, ignore_eos=True, **limits)).token_ids) == 24
        assert "no chat template" in await refusal(generate([{"role": "user", "content": "a"}]))
        assert "no draft model or lookup" in await refusal(generate(PROMPT, max_draft_tokens=4))


def test_the_client_refuses_what_it_cannot_send():
    with pytest.raises(TypeError, match="unknown option 'temprature'"):
        build_request("a", temprature=0)
    with pytest.raises(ValueError, match="seed"):
        build_request("a", seed=-1)
