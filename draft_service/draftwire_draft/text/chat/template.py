"""Renders a conversation with the target's chat template, so that none of it is left out."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from draftwire.errors import InvalidFieldError
from draftwire.v1 import generation_pb2 as pb
from draftwire_draft.text.chat import turns as rewrite
from draftwire_draft.text.chat.abilities import (
    SAMPLE_TOOL,
    SAMPLE_TOOLS,
    Abilities,
    Turn,
    sample_calls,
    sample_chat,
)
from draftwire_draft.text.chat.reasoning import KNOWN_MARKERS, Markers
from draftwire_draft.text.chat.tools import CALL_OPEN, ToolFormat
from draftwire_draft.text.json_input import parse_object

_ROLE = re.compile(r"[A-Za-z0-9_-]{1,64}")
_TAG = re.compile(f"sample:{_ROLE.pattern}:")
# How each format writes the sample call.
_SAMPLE_CALL_PATTERNS = {
    ToolFormat.HERMES: re.compile(rf'{CALL_OPEN}\s*\{{\s*"name": "{SAMPLE_TOOL}",\s*"arguments"'),
    ToolFormat.LLAMA3: re.compile(rf'\{{"name": "{SAMPLE_TOOL}", "parameters": \{{"'),
}
# How a template that never prints a call, as SmolLM3's, tells the model to write one.
_HERMES_LESSON = re.compile(CALL_OPEN + r'\s*\{\s*"name":[^{}]*"arguments":')
# Among a checkpoint's named templates, this one takes documents.
_RETRIEVAL_TEMPLATE = "rag"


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


def _ending_of(chat: pb.Chat) -> dict[str, bool]:
    """Returns transformers' arguments for how the prompt ends."""
    if not chat.continue_final_message:
        opens_turn = chat.add_generation_prompt or not chat.HasField("add_generation_prompt")
        return {"add_generation_prompt": opens_turn}
    field = "chat.continue_final_message"
    if chat.add_generation_prompt:
        raise InvalidFieldError(field, "cannot go with add_generation_prompt")
    if chat.messages[-1].tool_calls:
        raise InvalidFieldError(field, "a message with tool calls cannot be continued")
    return {"add_generation_prompt": False, "continue_final_message": True}


