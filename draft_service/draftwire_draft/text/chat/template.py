"""Renders a conversation with the target's chat template, including one that has no place for tools."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from draftwire.errors import InvalidFieldError
from draftwire.v1 import generation_pb2 as pb
from draftwire_draft.text.chat.reasoning import THINK_CLOSE, THINK_OPEN
from draftwire_draft.text.chat.tools import CALL_CLOSE, CALL_OPEN, ToolFormat, parse_object

Turn = dict[str, Any]

_ROLE = re.compile(r"[A-Za-z0-9_-]{1,64}")
_USER: Turn = {"role": "user", "content": "a"}
_SAMPLE_FUNCTION = {
    "name": "sample_tool",
    "description": "b",
    "parameters": {"type": "object", "properties": {}},
}
_SAMPLE_TOOLS = [{"type": "function", "function": _SAMPLE_FUNCTION}]
_SAMPLE_CALL = {
    "id": "123456789",
    "type": "function",
    "function": {"name": "sample_tool", "arguments": {"k": 1}},
}
# How each format writes the sample call.
_SAMPLE_CALL_PATTERNS = {
    ToolFormat.HERMES: re.compile(CALL_OPEN + r'\s*\{\s*"name": "sample_tool",\s*"arguments"'),
    ToolFormat.LLAMA3: re.compile(r'\{"name": "sample_tool", "parameters": \{"k"'),
}
# This describes the tools to a model whose template has no place for them.
_TOOL_INSTRUCTIONS = f"""You can call these functions, each described in JSON:
%s
To call one, reply only with its name and arguments, like this:
{CALL_OPEN}
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
{CALL_CLOSE}
Once you have its result, or if no function is needed, answer in plain words."""


@dataclass(frozen=True)
class ChatSettings:
    """The draft service's flags for chats. `variables` is a JSON object of the template's defaults."""

    template: str | None = None
    variables: str | None = None
    tool_format: str = "auto"


def _turn(index: int, message: pb.ChatMessage) -> Turn:
    """Returns a message as templates expect it."""
    field = f"chat.messages[{index}]"
    if not _ROLE.fullmatch(message.role):
        raise InvalidFieldError(f"{field}.role", "must be a word, such as user")
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning,
    }
    turn: Turn = {"role": message.role, "content": message.content}
    turn |= {key: value for key, value in optional.items() if value}
    for call in message.tool_calls:
        arguments: Any = call.arguments
        # A model's malformed call can come back in the history, so it is passed on as text.
        with suppress(InvalidFieldError):
            arguments = parse_object(field, call.arguments or "{}")
        function = {"name": call.name, "arguments": arguments}
        turn.setdefault("tool_calls", []).append(
            {"id": call.id, "type": "function", "function": function}
        )
    return turn


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _without_tool_turns(turns: Sequence[Turn]) -> list[Turn]:
    """Rewrites calls and their results as ordinary text, in the Hermes format."""
    plain: list[Turn] = []
    for previous, turn in zip([_USER, *turns], turns, strict=False):
        calls = (
            f"{CALL_OPEN}\n{_as_json(call['function'])}\n{CALL_CLOSE}"
            for call in turn.get("tool_calls", ())
        )
        content = "\n".join(filter(None, (turn["content"], *calls)))
        if turn["role"] != "tool":
            plain.append({**turn, "content": content})
            plain[-1].pop("tool_calls", None)
            continue
        result = f"<tool_response>\n{content}\n</tool_response>"
        # Adjacent results share a turn, since some templates insist that roles alternate.
        if previous["role"] == "tool":
            plain[-1]["content"] += f"\n{result}"
        else:
            plain.append({"role": "user", "content": result})
    return plain


def _describe_tools(turns: list[Turn], tools: Sequence[Any], has_system_role: bool) -> None:
    """Adds a description of the tools to a system message, or else to the first turn."""
    description = _TOOL_INSTRUCTIONS % "\n".join(map(_as_json, tools))
    system_turns = [turn for turn in turns if turn["role"] == "system"]
    if system_turns:
        # Some templates keep only the last system message.
        system_turns[-1]["content"] += f"\n\n{description}"
    elif has_system_role:
        turns.insert(0, {"role": "system", "content": description})
    else:
        turns[0]["content"] = f"{description}\n\n{turns[0]['content']}"


def _with_one_call_per_turn(turns: Sequence[Turn]) -> list[Turn]:
    """Repeats a turn for each of its calls, for a template that takes only one, as Llama 3's does."""
    split: list[Turn] = []
    for turn in turns:
        if calls := turn.get("tool_calls"):
            split += [{**turn, "tool_calls": [call]} for call in calls]
        else:
            split.append(turn)
    return split


