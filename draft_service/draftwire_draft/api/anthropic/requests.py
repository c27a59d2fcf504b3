"""Turns a body of `/v1/messages` into a chat's request."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence

from draftwire import GenerateRequest
from draftwire.errors import InvalidFieldError
from draftwire_draft.api import carried_reasoning
from draftwire_draft.api.anthropic import schema
from draftwire_draft.api.anthropic.schema import CountTokensBody
from draftwire_draft.api.json_models import JsonObject
from draftwire_draft.api.openai.requests import requests_as_chat
from draftwire_draft.api.openai.schema import TextPart, text_of

# The parameters that can set each field of a chat's body or request, as `as_sent` takes them.
PARAMETERS = {
    r"chat\.messages.*|chat(\.continue_final_message)?$|prompt$": ("messages",),
    r"stopping\.stop_strings": ("stop_sequences",),
    r"chat\.tool_name": ("tool_choice",),
    r"chat\.template_kwargs": ("chat_template_kwargs",),
    r"thinking_token_budget": ("thinking_token_budget", "thinking.budget_tokens"),
    r"structure\b.*|grammar$": ("output_config.format", "output_format", "tools"),
}
# Claude Code begins its system prompt with this line, which differs in each request. With it, no prompt
# would be found in the prefix cache, and a conversation would not stay on one verifier.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header.*\n*")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_BLOCKS_OF_ROLE = {
    "system": TextPart,
    "user": TextPart | schema.ToolResult,
    "assistant": TextPart | schema.Thinking | schema.ToolUse,
}


def _system_messages(blocks: Sequence[schema.Block]) -> Iterator[JsonObject]:
    texts = (_BILLING_HEADER.sub("", block.text) for block in blocks if isinstance(block, TextPart))
    if text := "\n".join(filter(None, texts)):
        yield {"role": "system", "content": text}


def _user_messages(blocks: Sequence[schema.Block]) -> Iterator[JsonObject]:
    """Yields a message for each tool's result, and then one for the user's own text."""
    results = [block for block in blocks if isinstance(block, schema.ToolResult)]
    for result in results:
        # A template has no other way to show that a tool has failed.
        content = ("Error: " if result.is_error else "") + text_of(result.content)
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
    texts = [block for block in blocks if isinstance(block, TextPart)]
    if texts or not results:
        yield {"role": "user", "content": text_of(texts)}


def _assistant_messages(blocks: Sequence[schema.Block]) -> Iterator[JsonObject]:
    thoughts = (
        block.thinking or carried_reasoning.unpack(block.signature)
        for block in blocks
        if isinstance(block, schema.Thinking)
    )
    yield {
        "role": "assistant",
        "content": text_of([block for block in blocks if isinstance(block, TextPart)]),
        "reasoning": "\n".join(filter(None, thoughts)),
        "tool_calls": [
            {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
            for block in blocks
            if isinstance(block, schema.ToolUse)
        ],
    }


_MESSAGES_OF_ROLE = {
    "system": _system_messages,
    "user": _user_messages,
    "assistant": _assistant_messages,
}


def _messages(body: CountTokensBody) -> Iterator[JsonObject]:
    """Yields the chat's messages. As at Anthropic, adjacent messages of one role are one turn."""
    if not body.messages:
        raise InvalidFieldError("messages", "there must be at least one")
    for index, message in enumerate(body.messages):
        for block in message.content:
            if not isinstance(block, _BLOCKS_OF_ROLE[message.role]):
                problem = f"a message of the role {message.role} cannot have a {block.type} block"
                raise InvalidFieldError(f"messages[{index}].content", problem)
    yield from _system_messages(body.system)
    for role, run in itertools.groupby(body.messages, lambda message: message.role):
        yield from _MESSAGES_OF_ROLE[role]([block for message in run for block in message.content])


def _as_function(tool: schema.Tool) -> JsonObject:
    """Returns a tool in the chat API's shape, with its keys in the usual order."""
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.input_schema,
        "examples": tool.input_examples,
        "strict": tool.strict or None,
    }
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given}


def _tool_choice(choice: schema.ToolChoice) -> str | JsonObject:
    if (choice.type == "tool") != bool(choice.name):
        raise InvalidFieldError("tool_choice.name", 'goes with the type "tool"')
    return {"function": {"name": choice.name}} if choice.name else _TOOL_CHOICES[choice.type]


def _response_format(body: CountTokensBody) -> JsonObject | None:
    if body.output_config.format and body.output_format:
        raise InvalidFieldError("output_format", "it is in output_config too")
    if given := body.output_config.format or body.output_format:
        return {"type": "json_schema", "json_schema": {"schema": given.definition}}
    return None


def messages_requests(body: CountTokensBody, context_length: int) -> list[GenerateRequest]:
    """Returns the one request for a body of `/v1/messages`."""
    messages = list(_messages(body))
    thinking = body.thinking
    budget = thinking.budget_tokens if thinking else None
    if budget is not None and body.thinking_token_budget is not None:
        raise InvalidFieldError("thinking_token_budget", "it is in thinking too")
    variables = {
        "reasoning_effort": body.output_config.effort,
        "enable_thinking": thinking and thinking.type != "disabled",
    }
    return requests_as_chat(
        body,
        context_length,
        variables,
        messages=messages,
        # A last message of the assistant's is the beginning of its reply.
        continue_final_message=body.messages[-1].role == "assistant",
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        tools=list(map(_as_function, body.tools)),
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        response_format=_response_format(body),
        thinking_token_budget=body.thinking_token_budget if budget is None else budget,
    )
