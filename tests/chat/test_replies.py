"""A reply is read as its model meant it."""

import pytest

from draftwire import FINISH_REASON_LENGTH
from tests.chat.small import EOS, calls_of, small_target
from tests.chat.templates import CHATML, CLOCK, HERMES, LLAMA3, WEATHER

TOOLS = {"tools": [WEATHER, CLOCK]}
ARGUMENTS = '{"city": "<tool_call>"}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'


@pytest.mark.parametrize(
    "said",
    [
        '{"name": "clock", "description": "it ticks"}',
        '{"name": "clock", "description": "it ticks", "parameters": {"type": "object"}}',
        '{"type": "function", "function": {"name": "clock", "parameters": {}}}',
        '{"name": "clock"}',
        '{"name": "clock", "parameters": "none"}',
    ],
)
def test_json_that_only_names_a_tool_is_text(said):
    reply = small_target(LLAMA3).read(said, **TOOLS)
    assert (reply.text, reply.tool_calls) == (said, [])


@pytest.mark.parametrize(
    "said",
    ['<|python_tag|>{"name": "clock", "parameters": {}}', '{"parameters": {}, "name": "clock"}'],
)
def test_an_untagged_call_is_read_in_either_order_and_after_its_special_token(said):
    reply = small_target(LLAMA3).read(said, **TOOLS)
    assert (reply.text, calls_of(reply)) == ("", [("clock", "{}")])


@pytest.mark.parametrize(
    ("ending", "count"),
    [
        (CALL, 1),
        (f"{CALL}\n{CALL}\n", 2),
        (f"{CALL} Or rather:\n{CALL}", 1),
        (CALL.removesuffix("</tool_call>"), 1),
        (f"{CALL} Or not.", 0),
        (CALL.replace("weather", "unknown"), 0),
        (CALL[:-16], 0),
        (f"{CALL}</think>", 0),
    ],
)
def test_calls_that_end_an_unclosed_thought_are_made(ending, count):
    reply = small_target(HERMES).read(f"<think>\nUse <tool_call> tags.\n{ending}", **TOOLS)
    assert calls_of(reply) == [("weather", ARGUMENTS)] * count
    assert reply.finish.tool_calls == count
    assert reply.reasoning.startswith("Use <tool_call> tags.")
    assert reply.text == ""


def test_a_thought_that_is_cut_off_after_a_call_has_not_made_it():
    reply = small_target(HERMES).read(f"<think>{CALL}", reason=FINISH_REASON_LENGTH, **TOOLS)
    assert reply.tool_calls == []


@pytest.mark.parametrize("template", [CHATML, CHATML + "{# [THINK] #}"])
def test_mistrals_special_markers_delimit_reasoning(template):
    target = small_target(template, markers=(), special=("[THINK]", "[/THINK]"))
    reply = target.read("[THINK]Hm.[/THINK]Yes")
    assert (reply.reasoning, reply.text) == ("Hm.", "Yes")
    assert target.allows("[THINK]Hm.[/THINK]Yes", choices=["Yes"])


@pytest.mark.parametrize("said", [" Hello you", "  indented", "<|im_start|> Hi", "Hi"])
def test_a_sentencepiece_chat_begins_as_transformers_decodes_it(said):
    target = small_target(CHATML, sentencepiece=True)
    assert target.read(said).text == target.tokenizer.decode(target.ids(said))


def test_a_first_space_stays_where_it_is_part_of_the_text():
    sentencepiece = small_target(CHATML, sentencepiece=True)
    assert sentencepiece.read(" upon", "Once").text == " upon"
    assert sentencepiece.read(" a", choices=[" a"]).text == " a"
    assert small_target(CHATML).read(" a").text == " a"


@pytest.mark.parametrize("stop", ["<|im_start|>", "<|im_start|>user"])
def test_a_special_token_in_a_stop_string_becomes_a_stop_id(stop):
    target = small_target(HERMES, markers=(), special=("<think>", "</think>"))
    stopping = target.prepare(stop_strings=[stop, "</think>"]).start.stopping
    assert stopping.stop_token_ids == target.ids("<|im_start|>")


def test_a_long_run_of_whitespace_is_not_held_back():
    target = small_target(HERMES)
    for opening, part in (("", "text"), ("<think>a", "reasoning"), ("<tool_call>", "text")):
        ids = target.ids(opening + "\n" * 2000)
        reply = target.read_windows([ids], reason=None, **TOOLS)
        assert getattr(reply, part).count("\n") > 1900
        assert getattr(target.read_windows([[*ids, EOS]], **TOOLS), part).count("\n") == 2000
