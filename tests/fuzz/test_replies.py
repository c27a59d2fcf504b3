"""Reasoning, tool calls and stop strings, on replies made of random fragments."""

import json

import pytest

from draftwire import Resume
from draftwire.messages import join_calls
from draftwire_draft.text.chat.formats.dialects import DIALECTS
from draftwire_draft.text.chat.formats.harmony import HarmonySplitter
from draftwire_draft.text.chat.formats.parser import call_parser
from draftwire_draft.text.chat.formats.writing import write_calls
from draftwire_draft.text.chat.reasoning import ReasoningSplitter, Thinking
from draftwire_draft.text.chat.tools import ToolFormat
from tests.chat.small import EOS, MARKERS, calls_of, small_target
from tests.chat.templates import CHATML, CLOCK, HERMES, LLAMA3, WEATHER
from tests.fuzz.cases import CASES, generators

pytestmark = pytest.mark.fuzz

FRAGMENTS = [
    *MARKERS,
    *("<", "<tool_", "call>", "</thi", "nk>", "\n", "\n" * 70, " ", ";", "a", "水", "🙂"),
    *("{", "}", "[", "]", '"', "\\", ",", "{}", '"name": "clock"', '"parameters": ', "\\ud83d"),
    '{"name": "weather", "arguments": {',
    '{"name": "clock", "parameters": {}}',
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
]
TOOLS = [WEATHER, CLOCK]


def random_text(rng, fragments=FRAGMENTS, longest=14):
    return "".join(rng.choices(fragments, k=rng.randint(1, longest)))