def _reasoning_markers(tokenizer: Any, source: str) -> Markers | None:
    """Returns the markers that the template mentions, or else those that are special tokens."""
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
    special = {token.content for token in added if token.special}
    mentioned = [pair for pair in KNOWN_MARKERS if pair.open in source or pair.close in source]
    return next(iter(mentioned or filter(special.issuperset, KNOWN_MARKERS)), None)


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
        } - {"documents"}
        self._defaults = self._parse_variables("--chat-template-kwargs", settings.variables)

        source = str(settings.template or tokenizer.chat_template)
        self.reasoning_markers = _reasoning_markers(tokenizer, source)
        self._developer_role = "developer" if "developer" in source else "system"
        self._takes_tools = SAMPLE_TOOL in self.sample(sample_chat("user"), SAMPLE_TOOLS)
        self._without_tools = Abilities.probe(self.sample, self._developer_role)
        sample_with_tools = partial(self.sample, tools=SAMPLE_TOOLS)
        self._with_tools = Abilities.probe(sample_with_tools, self._developer_role)
        self.tool_format = self._choose_tool_format(settings.tool_format)

    def _choose_tool_format(self, requested: str) -> ToolFormat | None:
        if not self._takes_tools:
            if requested not in ("auto", ToolFormat.HERMES):
                raise InvalidFieldError(
                    "--tool-format", "the template takes no tools, so they are described as hermes"
                )
            return ToolFormat.HERMES
        if requested != "auto":
            return ToolFormat(requested)
        rendered = self.sample(sample_calls(1), SAMPLE_TOOLS)
        for tool_format, pattern in _SAMPLE_CALL_PATTERNS.items():
            if pattern.search(rendered):
                return tool_format
        if not self._with_tools.calls and _HERMES_LESSON.search(rendered):
            return ToolFormat.HERMES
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
            return self.render({**inputs, "add_generation_prompt": False})
        return ""

    def inputs(self, chat: pb.Chat, tools: Sequence[Any]) -> dict[str, Any]:
        """Returns the arguments for `render`: the caller's chat, adapted to what the template takes."""
        if tools and self.tool_format is None:
            raise InvalidFieldError(
                "chat.tools",
                "the template's tool calls are in neither the Hermes nor the Llama 3 format",
            )
        turns = [_turn(index, message) for index, message in enumerate(chat.messages)]
        for turn in turns:
            if turn["role"] == "developer":
                turn["role"] = self._developer_role
        if tools and not self._takes_tools:
            turns = rewrite.with_tools_described(turns, tools)
            tools = []
        abilities = self._with_tools if tools else self._without_tools
        turns = self._with_calls_adapted(turns, abilities)
        # A template that shows only the last turn does so on purpose.
        if abilities.earlier_turns:
            turns = rewrite.with_roles_adapted(turns, abilities)
        variables = self._parse_variables("chat.template_kwargs", chat.template_kwargs)
        chat_inputs = {"conversation": turns, "tools": tools or None, **_ending_of(chat)}
        return {**self._defaults, **variables, **chat_inputs}

    def _with_calls_adapted(self, turns: list[Turn], abilities: Abilities) -> list[Turn]:
        drops_text = self.tool_format == ToolFormat.HERMES and not abilities.text_beside_calls
        if drops_text or not (self._takes_tools and abilities.calls):
            turns = rewrite.with_calls_as_text(turns, self.tool_format)
        elif not abilities.several_calls:
            turns = rewrite.with_one_call_per_turn(turns)
        if not (self._takes_tools and abilities.results):
            turns = rewrite.with_results_as_text(turns)
        return turns

    def check_complete(
        self, inputs: Mapping[str, Any], tools: Sequence[Any], rendered: str
    ) -> None:
        """Raises `InvalidFieldError` if the template has left out what no rewriting can put in."""
        if not all(tool["function"]["name"] in rendered for tool in tools):
            raise InvalidFieldError(
                "chat.tools", "the template leaves them out of this conversation"
            )
        if inputs.get("documents") and rendered == self.render({**inputs, "documents": None}):
            raise InvalidFieldError("chat.template_kwargs.documents", "the template takes none")

        # The text of each turn that was not probed is replaced by a tag, which must come out.
        abilities = self._with_tools if inputs["tools"] else self._without_tools
        probed = {"user", "assistant", "tool"}
        if abilities.system_turn or not abilities.earlier_turns:
            probed |= {"system", self._developer_role}
        turns = inputs["conversation"]
        tags = {role: f"sample:{role}:" for role in {turn["role"] for turn in turns} - probed}
        if tags:
            tagged = [{**turn, "content": tags.get(turn["role"], "a")} for turn in turns]
            shown = set(_TAG.findall(self.render({**inputs, "conversation": tagged})))
            if missing := sorted(role for role, tag in tags.items() if tag not in shown):
                problem = f"the template has no place for the role {missing[0]}"
                raise InvalidFieldError("chat.messages", problem)

    def render(self, inputs: Mapping[str, Any]) -> str:
        """Returns the prompt's text. Raises `InvalidFieldError` if the template refuses the chat."""
        template = self._override
        named = self._tokenizer.chat_template
        has_retrieval = isinstance(named, dict) and _RETRIEVAL_TEMPLATE in named
        if not template and has_retrieval and inputs.get("documents"):
            template = _RETRIEVAL_TEMPLATE
        try:
            rendered: str = self._tokenizer.apply_chat_template(
                **{"add_generation_prompt": True, **inputs}, chat_template=template, tokenize=False
            )
        except Exception as error:
            # A template can raise anything.
            raise InvalidFieldError(
                "chat.messages", f"the chat template refused them: {error}"
            ) from error
        return rendered
