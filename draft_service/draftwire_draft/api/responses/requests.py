"""Turns a body of `/v1/responses` into a chat's request."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from draftwire import GenerateRequest
from draftwire.errors import InvalidFieldError
from draftwire_draft.api import carried_reasoning
from draftwire_draft.api.json_models import JsonObject, warn_once
from draftwire_draft.api.openai.requests import requests_as_chat
from draftwire_draft.api.openai.schema import text_of
from draftwire_draft.api.responses import schema
from draftwire_draft.api.responses.schema import ResponsesBody
from draftwire_draft.api.responses.tools import as_arguments, function_name, offered_tools
from draftwire_draft.text.chat.tools import MAX_NAME_LENGTH

# The parameters that can set each field of a chat's body or request, as `as_sent` takes them.
PARAMETERS = {
    r"(chat\.)?messages.*|chat$|prompt$": ("input", "instructions"),
    r"(stopping\.)?max_tokens$": ("max_output_tokens",),
    r"chat\.tools.*": ("tools",),
    r"chat\.tool_name": ("tool_choice",),
    r"chat\.template_kwargs": ("chat_template_kwargs",),
    r"structure\b.*|grammar$": ("text.format", "tools"),
}


def _is_assistants(item: schema.Item) -> bool:
    if isinstance(item, schema.Message):
        return item.role == "assistant"
    return not isinstance(item, schema.CallOutput)


def _tool_call(call: schema.Call) -> JsonObject:
    is_custom = call.type == "custom_tool_call"
    function = {
        "name": function_name(call.namespace, call.name),
        "arguments": as_arguments(call.input) if is_custom else call.arguments,
    }
    return {"id": call.call_id, "function": function}


def _assistant_message(items: Iterable[schema.Item]) -> JsonObject:
    """Joins the items of one earlier reply into the one message that the model wrote."""
    texts = []
    thoughts = []
    calls = []
    for item in items:
        if isinstance(item, schema.Message):
            texts.append(text_of(item.content))
        elif isinstance(item, schema.Reasoning):
            packed = carried_reasoning.unpack(item.encrypted_content)
            thoughts.append(text_of(item.content) or packed or text_of(item.summary))
        elif isinstance(item, schema.Call):
            calls.append(_tool_call(item))
    return {
        "role": "assistant",
        "content": "\n".join(texts),
        "reasoning": "\n".join(thoughts),
        "tool_calls": calls,
    }


def _messages(body: ResponsesBody) -> Iterator[JsonObject]:
    if body.instructions:
        yield {"role": "system", "content": body.instructions}
    for is_reply, items in itertools.groupby(body.input, _is_assistants):
        if is_reply:
            yield _assistant_message(items)
            continue
        for item in items:
            if isinstance(item, schema.Message):
                yield {"role": item.role, "content": text_of(item.content)}
            elif isinstance(item, schema.CallOutput):
                yield {
                    "role": "tool",
                    "tool_call_id": item.call_id,
                    "content": text_of(item.output),
                }


def _tool_choice(choice: schema.ToolChoice) -> str | JsonObject:
    if isinstance(choice, schema.NamedTool):
        return {"function": {"name": function_name(choice.namespace, choice.name)}}
    return choice.mode if isinstance(choice, schema.AllowedTools) else choice.type


def _response_format(text: schema.TextOptions) -> JsonObject:
    if isinstance(text.format, schema.SchemaFormat):
        named = text.format.model_dump(by_alias=True, exclude={"type"})
        return {"type": "json_schema", "json_schema": named}
    return {"type": text.format.type}


def responses_requests(body: ResponsesBody, context_length: int) -> list[GenerateRequest]:
    """Returns the one request for a body of `/v1/responses`."""
    for field in ("previous_response_id", "conversation"):
        if getattr(body, field):
            problem = "this service stores no responses, so send the whole conversation as input"
            raise InvalidFieldError(field, problem)
    for tool in body.tools:
        if isinstance(tool, schema.HostedTool):
            warn_once("Leaving the tool %r out of requests, since only OpenAI runs it.", tool.type)
    tools = offered_tools(body)
    for offered in tools:
        if offered.has_unenforced_grammar:
            warn_once(
                "The Lark grammar of the tool %r is shown to the model, but is not enforced.",
                offered.name[:MAX_NAME_LENGTH],
            )
    wants_logprobs = schema.INCLUDE_LOGPROBS in body.include
    if body.top_logprobs and not wants_logprobs:
        raise InvalidFieldError("top_logprobs", f"needs {schema.INCLUDE_LOGPROBS} in include")
    return requests_as_chat(
        body,
        context_length,
        {"verbosity": body.text.verbosity},
        messages=list(_messages(body)),
        max_tokens=body.max_output_tokens,
        tools=[tool.as_function() for tool in tools],
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        response_format=_response_format(body.text),
        reasoning_effort=body.reasoning.effort,
        logprobs=wants_logprobs,
        top_logprobs=body.top_logprobs,
    )
