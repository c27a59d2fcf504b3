"""What Codex and Claude Code send becomes the right chat, and a reply becomes the events they read."""

import json
import random

import pytest
from anthropic.types import RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from draftwire import FINISH_REASON_LENGTH, FINISH_REASON_STOP, build_request
from draftwire.errors import InvalidFieldError
from draftwire.v1.generation_pb2 import GenerationStart
from draftwire_draft.api.anthropic import requests as anthropic
from draftwire_draft.api.anthropic.replies import MessageBuilder
from draftwire_draft.api.anthropic.schema import MessagesBody
from draftwire_draft.api.json_models import warn_once
from draftwire_draft.api.openai.bodies import parse_body
from draftwire_draft.api.openai.errors import as_sent
from draftwire_draft.api.responses import requests as responses
from draftwire_draft.api.responses.replies import ResponseBuilder
from draftwire_draft.api.responses.schema import ResponsesBody
from draftwire_draft.fleet.routing import conversation_key
from draftwire_draft.text.records import Commit, Response
from tests.chat.agents import CLAUDE_CODE, CODEX, PATCH
from tests.chat.small import CHAT, EOS, SmallTarget, small_target
from tests.chat.templates import HERMES
from tests.chat.test_formats import ALL, CALLS, TOOLS, as_written, target_of

CONTEXT = 8192
RESPONSES_EVENT = TypeAdapter(ResponseStreamEvent)
MESSAGES_EVENT = TypeAdapter(RawMessageStreamEvent)
APIS = {
    "responses": (ResponsesBody, responses.responses_requests, responses.PARAMETERS),
    "messages": (MessagesBody, anthropic.messages_requests, anthropic.PARAMETERS),
}
SMALLEST = {"responses": {"input": "a"}, "messages": {"messages": CHAT, "max_tokens": 999}}


def translate(api, fields, target=None):
    body_type, to_requests, parameters = APIS[api]
    body = parse_body(body_type, json.dumps(SMALLEST[api] | fields).encode(), CONTEXT)
    try:
        (request,) = to_requests(body, CONTEXT)
        return body, request, (target or small_target(HERMES)).processor.prepare(request)
    except InvalidFieldError as error:
        raise as_sent(error, body, parameters) from None


