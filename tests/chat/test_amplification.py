"""A small request cannot multiply into much work: by references, by choices, or past the context."""

import tracemalloc
from unittest import mock

import pytest

from draftwire.errors import InvalidFieldError
from draftwire.v1.generation_pb2 import GenerationStart
from draftwire_draft.api import tokenizer as routes
from draftwire_draft.api.openai import replies
from draftwire_draft.api.openai.requests import chat_requests, completion_requests
from draftwire_draft.api.openai.schema import ChatBody, CompletionBody
from draftwire_draft.api.service import GenerationService
from draftwire_draft.text import tokenizing
from draftwire_draft.text.chat import custom_grammar, lark, structure
from draftwire_draft.text.chat.formats import types
from draftwire_draft.text.records import Response
from tests.chat.small import CHAT, small_target
from tests.chat.templates import HERMES
from tests.chat.test_formats import ALL, as_written, target_of, turn_of
from tests.chat.test_translations import translate


def forced(parameters):
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    return {"tools": [tool], "tool_choice": "required"}


def with_long_context(family):
    return small_target(ALL[family].template, (), ALL[family].tokens, context_length=1 << 20)


def reference(name):
    return {"$ref": f"#/$defs/{name}"}


@pytest.mark.parametrize("family", ["qwen3_coder", "pythonic"])
def test_an_argument_brings_only_the_definitions_that_it_needs(family):
    """With a copy of the whole schema for each argument, this grammar would pass its limit."""
    numbers = range(60)
    definitions = {f"list{n}": {"type": "array", "items": reference(f"item{n}")} for n in numbers}
    definitions |= {f"item{n}": {"enum": [n, n + 100]} for n in numbers}
    properties = {f"a{n}": reference(f"list{n}") for n in numbers}
    options = forced({"properties": properties, "$defs": definitions})
    for value, is_valid in (([7, 107], True), ([8], False)):
        said = as_written(family, [("f", {"a7": value})])
        assert target_of(family).allows(said, **options) == is_valid


@pytest.mark.parametrize("path", ["#", "#/anyOf/0", "#/$defs/a~1b"])
def test_a_reference_that_names_no_plain_definition_still_resolves(path):
    options = forced(
        {
            "anyOf": [{"properties": {"a": {"type": "array", "items": {"$ref": path}}}}],
            "$defs": {"a/b": {"type": "object"}},
        }
    )
    assert target_of("qwen3_coder").allows(
        as_written("qwen3_coder", [("f", {"a": [{}]})]), **options
    )


@pytest.mark.parametrize("family", ["qwen3_coder", "pythonic", "gemma4"])
def test_a_grammar_that_takes_too_long_to_write_is_refused(family, monkeypatch):
    target = with_long_context(family)
    monkeypatch.setattr(lark, "MAX_WRITING_SECONDS", 0.01)
    # Each argument of each form is written anew.
    properties = {f"a{n}": {"type": "integer"} for n in range(100)}
    parameters = {"properties": properties, "anyOf": [{"x-form": n} for n in range(80)]}
    with pytest.raises(InvalidFieldError, match=r"chat\.tools: its grammar takes over"):
        target.prepare(**forced(parameters))


def test_a_long_chain_of_references_is_refused_in_gemmas_format():
    chain = {str(n): {"type": "array", "items": reference(n + 1)} for n in range(1500)}
    parameters = {"properties": {"a": reference(0)}, "$defs": chain}
    with pytest.raises(InvalidFieldError, match="chain of references is too long"):
        with_long_context("gemma4").prepare(**forced(parameters))


def test_the_keywords_beside_a_union_are_not_copied_for_each_of_its_members():
    union = {f"x-{n}": 0 for n in range(2000)} | {"anyOf": [{"type": "null"}] * 2000}
    tracemalloc.start()
    allowed = types.argument_types({"properties": {"a": union}}, "a")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (allowed, peak < 2 << 20) == (types.ALL_TYPES, True)


def test_an_earlier_calls_name_is_refused_only_if_its_results_would_repeat_too_much():
    def history(num_results):
        result = {"role": "tool", "tool_call_id": "call_0", "content": "a"}
        return [*CHAT, turn_of([("f" * 1000, {})]), *[result] * num_results]

    target = target_of("kimi_k2")
    assert "f" * 1000 in target.prompt(history(1))
    with (
        mock.patch.object(target.processor.prompts.template, "render") as render,
        pytest.raises(InvalidFieldError, match="text is past the limit"),
    ):
        target.prepare(history(4000))
    render.assert_not_called()


