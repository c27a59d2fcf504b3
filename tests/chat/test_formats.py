"""Each family's calls and reasoning survive the way through its template, its grammar and its parser."""

import json
import random

import jsonschema
import pytest

from draftwire import FINISH_REASON_LENGTH, Resume, build_request
from draftwire.errors import InvalidFieldError
from draftwire_draft.text.chat.formats.parser import call_parser
from draftwire_draft.text.chat.reasoning import MARKERS_BY_NAME
from draftwire_draft.text.chat.template import ChatSettings, load_template
from draftwire_draft.text.chat.tools import ToolFormat
from draftwire_engine.errors import StartupError
from draftwire_serving.config import DraftConfig
from tests.chat.family_templates import FAMILIES, HARMONY, HARMONY_TOKENS, Family
from tests.chat.small import CHAT, EOS, calls_of, small_target
from tests.chat.templates import CHATML, CLOCK, WEATHER

# Its properties are in alphabetical order, which is the order of Gemma's template too.
EDIT = {
    "type": "function",
    "function": {
        "name": "files.edit",
        "parameters": {
            "type": "object",
            "properties": {
                "code": {"type": "string"},
                "dry": {"type": "boolean"},
                "lines": {"type": "array", "items": {"$ref": "#/$defs/span"}, "maxItems": 2},
                "mode": {"anyOf": [{"enum": ["add", "cut"]}, {"type": "null"}]},
                "ratio": {"type": "number", "minimum": 0, "maximum": 1},
                "zip": {"type": "string", "pattern": "^[0-9]{4}$"},
            },
            "required": ["code", "zip"],
            "$defs": {
                "span": {
                    "type": "object",
                    "properties": {
                        "at": {"enum": [1, 2]},
                        "why": {"type": "string", "maxLength": 6},
                    },
                    "required": ["at"],
                    "additionalProperties": False,
                }
            },
        },
    },
}
TOOLS = [WEATHER, CLOCK, EDIT]
SCHEMAS = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in TOOLS}
EDITS = {
    "code": '\n  if a < b["水"]:  # it\'s </param, {x}\\n\n\treturn 😀)\n',
    "dry": True,
    "lines": [{"at": 1, "why": 'a,"}:]'}, {"at": 2}],
    "mode": None,
    "ratio": 0.5,
    "zip": "1234",
}
CALLS = [("files.edit", EDITS), ("clock", {}), ("weather", {"city": "Zürich", "days": 3})]
ALL = FAMILIES | {"harmony": Family(HARMONY, HARMONY_TOKENS)}


def target_of(name, special=True):
    """Without `special`, the model spells its markers out byte by byte."""
    return small_target(ALL[name].template, (), ALL[name].tokens if special else ())


def turn_of(calls, text="", reasoning=""):
    functions = [{"name": name, "arguments": json.dumps(value)} for name, value in calls]
    calls = [
        {"id": f"call_{i}", "type": "function", "function": f} for i, f in enumerate(functions)
    ]
    return {"role": "assistant", "content": text, "reasoning": reasoning, "tool_calls": calls}


def as_written(name, calls, text="", reasoning=""):
    """Returns what the model wrote, if the template prints this turn as it was written."""
    target = target_of(name)
    chat = [*CHAT, turn_of(calls[:1] if name == "harmony" else calls, text, reasoning)]
    whole = target.prompt(chat, tools=TOOLS, add_generation_prompt=False)
    prompt = target.prompt(tools=TOOLS)
    assert whole.startswith(prompt)
    return whole.removeprefix(prompt).removesuffix("<|im_end|>").removesuffix("<|call|>")


def parsed(reply):
    return [(name, json.loads(arguments)) for name, arguments in calls_of(reply)]


def format_of(target):
    return target.processor.prompts.template.tool_format


