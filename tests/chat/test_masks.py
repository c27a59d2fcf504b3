"""A grammar forbids only what the request forbids, and every way to end a reply works with it."""

import json
import re

import pytest

from draftwire_engine.grammar import GrammarError
from tests.chat.small import MARKERS, small_target
from tests.chat.templates import CHATML, CLOCK, HERMES, LLAMA3, WEATHER
from tests.support.tiny import PROMPT

STRICT = {"tools": [{**WEATHER, "function": {**WEATHER["function"], "strict": True}}, CLOCK]}
ARGUMENTS = '{"city": "Oslo", "days": 2}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
BAD_CALL = CALL.replace("Oslo", "Rome")
BARE = f'{{"name": "weather", "parameters": {ARGUMENTS}}}'
REQUIRED = {"tool_choice": "required"}
ONE = {"parallel_tool_calls": False}
NONE = {"tool_choice": "none"}
JSON = {"json_object": True}
OPENED = {"chat_template_kwargs": {"always_think": True}}


@pytest.mark.parametrize("markers", [MARKERS, ()], ids=["tokens", "spelled"])
@pytest.mark.parametrize(
    ("said", "options", "allowed"),
    [
        ("\n<think>Hm.</think>\n{}", JSON, True),
        (f"\n<think>Hm.</think>\n{CALL}", REQUIRED, True),
        (f"\n<think>Hm.</think>\n{CALL}", {}, True),
        (f"{CALL}\n", REQUIRED, True),
        (f"{CALL}\n", ONE, True),
        (f"\n{CALL}\n\n{CALL}{CALL}", REQUIRED, True),
        (CALL.replace("\n", ""), {}, True),
        (f"First.\n{CALL}\nThen:\n{CALL}\nDone.", {}, True),
        ("<think>Use <tool_call></tool_call> tags.</think>No need.", {}, True),
        ("<think>Use <tool_call> tags.</think>{}", JSON, True),
        (f"<think>Maybe {CALL} or not.</think>No.", {}, True),
        (f"<think>So:\n{CALL}", {}, True),
        (f"So:\n{CALL}\n", OPENED, True),
        ("<thinking> is a tag", {}, True),
        (f"<think>So:\n{BAD_CALL}", {}, False),
        ("<think>No end", {}, False),
        (BAD_CALL, {}, False),
        (f"{CALL} and {BAD_CALL}", {}, False),
        (f"{CALL}\n{CALL}", ONE, False),
        (f"{CALL} Done.", REQUIRED, False),
        (CALL, NONE, False),
    ],
)
def test_hermes(markers, said, options, allowed):
    assert small_target(HERMES, markers).allows(said, **STRICT, **options) == allowed


@pytest.mark.parametrize(
    ("said", "options", "allowed"),
    [
        *(
            (answer, options, True)
            for answer in ('{"city": "Lima"}', '{"name": "Ann"}', '{"name": "weather", "a": 1}')
            for options in ({}, NONE, JSON)
        ),
        *((BARE, options, True) for options in ({}, REQUIRED, JSON)),
        *((f"<|python_tag|>{BARE}", options, True) for options in ({}, REQUIRED, JSON)),
        (f"{BARE}; {BARE}\n{BARE}\n", {}, True),
        (BARE.replace("Oslo", "Rome"), {}, False),
        (' {"parameters": {}, "name": "weather"}', {}, False),
        (f"{BARE}; {BARE}", ONE, False),
        (BARE, NONE, False),
    ],
)
def test_llama3(said, options, allowed):
    assert small_target(LLAMA3).allows(said, **STRICT, **options) == allowed


@pytest.mark.parametrize("schema", [{}, {"type": "string", "maxLength": 5}])
def test_a_string_may_escape_any_character(schema):
    target = small_target(CHATML)
    assert target.allows(json.dumps("café🙂"), json_schema=schema)
    assert not target.allows('"\\ud83d"', json_schema=schema)


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        ({"type": "object", "propertyNames": {"type": "string"}}, '{"a": 1}'),
        ({"propertyNames": {"type": "string", "description": "A key."}}, '{"a": 1}'),
        ({"propertyNames": True, "unevaluatedProperties": True, "dependentRequired": {}}, "{}"),
        ({"type": "string", "format": "cuid", "pattern": "^c[a-z]+$"}, '"cat"'),
        ({"type": "string", "maxLength": 2**63 - 1}, '"cat"'),
        ({"type": "null", "description": "long " * 100_000}, "null"),
    ],
    ids=range(6),
)
def test_a_keyword_that_forbids_nothing_is_served(schema, said):
    assert small_target(CHATML).allows(said, json_schema=schema)


@pytest.mark.parametrize(
    ("member", "value"),
    [
        *(
            ({"type": "string", "pattern": pattern}, "z")
            for pattern in (
                r"\ba\b",
                r"(a)\1",
                r"(?<n>a)\k<n>",
                r"(?>a)",
                r"\Aa\Z",
                "(^a|b$)c",
                "[^]",
            )
        ),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 2**62),
        ({"type": "number", "minimum": 5e-324}, 1),
        ({"type": "number", "multipleOf": 0.123456789012}, 1),
        ({"patternProperties": {"^(?!a)": {}}, "additionalProperties": False}, {"b": 1}),
    ],
)
def test_best_effort_leaves_out_a_keyword_and_keeps_its_neighbours(member, value):
    target = small_target(CHATML)
    schema = {"type": "array", "prefixItems": [member, {"type": "string", "pattern": "^a+$"}]}
    options = {"json_schema": schema, "best_effort": True}
    assert target.allows(json.dumps([value, "aa"]), **options)
    assert not target.allows(json.dumps([value, "b"]), **options)


def test_a_refusal_does_not_quote_our_grammar():
    with pytest.raises(GrammarError) as caught:
        small_target(HERMES).grammar(json_schema={"propertyNames": {"maxLength": 1}}, **STRICT)
    assert (
        str(caught.value) == 'failed to compile JSON schema: Unimplemented keys: ["propertyNames"]'
    )


@pytest.mark.parametrize("options", [STRICT, {"choices": ["Hi"]}])
def test_a_special_stop_token_may_end_a_reply(options):
    target = small_target(HERMES)
    assert target.allows("Hi<|im_start|>", stop_strings="<|im_start|>", **options)
    assert not target.allows("Hi<|im_start|>", **options)


@pytest.mark.parametrize("window", [0, 4])
@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"choices": ["yes", "no"]}, "yes|no"),
        ({"regex": "a{1,3}"}, "aaa"),
        ({"regex": "a+"}, "a{5}"),
    ],
)
async def test_min_tokens_holds_until_the_grammar_ends(pair, options, pattern, window):
    eager_to_end = {"logit_bias": {2: 100}, "min_tokens": 5, "max_draft_tokens": window}
    reply = await pair.client.generate(PROMPT, **eager_to_end, **options)
    assert re.fullmatch(pattern, reply.text)
    assert reply.token_ids[-1] == 2