def cut_up(rng, whole):
    cuts = sorted(rng.sample(range(1, len(whole) + 1), min(len(whole), rng.randint(0, 6))))
    return [whole[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def random_value(rng, depth=0):
    if depth > 2 or rng.random() < 0.5:
        return rng.choice([random_text(rng, longest=3), 1.5, None, True])
    members = [random_value(rng, depth + 1) for _ in range(rng.randint(0, 3))]
    return rng.choice([members, {random_text(rng, longest=2): member for member in members}])


def test_the_parsers_do_not_depend_on_how_the_text_is_cut():
    def parsed(pieces, tool_format, state):
        splitter = ReasoningSplitter(state)
        parser = call_parser(tool_format, {"weather": {}, "clock": {}}, b"")
        reasoning, answers = zip(*map(splitter.push, pieces), splitter.flush(), strict=True)
        texts, deltas = zip(*map(parser.push, answers), strict=True)
        calls = {}
        for delta in (delta for some in deltas for delta in some):
            calls[delta.index] = calls.get(delta.index, "") + delta.name + delta.arguments
        return "".join(reasoning), "".join(texts) + parser.flush(), calls

    for seed, rng in generators():
        text = random_text(rng)
        settings = (rng.choice(list(ToolFormat)), rng.choice(list(Thinking)))
        whole = parsed([text], *settings)
        assert parsed(text, *settings) == whole, seed
        assert parsed(cut_up(rng, text), *settings) == whole, seed
        if settings[1] == Thinking.NO and not whole[2]:
            assert whole[1] == text, seed


def test_a_damaged_call_of_any_dialect_is_read_alike_however_it_is_cut():
    def parsed(pieces, tool_format):
        is_harmony = tool_format == ToolFormat.HARMONY
        splitter = (
            HarmonySplitter(Thinking.MAYBE, True) if is_harmony else ReasoningSplitter(Thinking.NO)
        )
        parser = call_parser(tool_format, {"weather": WEATHER["function"]["parameters"]}, b"")
        reasoning, answers = zip(*map(splitter.push, pieces), splitter.flush(), strict=True)
        texts, deltas = zip(*map(parser.push, answers), strict=True)
        calls = [
            (call.name, call.arguments) for call in join_calls([d for some in deltas for d in some])
        ]
        return "".join(reasoning), "".join(texts) + parser.flush(), calls

    for seed, rng in generators():
        tool_format, dialect = rng.choice(list(DIALECTS.items()))
        function = {"name": "weather", "arguments": {"city": "Oslo", "days": random_value(rng)}}
        fragments = [*cut_up(rng, write_calls(dialect, [function] * 2)), dialect.opening, "<|end|>"]
        text = "".join(
            rng.choice([piece] * 6 + ["", random_text(rng, longest=2)]) for piece in fragments
        )
        text += random_text(rng, [*fragments, *FRAGMENTS], longest=6)
        whole = parsed([text], tool_format)
        assert parsed(text, tool_format) == whole, seed
        assert parsed(cut_up(rng, text), tool_format) == whole, seed
        if not whole[2] and tool_format != ToolFormat.HARMONY:
            assert whole[1] == text, seed


def test_a_reply_is_the_same_in_any_windows_and_after_any_resume():
    for seed, rng in generators():
        target = small_target(rng.choice([HERMES, LLAMA3]))
        stops = [random_text(rng, longest=2) for _ in range(rng.randint(0, 2))]
        options = {"tools": TOOLS, "stop_strings": stops}
        ids = [*target.ids(random_text(rng)), EOS]
        whole = target.read_windows([ids], **options)
        expected = (whole.reasoning, whole.text, calls_of(whole), whole.finish.tool_calls)
        cut = target.read_windows(list(filter(None, cut_up(rng, ids))), **options)
        assert (cut.reasoning, cut.text, calls_of(cut), cut.finish.tool_calls) == expected, seed

        count = rng.randrange(len(whole.token_ids))
        first = target.read_windows([ids[:count]], reason=None, **options)
        resume = Resume(output_token_ids=ids[:count], text_bytes=len(first.text.encode()))
        rest = target.read_windows([ids[count:]], resume=resume, **options)
        assert (first.reasoning + rest.reasoning, first.text + rest.text) == expected[:2], seed
        arguments = [call.arguments for call in (*first.tool_calls, *rest.tool_calls)]
        assert "".join(arguments) == "".join(call.arguments for call in whole.tool_calls), seed


def test_well_formed_calls_come_out_as_they_went_in():
    for seed, rng in generators():
        calls = [
            (rng.choice(["weather", "clock"]), {"a": random_value(rng)})
            for _ in range(rng.randint(1, 3))
        ]
        is_tagged = rng.random() < 0.5
        written = []
        for name, arguments in calls:
            members = [("name", name), ("arguments" if is_tagged else "parameters", arguments)]
            rng.shuffle(members)
            written.append(
                json.dumps(dict(members), ensure_ascii=False, indent=rng.choice([None, 1]))
            )
        if is_tagged:
            said = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in written)
            # A thought may be closed, or may end with the calls.
            is_safe_in_thought = "</think>" not in said
            said = rng.choice(["", "<think>a</think>\n", "<think>a\n" * is_safe_in_thought]) + said
        else:
            said = "; ".join(written)
        reply = small_target(HERMES if is_tagged else LLAMA3).read(said, tools=TOOLS)
        assert [(name, json.loads(text)) for name, text in calls_of(reply)] == calls, seed
        assert reply.text == "", seed


@pytest.mark.parametrize("template", [HERMES, LLAMA3], ids=["hermes", "llama3"])
def test_no_text_that_a_grammar_allows_holds_a_call_that_the_request_forbids(template):
    strict = {"type": "function", "function": {"name": "clock", "strict": True}}
    options = {"tools": [strict], "parallel_tool_calls": False}
    fragments = [*FRAGMENTS, '{"name": "clock", "arguments": {"a": 1}}', '"parameters": {"a": 1}']
    call_count = 0
    for markers in (MARKERS, ()):
        target = small_target(template, markers)
        first_state = target.grammar(**options)
        for seed, rng in generators(CASES // 2):
            state = first_state
            ids = []
            # The reply is the longest run of the fragments after which the grammar lets it end.
            said = []
            for fragment in rng.choices(fragments, k=rng.randint(1, 20)):
                later = state.after(target.ids(fragment))
                if not later.error:
                    state = later
                    ids += target.ids(fragment)
                    said = list(ids) if state.allows(EOS) else said
            calls = calls_of(target.read_windows([[*said, EOS]], **options))
            assert calls in ([], [("clock", "{}")]), seed
            call_count += len(calls)
    assert call_count


def test_a_stop_string_cuts_the_text_where_a_plain_search_does():
    target = small_target(CHATML, markers=())
    for seed, rng in generators():
        text = random_text(rng, "ab水\n", 30)
        stops = [random_text(rng, "ab水\n", 5) for _ in range(rng.randint(1, 4))]
        # A token is a byte here, so the first stop string to end wins, and of those the longest.
        matches = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        expected = text[: min(matches)[1]] if matches else text
        windows = list(filter(None, cut_up(rng, [*target.ids(text), EOS])))
        reply = target.read_windows(windows, "a", stop_strings=stops)
        assert (reply.text, bool(reply.finish.stop_string)) == (expected, bool(matches)), seed