@pytest.mark.parametrize("name", ALL)
def test_a_turn_comes_back_as_it_went_into_the_template_however_it_is_cut(name):
    family = ALL[name]
    text = "Let me see." if family.has_text_beside_calls else ""
    reasoning = "Why\nnot?" if family.has_reasoning else ""
    calls = CALLS[:1] if name == "harmony" else CALLS
    said = as_written(name, calls, text, reasoning)
    assert format_of(target_of(name)) == name.split()[0]
    for special in (True, False):
        target = target_of(name, special)
        ids = [*target.ids(said), EOS]
        whole = target.read_windows([ids], tools=TOOLS)
        assert (whole.reasoning, whole.text, parsed(whole)) == (reasoning, text, calls)
        assert whole.finish.tool_calls == len(calls) == len({call.id for call in whole.tool_calls})
        # Each token is one byte, or a marker.
        by_byte = target.read_windows([[token_id] for token_id in ids], tools=TOOLS)
        assert (by_byte.reasoning, by_byte.text, by_byte.tool_calls) == (
            reasoning,
            text,
            whole.tool_calls,
        )

    # A real token is several characters, so the parsers must also take any two pieces of the text.
    parsers = target.prepare(tools=TOOLS).transcript._parsers
    said = as_written(name, calls[-1:] if name == "harmony" else calls[1:], text, reasoning)
    expected = target.read(said, tools=TOOLS).tool_calls
    for cut in range(len(said)):
        splitter = parsers.new_splitter()
        parser = call_parser(format_of(target), SCHEMAS, b"")
        answers = [splitter.push(said[:cut])[1], splitter.push(said[cut:])[1], splitter.flush()[1]]
        texts, deltas = zip(*map(parser.push, answers), strict=True)
        arguments = "".join(delta.arguments for some in deltas for delta in some)
        assert "".join(texts) + parser.flush() == text, cut
        assert arguments == "".join(call.arguments for call in expected), cut


@pytest.mark.parametrize("special", [True, False], ids=["tokens", "spelled"])
@pytest.mark.parametrize("name", ALL)
def test_the_grammar_allows_the_templates_calls_and_only_valid_ones(name, special):
    target = target_of(name, special)
    required = {"tools": TOOLS, "tool_choice": "required"}
    reasoning = "Hm." if ALL[name].has_reasoning else ""
    assert target.allows(as_written(name, CALLS, reasoning=reasoning), **required)
    answer = "<|channel|>final<|message|>Hi" if name == "harmony" else "Hi"
    assert not target.allows(answer, **required)
    for wrong in (
        ("weather", {"city": "Rome", "days": 3}),
        ("weather", {"city": "Oslo"}),
        ("files.edit", {"code": "a", "zip": "123"}),
        ("files.edit", {"code": "a", "lines": [{"at": 3}], "zip": "1234"}),
        ("unknown", {}),
    ):
        assert not target.allows(as_written(name, [wrong]), **required), wrong

    one_call = as_written(name, CALLS[:1])
    assert target.allows(answer, tools=TOOLS, tool_choice="none")
    assert not target.allows(one_call, tools=TOOLS, tool_choice="none")
    single = {"tools": TOOLS, "parallel_tool_calls": False}
    assert target.allows(answer, **single)
    assert target.allows(one_call, **single)
    assert name == "harmony" or not target.allows(as_written(name, CALLS), **single)


