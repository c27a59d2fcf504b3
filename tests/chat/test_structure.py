"""Grammars, on a random model that would say anything."""

import asyncio
import json
import re
import threading
from collections import Counter
from pathlib import Path
from typing import Literal

import jsonschema
import pydantic
import pytest

from draftwire import FINISH_REASON_LENGTH, Reply, Resume, build_request
from draftwire_draft.text.chat.schemas import as_arguments, enforceable
from draftwire_engine import grammar
from tests.chat.templates import CLOCK, LLAMA3, WEATHER
from tests.support.cluster import essence, failure_of
from tests.support.services import serve
from tests.support.tiny import PROMPT, VOCABULARY

CHAT = [{"role": "user", "content": "Say it"}]
NO_THOUGHT = {"chat_template_kwargs": {"enable_thinking": False}}
SCHEMAS = [
    WEATHER["function"]["parameters"],
    {
        "type": "array",
        "items": {"type": "integer", "multipleOf": 3, "maximum": 99, "minimum": -99},
        "maxItems": 3,
    },
    {"type": "string", "format": "date"},
    {"type": "string", "pattern": "^[é水a-c]{2,5}$"},
    {"type": "string", "maxLength": 9},
    {"anyOf": [{"type": "null"}, {"type": "boolean"}, {"const": {"a": ['"']}}]},
    {"type": "array", "items": {"$ref": "#"}, "maxItems": 2},
    {
        "type": "array",
        "prefixItems": [{"type": "boolean"}, {"enum": [1.5, "x"]}],
        "items": False,
        "minItems": 2,
    },
    {
        "type": "object",
        "properties": {"k": {"type": "number", "exclusiveMinimum": 0}},
        "required": ["k"],
    },
    {},
]


async def test_200_sampled_replies_validate_or_end_by_length_and_equal_plain(services):
    async def finished(seed):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        window = (None, 2, 8)[seed % 3]
        options = {
            "json_schema": schema,
            "seed": seed,
            "max_tokens": 30,
            "temperature": 1,
            **NO_THOUGHT,
        }
        reply = await services.client.generate(CHAT, max_draft_tokens=window, **options)
        assert essence(reply) == essence(
            await services.client.generate(CHAT, max_draft_tokens=0, **options)
        )
        if reply.finish.reason != FINISH_REASON_LENGTH:
            jsonschema.validate(
                json.loads(reply.text), schema, format_checker=jsonschema.FormatChecker()
            )
        return reply.finish

    finishes = [
        finish
        for first in range(0, 200, 20)
        for finish in await asyncio.gather(*map(finished, range(first, first + 20)))
    ]
    assert sum(finish.reason != FINISH_REASON_LENGTH for finish in finishes) > 100
    assert sum(finish.accepted_tokens for finish in finishes) > 200


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": r"\d{3}/[a-z]{2}\n?"}, r"\d{3}/[a-z]{2}\n?"),
        ({"choices": ["yes", "yes, but", 'a "b" \\ 🙂']}, r'yes|yes, but|a "b" \\ 🙂'),
        ({"choices": ["", *(f"label {n}" for n in range(5000))]}, r"|label \d+"),
        ({"json_object": True, "max_tokens": 4}, r"(?s)\{.*"),
    ],
)
async def test_other_forms_hold_and_resume_from_any_token(services, options, pattern):
    for seed in range(3):
        whole = await services.client.generate("Say it", seed=seed, max_draft_tokens=4, **options)
        assert re.fullmatch(pattern, whole.text)
        for cut in range(1, len(whole.token_ids)):
            resume = Resume(output_token_ids=whole.token_ids[:cut])
            rest = await services.client.generate("Say it", seed=seed, resume=resume, **options)
            assert rest.token_ids == whole.token_ids[cut:]
            assert rest.text == whole.text


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(ge=-(2**63), le=2**63 - 1)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    format: pydantic.UUID4


class Home(pydantic.BaseModel, extra="forbid"):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    path: Path = pydantic.Field(json_schema_extra={"maxLength": 3})


async def test_what_pydantic_writes_is_enforced_without_best_effort(services):
    schema = Home.model_json_schema()
    pets = set()
    for member in schema["$defs"].values():
        member["additionalProperties"] = False
    for seed in range(6):
        reply = await services.client.generate(
            CHAT, json_schema=schema, seed=seed, temperature=5, max_draft_tokens=0, **NO_THOUGHT
        )
        pets.add(Home.model_validate_json(reply.text).pet.kind)
    assert pets == {"cat", "dog"}


def test_only_schemas_are_rewritten_and_only_listed_arguments_are_closed():
    data = {"format": "path", "maximum": 10**30}
    assert enforceable({"const": data, "items": data}) == {
        "const": data,
        "items": {"maximum": 10**18},
    }
    schemas = [None, {"properties": {}}, {"type": "object"}, {"properties": {}, "required": ["a"]}]
    assert ["additionalProperties" in as_arguments(schema) for schema in schemas] == [
        True,
        True,
        False,
        False,
    ]


async def test_the_draft_follows_the_grammar(target):
    """A draft that is the target guesses right only if it has the same masks."""
    exact = {"draft_quantization": "none", "max_branches": 1, "lookup": False}
    async with serve(target, target, **exact) as services:
        reply = await services.client.generate(
            PROMPT, regex="([a-f][0-9]){30}", seed=1, max_draft_tokens=4
        )
    assert re.fullmatch("([a-f][0-9]){30}", reply.text)
    assert reply.finish.accepted_tokens == reply.finish.drafted_tokens > 20


async def test_with_no_model_forced_text_is_still_guessed(target):
    async with serve(target) as services:
        reply = await services.client.generate(PROMPT, choices=["qwertyuiop"], max_draft_tokens=8)
    assert reply.text == "qwertyuiop"
    assert reply.finish.target_passes == 3