def test_the_choices_of_a_request_share_one_grammar_and_other_tools_get_their_own():
    target = with_long_context("qwen3_coder")

    def grammars(parameters):
        body = ChatBody.model_validate({"messages": CHAT, "n": 3, **forced(parameters)})
        return {target.prepare(request).start.grammar for request in chat_requests(body, 1 << 20)}

    with mock.patch.object(structure, "grammar_for", wraps=structure.grammar_for) as write:
        first = grammars({"properties": {"a": {"type": "integer"}}})
        second = grammars({"properties": {"b": {"type": "integer"}}})
    assert write.call_count == 2
    assert len(first | second) == 2


def test_gbnf_is_converted_once_and_does_not_use_up_the_time_for_writing(monkeypatch):
    converted = mock.Mock(wraps=custom_grammar.gbnf_to_lark)
    monkeypatch.setattr(custom_grammar, "gbnf_to_lark", converted)
    # On this clock, a conversion takes a second and nothing else takes any time.
    monkeypatch.setattr(lark, "time", mock.Mock(thread_time=lambda: converted.call_count))
    assert small_target(HERMES).allows("ab", grammar='root ::= "a" "b" "c"?')
    assert not small_target(HERMES).allows("ac", grammar='root ::= "a" "b" "c"?')
    assert converted.call_count == 1


def test_the_tokenizers_routes_go_past_the_context_only_so_far(monkeypatch):
    monkeypatch.setattr(tokenizing, "MAX_TOKENS_PAST_CONTEXT", 10_000)
    target = small_target(HERMES).processor
    assert routes.tokenize(routes.TokenizeBody(prompt="a" * 10_000), target)["count"] == 10_000
    with (
        mock.patch.object(tokenizing, "_ids_of", wraps=tokenizing._ids_of) as tokenized,
        pytest.raises(InvalidFieldError, match="has more than 10000 tokens"),
    ):
        routes.tokenize(routes.TokenizeBody(prompt="a" * 1_000_000), target)
    assert tokenized.call_count == 1


def test_items_and_blocks_are_counted_before_they_become_a_chat():
    with pytest.raises(InvalidFieldError, match="input: has 16385 entries"):
        translate("responses", {"input": [{}] * 16_385})
    results = [{"type": "tool_result", "tool_use_id": "a"}] * 4097
    with (
        mock.patch.object(ChatBody, "model_validate", side_effect=AssertionError),
        pytest.raises(InvalidFieldError, match="messages: has 4097 entries"),
    ):
        translate("messages", {"messages": [{"role": "user", "content": results}]})


def start_choices(prompt_length, text="", **fields):
    """Starts each choice of a text completion, and returns its builder."""
    body = CompletionBody(prompt=[1], **fields)
    requests = completion_requests(body, 8192)
    builder = replies.ReplyBuilder(body, requests, "model", "id", lambda start: text)
    start = GenerationStart(prompt_token_ids=[1] * prompt_length)
    for index in range(body.n):
        builder.add(index, Response(start=start))
    return builder


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("field", ["echo", "return_token_ids"])
def test_the_choices_repeat_only_so_much_of_their_prompts(field, stream):
    start_choices(8192, n=128, stream=stream, **{field: True})
    with pytest.raises(InvalidFieldError, match=f"{field}: one reply repeats at most"):
        start_choices(8193, n=128, stream=stream, **{field: True})


def test_an_echo_of_very_long_tokens_is_bounded():
    with pytest.raises(InvalidFieldError, match="8388608 characters"):
        start_choices(1, "a" * 100_000, n=128, echo=True)
    target = small_target(HERMES, ("a" * 1000,))
    service = mock.Mock(**{"context.fleet.targets": {"": target.processor}})
    start = GenerationStart(prompt_token_ids=target.ids("a" * 1000) * 2000)
    with pytest.raises(InvalidFieldError, match="prompt: the prompt's text is past the limit"):
        GenerationService.prompt_text(service, start)


@pytest.mark.parametrize(
    ("fields", "longest"),
    [
        ({"echo": True, "logprobs": 1}, 90_000),
        ({"prompt_logprobs": 0}, 90_000),
        ({"echo": True, "logprobs": 0, "prompt_logprobs": 1}, 45_000),
    ],
)
def test_each_copy_of_a_prompts_logprobs_counts(fields, longest):
    assert start_choices(longest, **fields).is_large
    with pytest.raises(InvalidFieldError, match="one reply holds at most 180000"):
        start_choices(longest + 1, **fields)


def test_only_the_first_choice_of_a_chat_scores_the_prompt():
    body = ChatBody(messages=CHAT, n=3, prompt_logprobs=1)
    scores = [request.HasField("prompt_logprobs") for request in chat_requests(body, 8192)]
    assert scores == [True, False, False]