def reply_to(api, fields, said, seed=0, reason=FINISH_REASON_STOP, target=None):
    """Returns the events or the whole reply, for a text that passes of random sizes commit."""
    target = target or small_target(HERMES)
    body, request, prepared = translate(api, fields, target)
    if api == "messages":
        builder = MessageBuilder(body, [request], "model", "id", lambda _: target.processor.info)
    else:
        builder = ResponseBuilder(body, [request], "model", "id")
    events = builder.add(0, Response(start=GenerationStart(prompt_token_ids=[1])))
    ids = [*target.ids(said), EOS]
    rng = random.Random(seed)
    while not prepared.transcript.is_complete:
        size = rng.choice([1, 2, 9, 80])
        window, ids = ids[:size], ids[size:]
        logprobs = [[(token, -1.0)] for token in window] if request.sampling.top_logprobs else ()
        prepared.transcript.add(
            Commit(window, finish_reason=0 if ids else reason, logprobs=logprobs)
        )
        events += builder.add(0, prepared.transcript.respond())
    return events if body.stream else builder.finish()


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def tool_call(call_id, name, **arguments):
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def test_a_request_of_codexs_is_a_chat():
    _, request, _ = translate("responses", CODEX)
    calls = [
        tool_call("c1", "mcp__docs__find", query="a"),
        tool_call("c2", "apply_patch", input=PATCH),
    ]
    expected = [
        {"role": "system", "content": "You are an agent."},
        {"role": "developer", "content": "Ask first."},
        {"role": "user", "content": "Mend it.\nPlease."},
        {"role": "assistant", "content": "Looking.", "reasoning": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": "found", "tool_call_id": "c1"},
        {"role": "tool", "content": "done", "tool_call_id": "c2"},
    ]
    assert request.chat.messages == build_request(expected).chat.messages
    shell, patch, find = (json.loads(tool)["function"] for tool in request.chat.tools)
    assert (shell["name"], find["name"]) == ("shell", "mcp__docs__find")
    assert find["description"] == "The manual.\n\nFinds a page."
    assert "start: /.+/" in patch["parameters"]["properties"]["input"]["description"]
    variables = {"reasoning_effort": "high", "enable_thinking": True, "verbosity": "low"}
    assert json.loads(request.chat.template_kwargs) == variables


@pytest.mark.parametrize("seed", range(6))
def test_a_streams_items_are_whole_when_done_and_the_same_at_its_end(seed):
    said = f"<think>Hm.</think>Now.{call('mcp__docs__find', query='é')}{call('apply_patch', input=PATCH)}"
    events = reply_to("responses", CODEX, said, seed)
    for event in events:
        RESPONSES_EVENT.validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert output == [e["item"] for e in events if e["type"] == "response.output_item.done"]
    thought, remark, find, patch = output
    assert (find["namespace"], find["name"], patch["input"]) == ("mcp__docs__", "find", PATCH)
    for item, text in zip(output, ("Hm.", "Now.", find["arguments"], PATCH), strict=True):
        assert "".join(e.get("delta", "") for e in events if e.get("item_id") == item["id"]) == text
    offered = [tool["type"] for tool in events[-1]["response"]["tools"]]
    assert offered == ["function", "custom", "namespace"]

    packed = {"type": "reasoning", "encrypted_content": thought["encrypted_content"]}
    replayed = translate("responses", {"input": [*CHAT, packed, remark, *CHAT]})[1].chat.messages[1]
    assert (replayed.reasoning, replayed.content) == ("Hm.", "Now.")


@pytest.mark.parametrize("family", ALL)
def test_each_familys_calls_stream_as_items(family):
    calls = CALLS[:1] if family == "harmony" else CALLS
    fields = {"tools": [{"type": "function", **tool["function"]} for tool in TOOLS], "stream": True}
    events = reply_to("responses", fields, as_written(family, calls), target=target_of(family))
    output = events[-1]["response"]["output"]
    assert [(item["name"], json.loads(item["arguments"])) for item in output] == calls


def test_logprobs_are_included_on_request():
    fields = {"include": ["message.output_text.logprobs"], "top_logprobs": 1}
    events = reply_to("responses", fields | {"stream": True}, "abc", seed=1)
    for response in (events[-1]["response"], reply_to("responses", fields, "abc")):
        logprobs = response["output"][0]["content"][0]["logprobs"]
        assert [entry["token"] for entry in logprobs] == [*"abc", "<|im_end|>"]


def test_a_choice_of_tools_is_followed():
    find = {"type": "function", "name": "find", "namespace": "mcp__docs__"}
    assert (
        translate("responses", CODEX | {"tool_choice": find})[1].chat.tool_name == "mcp__docs__find"
    )
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [find]}
    for api, fields in (
        ("responses", CODEX | {"tool_choice": allowed, "parallel_tool_calls": False}),
        (
            "messages",
            CLAUDE_CODE | {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
        ),
    ):
        chat = translate(api, fields)[1].chat
        assert (len(chat.tools), chat.tool_choice, chat.parallel_tool_calls) == (1, 2, False)


def test_a_request_of_claude_codes_is_a_chat():
    _, request, _ = translate("messages", CLAUDE_CODE)
    calls = [tool_call("t1", "Read", path="a")]
    expected = [
        {"role": "system", "content": "You are an agent."},
        {"role": "user", "content": "Mend it.\nPlease."},
        {"role": "assistant", "content": "Looking.", "reasoning": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": "Error: no such file", "tool_call_id": "t1"},
        {"role": "user", "content": "Try again."},
        {"role": "system", "content": "The date has changed."},
    ]
    assert request.chat.messages == build_request(expected).chat.messages
    assert request.thinking_token_budget == 31999
    variables = {"reasoning_effort": "high", "enable_thinking": True}
    assert json.loads(request.chat.template_kwargs) == variables


def test_the_billing_header_changes_neither_the_prompt_nor_the_route():
    system = "x-anthropic-billing-header: cch=other;\nYou are an agent."
    seen = set()
    for fields in (CLAUDE_CODE, CLAUDE_CODE | {"system": system}):
        _, request, prepared = translate("messages", fields)
        prompt = tuple(prepared.start.prompt_token_ids)
        seen.add((prompt, conversation_key(request, prompt)))
    assert len(seen) == 1


def test_a_last_message_of_the_assistants_is_continued():
    prepared = translate("messages", {"messages": [*CHAT, {"role": "assistant", "content": "{"}]})[
        2
    ]
    assert prepared.start.prompt_token_ids[-2:] == small_target(HERMES).ids("\n{")


@pytest.mark.parametrize("seed", range(6))
def test_a_streams_blocks_open_and_close_one_at_a_time(seed):
    said = f"<think>Hm.</think>Now.{call('Read', path='a')}{call('Read', path='b')}"
    events = reply_to("messages", CLAUDE_CODE, said, seed)
    for event in events:
        MESSAGES_EVENT.validate_python(event)
    edges = [(e["type"], e["index"]) for e in events if "index" in e and "delta" not in e]
    assert edges == [(f"content_block_{edge}", n) for n in range(4) for edge in ("start", "stop")]
    last = [e["delta"]["partial_json"] for e in events if e.get("index") == 3 and "delta" in e]
    assert json.loads("".join(last)) == {"path": "b"}


def test_hidden_thinking_comes_back_in_its_signature():
    fields = {"thinking": {"type": "adaptive", "display": "omitted"}}
    content = reply_to("messages", fields, "<think>Hm.</think>Yes")["content"]
    assert content[0]["thinking"] == ""
    turns = [*CHAT, {"role": "assistant", "content": content}, *CHAT]
    assert translate("messages", {"messages": turns})[1].chat.messages[1].reasoning == "Hm."


def test_the_servers_own_limit_on_a_reply_is_not_taken_for_a_full_context():
    target = SmallTarget(HERMES, (), (), CONTEXT, sentencepiece=False)
    target.processor.info.max_output_tokens = 4
    reply = reply_to("messages", {}, "abc", reason=FINISH_REASON_LENGTH, target=target)
    assert reply["stop_reason"] == "max_tokens"


def custom_tool(syntax, definition):
    grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
    return {"tools": [{"type": "custom", "name": "pick", "format": grammar}]}


@pytest.mark.parametrize(
    ("text", "fits"), [("a12", True), ("b", True), ("a1x", False), ("xb", False)]
)
def test_a_custom_tools_input_follows_its_regular_expression(text, fits):
    _, request, _ = translate("responses", custom_tool("regex", r"a\d+|b"))
    tools = list(map(json.loads, request.chat.tools))
    assert small_target(HERMES).allows(call("pick", input=text), tools=tools) == fits


def test_the_log_says_that_a_custom_tools_lark_grammar_is_not_enforced(caplog):
    warn_once.cache_clear()
    translate("responses", custom_tool("lark", 'start: "a"'))
    assert "tool 'pick' is shown to the model, but is not enforced" in caplog.text


def test_a_reply_says_why_it_ended():
    stopped = reply_to("messages", {"stop_sequences": ["b"]}, "abc")
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", "b")
    full = reply_to("messages", {}, "abc", reason=FINISH_REASON_LENGTH)
    assert full["stop_reason"] == "model_context_window_exceeded"
    half = '<tool_call>{"name": "shell", "arguments": {"a": '
    message = reply_to("messages", CLAUDE_CODE | {"stream": False}, half)
    assert message["stop_reason"] == "end_turn"
    assert message["content"][0]["input"] == {"INVALID_JSON": '{"a": '}
    response = reply_to("responses", CODEX | {"stream": False}, half)
    assert response["output"][0]["status"] == "incomplete"


def in_message(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("api", "parameter", "fields"),
    [
        ("responses", "previous_response_id", {"previous_response_id": "resp_1"}),
        ("responses", "background", {"background": True}),
        ("responses", "truncation", {"truncation": "auto"}),
        ("responses", "input", {"input": []}),
        ("responses", "input[0]", {"input": [{"type": "item_reference", "id": "a"}]}),
        ("responses", "input[0].call_id", {"input": [{"type": "function_call_output"}]}),
        ("responses", "tools[0]", {"tools": [{"type": "file_search"}]}),
        (
            "responses",
            "tools[0].name",
            {"tools": [{"type": "namespace", "name": "a" * 129, "tools": []}]},
        ),
        ("responses", "tools", {"tools": [{"type": "function", "name": "a"}] * 2}),
        ("responses", "tool_choice", {"tool_choice": "sometimes"}),
        ("responses", "tool_choice", {"tool_choice": "required"}),
        ("responses", "max_output_tokens", {"max_output_tokens": 0}),
        ("responses", "temperature", {"temperature": -1}),
        ("responses", "top_logprobs", {"top_logprobs": 1}),
        ("responses", "text.format", {"text": {"format": {"type": "xml"}}}),
        ("messages", "max_tokens", {"max_tokens": None}),
        ("messages", "messages", {"messages": []}),
        ("messages", "messages[0].content[0].text", in_message({"type": "text"})),
        ("messages", "messages[0].content", in_message({"type": "thinking"})),
        (
            "messages",
            "messages[0].content[0].content[0].type",
            in_message({"type": "tool_result", "content": [{"type": "image"}]}),
        ),
        ("messages", "tools[0].type", {"tools": [{"type": "web_search_20250305", "name": "a"}]}),
        ("messages", "tool_choice.name", {"tool_choice": {"type": "tool"}}),
        ("messages", "stop_sequences", {"stop_sequences": [""]}),
        (
            "messages",
            "thinking.budget_tokens",
            {"thinking": {"type": "enabled", "budget_tokens": 2**40}},
        ),
        (
            "messages",
            "context_management.edits[0].type",
            {"context_management": {"edits": [{"type": "compact_20260112"}]}},
        ),
    ],
)
def test_a_refusal_names_the_apis_own_parameter(api, parameter, fields):
    with pytest.raises(InvalidFieldError) as caught:
        translate(api, fields)
    assert caught.value.field == parameter