def test_a_guess_that_breaks_the_grammar_harms_nothing(target_with, tokenizer):
    state = target_with(None).grammars.compiler.compile("start: /[ab]+/")
    before = state.mask()
    (a, z) = tokenizer.convert_tokens_to_ids(["a", "z"])
    assert set(state.masks([z, a, a, z, 2, a], [-1, 0, -1, 2, 2, 4])) == {-1, 2, 4}
    assert state.mask() == before
    assert state.error == ""


@pytest.mark.parametrize("variables", [{}, {"always_think": True}])
async def test_a_grammar_starts_after_the_reasoning(services, says, variables):
    with says(f"{'' if variables else '<think>'}Free {{words\n</think>\n\nNot digits"):
        reply = await services.client.generate(
            CHAT, regex="[0-9]{3}", chat_template_kwargs=variables, seed=1
        )
    assert reply.reasoning == "Free {words"
    assert bool(re.fullmatch("[0-9]{3}", reply.text))


def assert_valid_calls(reply):
    for call in reply.tool_calls:
        schema = (
            WEATHER["function"]["parameters"] if call.name == "weather" else {"maxProperties": 0}
        )
        jsonschema.validate(json.loads(call.arguments), schema)


@pytest.mark.parametrize("llama", [False, True], ids=["hermes", "llama3"])
async def test_required_and_named_choices_give_valid_calls(services, cluster, tmp_path, llama):
    client = services.client
    names = set()
    if llama:
        (tmp_path / "chat.jinja").write_text(LLAMA3)
        draft = await cluster.draft(
            verifier_address=services.verifier.address, chat_template=str(tmp_path / "chat.jinja")
        )
        client = await cluster.client(draft)
    for seed in range(6):
        options = {"tools": [WEATHER, CLOCK], "seed": seed, "temperature": 5, **NO_THOUGHT}
        some = await client.generate(
            CHAT, tool_choice="required", parallel_tool_calls=seed > 2, **options
        )
        one = await client.generate(CHAT, tool_choice={"function": {"name": "weather"}}, **options)
        assert some.text == ""
        assert one.text == ""
        assert [call.name for call in one.tool_calls] == ["weather"]
        assert len(some.tool_calls) == 1 or (seed > 2 and some.tool_calls)
        for reply in (some, one):
            assert_valid_calls(reply)
        names |= {call.name for call in some.tool_calls}
    assert names == {"weather", "clock"}


async def test_each_restriction_binds_a_model_that_wants_two_bad_calls(services, says):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
    strict = {**WEATHER, "function": {**WEATHER["function"], "strict": True}}

    async def reply(tool=WEATHER, **options):
        return await services.client.generate(
            CHAT, tools=[tool], seed=1, max_tokens=150, **NO_THOUGHT, **options
        )

    with says(f"Well.\n{call}\n{call}"):
        free = await reply()
        single = await reply(parallel_tool_calls=False)
        none = await reply(tool_choice="none")
        held = await reply(strict, parallel_tool_calls=False)
        formed = await reply(choices=["Well."])
    assert [(answer.text, len(answer.tool_calls)) for answer in (free, single, held, formed)] == [
        ("Well.", n) for n in (2, 1, 1, 0)
    ]
    assert none.tool_calls == []
    assert "<tool_call>" not in none.text
    assert_valid_calls(held)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, 'structure: [^%]*uniqueItems"]$'),
        ({"regex": "(a"}, "structure: "),
        ({"regex": "a" * 300_000}, "structure: .*the limit is 262144"),
        ({"regex": "a+", "resume": Resume(output_token_ids=[VOCABULARY - 1])}, "does not follow"),
    ],
)
async def test_a_grammar_that_cannot_hold_is_refused(pair, options, complaint):
    failure = await failure_of(pair.client.generate(PROMPT, **options))
    assert failure.code().name == "INVALID_ARGUMENT", failure
    assert bool(re.search(complaint, failure.details())), failure


async def test_slow_compiles_time_out_and_stall_no_other_stream(pair, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(grammar.GrammarCompiler, "compile", lambda *_: released.wait())
    for known in pair.draft.fleet.targets.values():
        monkeypatch.setattr(known.grammars, "timeout", 2)
    slow = asyncio.gather(
        *(failure_of(pair.client.generate(PROMPT, regex="a" * (1 + n % 5))) for n in range(40))
    )
    try:
        await asyncio.sleep(0.3)
        assert Reply.join(
            [response async for response in pair.client.stream(PROMPT, max_tokens=2)]
        ).token_ids
        assert not slow.done()
        assert Counter(failure.details() for failure in await slow) == {
            "structure: it did not compile within 2 s": 32,  # each grammar takes one of four threads
            "too many grammars are compiling": 8,
        }
    finally:
        released.set()


async def test_best_effort_leaves_out_only_what_cannot_be_enforced(pair):
    item = {"type": "string", "pattern": "^(?!a).*$", "maxLength": 1}
    schema = {"type": "array", "items": item, "uniqueItems": True, "minItems": 1, "maxItems": 1}
    reply = await pair.client.generate(PROMPT, json_schema=schema, best_effort=True, seed=1)
    assert [len(text) <= 1 for text in json.loads(reply.text)] == [True]


def test_a_restricted_llama_cannot_call_by_reordering_its_keys(target_with, tokenizer):
    target = target_with(LLAMA3)
    start = target.prepare(build_request(CHAT, tools=[CLOCK], parallel_tool_calls=False)).start
    state = target.grammars.compiler.compile(start.grammar)
    failed = [
        bool(state.after(tokenizer.encode(text)).error) for text in ('{"type": "function"', "Hi {")
    ]
    assert failed == [True, False]