@pytest.mark.parametrize("name", ALL)
def test_whatever_the_grammar_lets_a_model_write_is_read_as_valid_calls(name):
    target = target_of(name)
    tools = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    options = {"tools": tools, "tool_choice": "required"}
    first_state = target.grammar(**options)
    vocabulary = range(target.tokenizer.get_vocab_size())
    letters = set(target.ids("abcdefghijklmnopqrstuvwxyz0123456789 \n"))
    endings = [target.ids(text) for text in ("\n</parameter>", "</parameter>", "</arg_value>", '"')]
    for seed in range(8):
        rng = random.Random(seed)
        grammar = first_state.copy()
        ids = []
        while not ids or ids[-1] != EOS:
            assert len(ids) < 5000, seed
            mask = grammar.mask()
            allowed = [id_ for id_ in vocabulary if mask[id_ // 8] >> id_ % 8 & 1]
            # A free string must be ended on purpose.
            markers = [id_ for id_ in allowed if id_ > 258 or id_ == EOS]
            chosen = [rng.choice([id_ for id_ in allowed if id_ in letters] or allowed)]
            if rng.random() < 0.5:
                chosen = [rng.choice(markers or allowed)]
            if len(allowed) > 100 and not markers and rng.random() < 0.5:
                chosen = next(
                    (e for e in rng.sample(endings, 4) if not grammar.after(e).error), chosen
                )
            assert chosen == [EOS] or grammar.advance(chosen), seed
            ids += chosen
        reply = target.read_windows([ids], **options)
        assert reply.finish.tool_calls == len(reply.tool_calls) > 0, seed
        assert not reply.text, seed
        for tool, arguments in parsed(reply):
            jsonschema.validate(arguments, SCHEMAS[tool])


@pytest.mark.parametrize("name", ALL)
def test_a_resumed_call_goes_on_and_half_a_call_is_not_counted(name):
    target = target_of(name)
    ids = target.ids(as_written(name, CALLS[:1]))
    cut = len(ids) - 60
    whole = target.read_windows([[*ids, EOS]], tools=TOOLS)
    first = target.read_windows([[*ids[:cut], EOS]], tools=TOOLS)
    rest = target.read_windows(
        [[*ids[cut:], EOS]], tools=TOOLS, resume=Resume(output_token_ids=ids[:cut])
    )
    assert (first.finish.tool_calls, rest.finish.tool_calls) == (0, 1)
    assert (
        first.tool_calls[0].arguments + rest.tool_calls[0].arguments
        == whole.tool_calls[0].arguments
    )
    stopped = target.read_windows([[*ids, EOS]], tools=TOOLS, stop_strings=["return", "zip"])
    assert stopped.tool_calls == whole.tool_calls


QWEN = "<tool_call>\n<function=%s>\n%s</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "said", "text", "calls"),
    [
        ("qwen3_coder", "Use <tool_call> tags, <tool_call>\n<func", None, []),
        (
            "qwen3_coder",
            "<tool_call>" + QWEN % ("clock", "") + "\nDone.",
            "<tool_call>\nDone.",
            [("clock", {})],
        ),
        ("qwen3_coder", "<think>So.\n" + QWEN % ("clock", "") * 2, "", [("clock", {})] * 2),
        ("qwen3_coder", "<think>" + QWEN % ("clock", "") + " is how.", "", []),
        ("qwen3_coder", "<tool_call><function=clock></function>", "", [("clock", {})]),
        (
            "qwen3_coder",
            QWEN
            % ("files.edit", "<parameter=dry>\nTrue\n</parameter><parameter=code>\n\n</parameter>"),
            "",
            [("files.edit", {"dry": True, "code": ""})],
        ),
        (
            "qwen3_coder",
            QWEN % ("other", "<parameter=a>{'b': None}</parameter><parameter=c>NaN</parameter>"),
            "",
            [("other", {"a": {"b": None}, "c": "NaN"})],
        ),
        ("mistral_json", '[TOOL_CALLS] [ {"name":"clock","arguments":{}} ]', "", [("clock", {})]),
        (
            "gemma4",
            "<|tool_call>call:f{a: None, b:[] }<tool_call|>",
            "",
            [("f", {"a": None, "b": []})],
        ),
        ("pythonic", "[sic] and [clock()]", None, []),
        ("pythonic", "[print(1)]", None, []),
        (
            "pythonic",
            """<|python_start|>[weather(city='a\\'\\ud800)', days="3"), clock(at=(1, True))]<|python_end|>""",
            "",
            [("weather", {"city": "a'?)", "days": 3}), ("clock", {"at": [1, True]})],
        ),
    ],
)
def test_what_models_write_besides_the_templates_own_form(name, said, text, calls):
    reply = target_of(name).read(said, tools=TOOLS)
    assert (reply.text, parsed(reply)) == (said if text is None else text, calls)


def test_a_string_argument_streams():
    target = target_of("qwen3_coder")
    ids = target.ids("<tool_call>\n<function=files.edit>\n<parameter=code>\nx = 1")
    reply = target.read_windows([ids], reason=FINISH_REASON_LENGTH, tools=TOOLS)
    assert calls_of(reply) == [("files.edit", '{"code": "x = 1')]


def test_a_keyword_that_an_unquoted_string_cannot_follow_refuses_only_a_strict_tool():
    parameters = {"properties": {"day": {"type": "string", "format": "date"}}}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    target = target_of("qwen3_coder")
    assert target.grammar(tools=[tool], tool_choice="required")
    tool["function"]["strict"] = True
    with pytest.raises(InvalidFieldError, match="format cannot be enforced"):
        target.prepare(tools=[tool])


def test_harmonys_channels():
    target = target_of("harmony")
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    reply = target.read(thought + thought + "<|channel|>final<|message|>Hi")
    assert (reply.reasoning, reply.text) == ("Hm.\nHm.", "Hi")
    assert 0 < reply.finish.reasoning_tokens < reply.finish.output_tokens
    assert target.read("Hi there").text == "Hi there"

    preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    call = "<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{}<|call|>"
    reply = target.read(thought + preamble + call, tools=TOOLS)
    assert (reply.reasoning, reply.text, parsed(reply)) == ("Hm.", "Wait.", [("clock", {})])
    assert target.prepare(tools=TOOLS).start.stopping.stop_token_ids == target.ids("<|call|>")
    assert target.allows(thought + call, tools=TOOLS, tool_choice="required")
    assert target.read("<|channel|>analysis to=browser.open<|message|>{}").reasoning == "{}"

    structured = thought + "<|channel|>final <|constrain|>json<|message|>"
    assert target.allows(structured + '{"a": 1}', json_object=True)
    assert not target.allows(structured + "Hi", json_object=True)


def history(text=""):
    results = [
        {"role": "tool", "tool_call_id": f"call_{i}", "content": f"result {i}"} for i in (1, 0)
    ]
    return [*CHAT, turn_of(CALLS[1:], text, "Why?"), *results]


def test_a_history_is_rewritten_into_what_the_template_takes():
    harmony = target_of("harmony").prompt(history(), tools=TOOLS)
    assert "analysis<|message|>Why?<|end|>" in harmony
    assert "functions.weather to=assistant<|channel|>commentary<|message|>result 1" in harmony
    assert "functions.clock to=assistant<|channel|>commentary<|message|>result 0" in harmony
    assert "functions.weather:1:result 1" in target_of("kimi_k2").prompt(history(), tools=TOOLS)
    assert "000000001:result 1" in target_of("mistral_json").prompt(history(), tools=TOOLS)
    assert "Look." in target_of("mistral_json").prompt(history("Look."), tools=TOOLS)
    deepseek = target_of("deepseek_v31").prompt(history(), tools=TOOLS)
    assert '<｜tool▁call▁begin｜>weather<｜tool▁sep｜>{"city": "Zürich"' in deepseek
    assert "files.edit" in deepseek


def template_with(tokenizer, *settings):
    return load_template(tokenizer, ChatSettings(*settings))


@pytest.mark.parametrize("name", [name for name in FAMILIES if " " not in name])
def test_a_named_format_is_taught_to_a_template_that_has_no_tools(tokenizer, name):
    template = template_with(tokenizer, CHATML, None, name)
    assert template.tool_format == name
    chat = build_request([*CHAT, turn_of(CALLS)], tools=TOOLS).chat
    system, _, written = template.inputs(chat, TOOLS)["conversation"]
    assert "function_name" in system["content"]
    assert parsed(target_of(name, False).read(written["content"], tools=TOOLS)) == CALLS


def test_formats_by_name(tokenizer):
    choices = {name: setting.kind.parse for name, setting in DraftConfig.settings().items()}
    assert set(choices["tool_format"].choices) == {"auto", *ToolFormat}
    assert set(choices["reasoning_format"].choices) == {"auto", "none", "harmony", *MARKERS_BY_NAME}
    nemo = FAMILIES["mistral_json"].template
    assert template_with(tokenizer, nemo, None, "mistral").tool_format == "mistral_json"
    qwen = FAMILIES["qwen3_coder"].template
    assert template_with(tokenizer, qwen, None, "auto", "none").reasoning_markers is None
    assert (
        template_with(tokenizer, CHATML, None, "auto", "mistral").reasoning_markers.open
        == "[THINK]"
    )
    with pytest.raises(StartupError, match="--tool-format: harmony"):
        template_with(tokenizer, HARMONY, None, "hermes")
