"""Renders a conversation with the target's chat template, so that none of it is left out."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from draftwire.errors import InvalidFieldError
from draftwire.v1 import generation_pb2 as pb
from draftwire_draft.text.chat import detection
from draftwire_draft.text.chat import turns as rewrite
from draftwire_draft.text.chat.abilities import (
    SAMPLE_ARGUMENT,
    SAMPLE_TOOL,
    SAMPLE_TOOLS,
    Abilities,
    Turn,
    sample_calls,
    sample_chat,
)
from draftwire_draft.text.chat.formats.dialects import DIALECTS
from draftwire_draft.text.chat.reasoning import HARMONY
from draftwire_draft.text.chat.tools import ToolFormat
from draftwire_draft.text.json_input import parse_object
from draftwire_engine.errors import StartupError
from draftwire_serving.config import DraftConfig

_ROLE = re.compile(r"[A-Za-z0-9_-]{1,64}")
_TAG = re.compile(f"sample:{_ROLE.pattern}:")
# Among a checkpoint's named templates, this one takes documents.
_RETRIEVAL_TEMPLATE = "rag"


@dataclass(frozen=True)
class ChatSettings:
    """The draft service's flags for chats. `variables` is a JSON object of the template's defaults."""

    template: str | None = None
    variables: str | None = None
    tool_format: str = "auto"
    reasoning_format: str = "auto"

    @classmethod
    def of(cls, config: DraftConfig) -> ChatSettings:
        """Reads the file of --chat-template. Raises `StartupError` if it cannot be used."""
        path = config.chat_template
        try:
            template = Path(path).read_text("utf-8-sig") if path else None
        except (OSError, ValueError) as error:
            raise StartupError(f"--chat-template: {error}") from error
        if template == "":
            raise StartupError("--chat-template: the file is empty")
        return cls(
            template, config.chat_template_kwargs, config.tool_format, config.reasoning_format
        )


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
        self.reasoning_markers = detection.reasoning_markers(
            tokenizer, source, settings.reasoning_format
        )
        self._developer_role = "developer" if "developer" in source else "system"
        self._takes_tools = SAMPLE_TOOL in self.sample(sample_chat("user"), SAMPLE_TOOLS)
        calls = sample_calls(1)
        as_text = rewrite.with_arguments_as_text(calls)
        self._takes_only_text_arguments = not self.sample(calls, SAMPLE_TOOLS) and (
            SAMPLE_ARGUMENT in self.sample(as_text, SAMPLE_TOOLS)
        )
        self._without_tools = Abilities.probe(self._probe, self._developer_role)
        probe_with_tools = partial(self._probe, tools=SAMPLE_TOOLS)
        self._with_tools = Abilities.probe(probe_with_tools, self._developer_role)
        # Kimi's template names a call's tool only through its id.
        with_named_ids = rewrite.with_call_ids(calls, DIALECTS[ToolFormat.KIMI_K2].history_id)
        rendered = probe_with_tools(calls) + probe_with_tools(with_named_ids)
        self.tool_format = detection.tool_format(
            settings.tool_format,
            rendered,
            takes_tools=self._takes_tools,
            prints_calls=self._with_tools.calls,
            is_harmony=self.reasoning_markers == HARMONY,
        )
        self._dialect = DIALECTS.get(self.tool_format) if self.tool_format else None
        # DeepSeek's templates print calls and results, although they have no place for the tools.
        prints_dialect = self._dialect and detection.printed_format(rendered) == self.tool_format
        self._knows_calls = self._takes_tools or bool(prints_dialect)

    def _probe(self, turns: Sequence[Turn], tools: Sequence[Any] = ()) -> str:
        """Renders a sample chat whose calls have their arguments as the template takes them."""
        if self._takes_only_text_arguments:
            turns = rewrite.with_arguments_as_text(turns)
        return self.sample(turns, tools)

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
                "the template's tool calls are in neither the Hermes nor any other known format",
            )
        turns = [_turn(index, message) for index, message in enumerate(chat.messages)]
        for turn in turns:
            if turn["role"] == "developer":
                turn["role"] = self._developer_role
        if tools and not self._takes_tools:
            turns = rewrite.with_tools_described(turns, tools, self.tool_format)
            tools = []
        elif self.tool_format == ToolFormat.HARMONY:
            # Its template fails on a tool that has no description.
            tools = [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]
        abilities = self._with_tools if tools else self._without_tools
        turns = self._with_calls_adapted(turns, abilities)
        # A template that shows only the last turn does so on purpose.
        if abilities.earlier_turns:
            turns = rewrite.with_roles_adapted(turns, abilities)
        variables = self._parse_variables("chat.template_kwargs", chat.template_kwargs)
        chat_inputs = {"conversation": turns, "tools": tools or None, **_ending_of(chat)}
        return {**self._defaults, **variables, **chat_inputs}

    def _with_calls_adapted(self, turns: list[Turn], abilities: Abilities) -> list[Turn]:
        if self.tool_format == ToolFormat.HARMONY and abilities.calls:
            return rewrite.for_harmony(turns)
        if self._dialect and self._dialect.history_id:
            turns = rewrite.with_call_ids(turns, self._dialect.history_id)
        shows_calls = self._knows_calls and abilities.calls
        shows_results = self._knows_calls and abilities.results
        if not abilities.text_beside_calls and self.tool_format == ToolFormat.HERMES:
            shows_calls = False
        elif not abilities.text_beside_calls and self._dialect:
            # Such a template takes a result only after a call that it has printed itself.
            would_drop_text = any(turn["content"] and "tool_calls" in turn for turn in turns)
            shows_calls = shows_calls and not would_drop_text
            shows_results = shows_results and shows_calls
        if not shows_calls:
            turns = rewrite.with_calls_as_text(turns, self.tool_format)
        elif not abilities.several_calls:
            turns = rewrite.with_one_call_per_turn(turns)
        if self._takes_only_text_arguments:
            turns = rewrite.with_arguments_as_text(turns)
        return turns if shows_results else rewrite.with_results_as_text(turns)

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


def load_template(tokenizer: Any, settings: ChatSettings) -> ChatTemplate | None:
    """Returns the target's template, if it has one. Raises `StartupError` if the flags do not fit it."""
    if not (settings.template or tokenizer.chat_template):
        if settings != ChatSettings():
            raise StartupError("--chat-template: the target has none, and other flags need one")
        return None
    try:
        template = ChatTemplate(tokenizer, settings)
        if settings.template:
            template.render({"conversation": [{"role": "user", "content": "a"}]})
    except InvalidFieldError as error:
        # The sample's messages are sound, so a refusal of them is the template's fault.
        flag = "--chat-template" if error.field == "chat.messages" else error.field
        raise StartupError(f"{flag}: {error.problem}") from error
    return template
