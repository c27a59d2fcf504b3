"""Renders a conversation by the target's template, with its tools whether or not it knows of any."""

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
_SIGNS = {
    ToolFormat.HERMES: re.compile(CALL_OPEN + r'\s*\{\s*"name": "sample_tool",\s*"arguments"'),
    ToolFormat.LLAMA3: re.compile(r'\{"name": "sample_tool", "parameters": \{"k"'),
}
_INSTRUCTIONS = f"""You can call these functions, each described in JSON:
%s
To call one, reply only with its name and arguments, like this:
{CALL_OPEN}
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
{CALL_CLOSE}
Once you have its result, or if no function is needed, answer in plain words."""


@dataclass(frozen=True)
class ChatSettings:
    """The draft service's flags."""

    template: str | None = None
    variables: str | None = None  # JSON
    tool_format: str = "auto"


def _turn(index: int, message: pb.ChatMessage) -> Turn:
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
        with suppress(
            InvalidFieldError
        ):  # a model's bad call comes back, with the error that it caused
            arguments = parse_object(field, call.arguments or "{}")
        function = {"name": call.name, "arguments": arguments}
        turn.setdefault("tool_calls", []).append(
            {"id": call.id, "type": "function", "function": function}
        )
    return turn


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _in_plain_turns(
    turns: Sequence[Turn], tools: Sequence[Any], has_system_role: bool
) -> list[Turn]:
    """For a template that has no place for tools, calls or results."""
    plain: list[Turn] = []
    for before, turn in zip([_USER, *turns], turns, strict=False):
        calls = (
            f"{CALL_OPEN}\n{_as_json(own['function'])}\n{CALL_CLOSE}"
            for own in turn.get("tool_calls", ())
        )
        content = "\n".join(filter(None, (turn["content"], *calls)))
        if turn["role"] != "tool":
            plain.append({**turn, "content": content})
            plain[-1].pop("tool_calls", None)
            continue
        result = f"<tool_response>\n{content}\n</tool_response>"
        if before["role"] == "tool":  # some templates insist that roles alternate
            plain[-1]["content"] += f"\n{result}"
        else:
            plain.append({"role": "user", "content": result})
    if tools:
        described, first = _INSTRUCTIONS % "\n".join(map(_as_json, tools)), plain[0]
        if systems := [turn for turn in plain if turn["role"] == "system"]:
            systems[-1]["content"] += f"\n\n{described}"  # some templates keep only the last
        elif has_system_role:
            plain.insert(0, {"role": "system", "content": described})
        else:
            first["content"] = f"{described}\n\n{first['content']}"
    return plain


def _one_call_a_turn(turns: Sequence[Turn]) -> list[Turn]:
    split = (
        [{**turn, "tool_calls": [call]} for call in turn.get("tool_calls", ())] or [turn]
        for turn in turns
    )
    return [turn for own in split for turn in own]


class ChatTemplate:
    """What a template can do is found by rendering samples."""

    def __init__(self, tokenizer: Any, settings: ChatSettings) -> None:
        self._tokenizer, self._override = tokenizer, settings.template
        own = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {
            *own,
            *tokenizer.SPECIAL_TOKENS_ATTRIBUTES,
            "messages",
            "conversations",
            "self",
        }
        self._defaults = self._variables("--chat-template-kwargs", settings.variables)
        source = str(settings.template or tokenizer.chat_template)
        self.reasons = THINK_OPEN in source or THINK_CLOSE in source
        self._knows_developer = "developer" in source
        self._has_system_role = "sample_rule" in self.sample(
            [{"role": "system", "content": "sample_rule"}, _USER]
        )
        self._takes_tools = "sample_tool" in self.sample([_USER], _SAMPLE_TOOLS)
        call, two_calls = (
            self.sample(
                [_USER, {"role": "assistant", "content": "", "tool_calls": [_SAMPLE_CALL] * count}],
                _SAMPLE_TOOLS,
            )
            for count in (1, 2)
        )
        self._takes_one_call = bool(call) and not two_calls  # as Llama 3's does
        self.tool_format = next((name for name, sign in _SIGNS.items() if sign.search(call)), None)
        if not self._takes_tools:
            self.tool_format = ToolFormat.HERMES
        elif settings.tool_format != "auto":
            self.tool_format = ToolFormat(settings.tool_format)
        if settings.tool_format not in ("auto", self.tool_format):
            raise InvalidFieldError(
                "--tool-format", "the template takes no tools, so they are described as hermes"
            )

    def _variables(self, field: str, text: str | None) -> dict[str, Any]:
        variables = parse_object(field, text or "{}")
        if reserved := sorted(variables.keys() & self._reserved):
            raise InvalidFieldError(field, f"{reserved[0]} is not a template's own variable")
        return variables

    def sample(self, turns: Sequence[Turn], tools: Sequence[Any] = ()) -> str:
        """Empty if the template refuses them."""
        with suppress(InvalidFieldError):
            inputs = {**self._defaults, "conversation": turns, "tools": tools or None}
            return self.render(inputs, add_generation_prompt=False)
        return ""

    def inputs(self, chat: pb.Chat, tools: Sequence[Any]) -> dict[str, Any]:
        """All that the caller has given to the template."""
        turns = [_turn(index, message) for index, message in enumerate(chat.messages)]
        for turn in turns:
            if turn["role"] == "developer" and not self._knows_developer:
                turn["role"] = "system"
        if tools and self.tool_format is None:
            raise InvalidFieldError(
                "chat.tools",
                "the template's tool calls are in neither the Hermes nor the Llama 3 format",
            )
        if not self._takes_tools:
            turns, tools = _in_plain_turns(turns, tools, self._has_system_role), []
        elif self._takes_one_call:
            turns = _one_call_a_turn(turns)
        variables = self._variables("chat.template_kwargs", chat.template_kwargs)
        return {**self._defaults, **variables, "conversation": turns, "tools": tools or None}

    def render(self, inputs: Mapping[str, Any], add_generation_prompt: bool = True) -> str:
        try:
            rendered: str = self._tokenizer.apply_chat_template(
                **inputs,
                chat_template=self._override,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:  # a template can raise anything
            raise InvalidFieldError(
                "chat.messages", f"the chat template refused them: {error}"
            ) from error
        return rendered