class ChatTemplate:
    """The target's chat template, and what it can do, which is found by rendering sample chats.

    `tool_format` is None if the template writes calls in a format that we cannot parse.
    """

    def __init__(self, tokenizer: Any, settings: ChatSettings) -> None:
        self._tokenizer = tokenizer
        self._override = settings.template
        # A caller's variables must not replace what transformers itself gives to the template.
        self._reserved = {
            *inspect.signature(tokenizer.apply_chat_template).parameters,
            *tokenizer.SPECIAL_TOKENS_ATTRIBUTES,
            "messages",
            "conversations",
            "self",
        }
        self._defaults = self._parse_variables("--chat-template-kwargs", settings.variables)

        source = str(settings.template or tokenizer.chat_template)
        self.has_reasoning = THINK_OPEN in source or THINK_CLOSE in source
        self._has_developer_role = "developer" in source
        system_turn = {"role": "system", "content": "sample_rule"}
        self._has_system_role = "sample_rule" in self.sample([system_turn, _USER])
        self._takes_tools = "sample_tool" in self.sample([_USER], _SAMPLE_TOOLS)
        one_call = self._sample_calls(1)
        self._takes_one_call = bool(one_call) and not self._sample_calls(2)
        self.tool_format = self._choose_tool_format(settings.tool_format, one_call)

    def _sample_calls(self, count: int) -> str:
        turn = {"role": "assistant", "content": "", "tool_calls": [_SAMPLE_CALL] * count}
        return self.sample([_USER, turn], _SAMPLE_TOOLS)

    def _choose_tool_format(self, requested: str, rendered_call: str) -> ToolFormat | None:
        if not self._takes_tools:
            if requested not in ("auto", ToolFormat.HERMES):
                raise InvalidFieldError(
                    "--tool-format", "the template takes no tools, so they are described as hermes"
                )
            return ToolFormat.HERMES
        if requested != "auto":
            return ToolFormat(requested)
        for tool_format, pattern in _SAMPLE_CALL_PATTERNS.items():
            if pattern.search(rendered_call):
                return tool_format
        return None

    def _parse_variables(self, field: str, text: str | None) -> dict[str, Any]:
        variables = parse_object(field, text or "{}")
        if reserved := sorted(variables.keys() & self._reserved):
            raise InvalidFieldError(field, f"{reserved[0]} is not a template's own variable")
        return variables

    def sample(self, turns: Sequence[Turn], tools: Sequence[Any] = ()) -> str:
        """Renders a sample chat. Returns an empty string if the template refuses it."""
        with suppress(InvalidFieldError):
            inputs = {**self._defaults, "conversation": turns, "tools": tools or None}
            return self.render(inputs, add_generation_prompt=False)
        return ""

    def inputs(self, chat: pb.Chat, tools: Sequence[Any]) -> dict[str, Any]:
        """Returns the arguments for `render`: the caller's chat, adapted to what the template takes."""
        turns = [_turn(index, message) for index, message in enumerate(chat.messages)]
        for turn in turns:
            if turn["role"] == "developer" and not self._has_developer_role:
                turn["role"] = "system"
        if tools and self.tool_format is None:
            raise InvalidFieldError(
                "chat.tools",
                "the template's tool calls are in neither the Hermes nor the Llama 3 format",
            )
        if not self._takes_tools:
            turns = _without_tool_turns(turns)
            if tools:
                _describe_tools(turns, tools, self._has_system_role)
            tools = []
        elif self._takes_one_call:
            turns = _with_one_call_per_turn(turns)
        variables = self._parse_variables("chat.template_kwargs", chat.template_kwargs)
        return {**self._defaults, **variables, "conversation": turns, "tools": tools or None}

    def render(self, inputs: Mapping[str, Any], add_generation_prompt: bool = True) -> str:
        """Returns the prompt's text. Raises `InvalidFieldError` if the template refuses the chat."""
        try:
            rendered: str = self._tokenizer.apply_chat_template(
                **inputs,
                chat_template=self._override,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:
            # A template can raise anything.
            raise InvalidFieldError(
                "chat.messages", f"the chat template refused them: {error}"
            ) from error
        return rendered
