"""Writes the one grammar that a reply must follow, in llguidance's dialect of Lark.

It combines structured output, tool calls and the reasoning that may come before them.
"""

from __future__ import annotations

import json
from collections.abc import Mapping

from llguidance import regex_to_lark

from draftwire.errors import InvalidFieldError
from draftwire.v1.generation_pb2 import Structure
from draftwire_draft.text.chat.reasoning import THINK_CLOSE, THINK_OPEN, Thinking
from draftwire_draft.text.chat.schemas import Schema, as_arguments, enforceable
from draftwire_draft.text.chat.tools import CALL_CLOSE, CALL_OPEN, ToolFormat, Tools, parse_object

# Whitespace is bounded, since a model that may write any amount sometimes writes nothing else.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x09]{1,40}"}
_BEST_EFFORT = {"lenient": True, "coerce_one_of": True}
_TERMINALS = r"""TEXT: /(?s:.*)/
GAP: /\n{1,2}/
"""


def _json_rule(schema: Schema, strict: bool = True) -> str:
    options = _JSON_OPTIONS if strict else _JSON_OPTIONS | _BEST_EFFORT
    return "%json " + json.dumps(enforceable(schema, not strict) | {"x-guidance": options})


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _GrammarWriter:
    """Collects a grammar's rules. Each method returns an expression for use in another rule.

    A marker such as `<think>` can always be spelled out. If it is in `marker_ids`, it is also a
    special token, which a grammar must name by its id.
    """

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self._marker_ids = marker_ids
        self.rules: list[str] = []

    def rule(self, body: str, attributes: str = "") -> str:
        """Adds a rule, and returns its name."""
        name = f"part{len(self.rules)}"
        self.rules.append(f"{name}{attributes}: {body}")
        return name

    def marker(self, text: str) -> str:
        token = f" | <[{self._marker_ids[text]}]>" if text in self._marker_ids else ""
        return f"({_literal(text)}{token})"

    def text_up_to(self, marker: str) -> str:
        """Matches any text, up to and including the first `marker`."""
        spelled = self.rule(f"TEXT {_literal(marker)}", "[lazy]")
        token = f" | TEXT <[{self._marker_ids[marker]}]>" if marker in self._marker_ids else ""
        return f"({spelled}{token})"

    def answer(self, structure: Structure) -> str | None:
        """Matches the structured output. Returns None if the request asks for none."""
        match structure.WhichOneof("form"):
            case "json_schema":
                schema = parse_object("structure.json_schema", structure.json_schema)
                return self.rule(_json_rule(schema, not structure.best_effort))
            case "json_object" if structure.json_object:
                return self.rule(_json_rule({"type": "object"}))
            case "regex":
                return self.rule(f"/{regex_to_lark(structure.regex)}/" if structure.regex else '""')
            case "choices":
                if not structure.choices.texts:
                    raise InvalidFieldError("structure.choices", "there must be at least one")
                # One terminal, since the parser follows only so many alternatives at once.
                self.rules.append(f"CHOICE: {' | '.join(map(_literal, structure.choices.texts))}")
                return "CHOICE"
        return None

    def calls(self, tools: Tools, tool_format: ToolFormat, after_text: bool) -> str:
        """Matches the reply's tool calls, with free text before them if `after_text` is set.

        A strict tool's arguments follow its schema wholly, and a required call's as far as
        llguidance can. Any other call may have any object as its arguments.
        """
        key = "arguments" if tool_format == ToolFormat.HERMES else "parameters"
        options = []
        for function in tools.callable:
            strict = bool(function.get("strict"))
            schema = as_arguments(function.get("parameters"))
            arguments = _json_rule(
                schema if strict or tools.required else {"type": "object"}, strict
            )
            head = _literal(f'{{"name": "{function["name"]}", "{key}": ')
            options.append(f'{head} {self.rule(arguments)} "}}"')
        call = self.rule(" | ".join(options))
        if tool_format == ToolFormat.LLAMA3:
            return f'{call} ("; " {call})*' if tools.parallel else call
        opening = self.marker(CALL_OPEN)
        rest = f'"\\n" {call} "\\n" {self.marker(CALL_CLOSE)}'
        first = self.text_up_to(CALL_OPEN) if after_text else opening
        return f'{first} {rest} ("\\n" {opening} {rest})*' if tools.parallel else f"{first} {rest}"

    def text_without_calls(self, tools: Tools, tool_format: ToolFormat | None) -> str:
        """Matches any text in which `CallParser` would find no call."""
        if tool_format != ToolFormat.LLAMA3:
            call = f"(?s:.*){CALL_OPEN}(?s:.*)"
        elif tools.callable:
            # The parser takes a call's keys in any order, so the text must not open an object.
            call = r"\s*\{(?s:.*)"
        else:
            call = r'\s*\{\s*"(name|type"\s*:\s*"function)"(?s:.*)'
        self.rules.append(f"PROSE: TEXT & ~/{call}/")
        return "PROSE"


def grammar_for(
    structure: Structure,
    tools: Tools,
    tool_format: ToolFormat | None,
    thinking: Thinking,
    marker_ids: Mapping[str, int],
) -> str:
    """Returns the grammar, or an empty string if the reply is free.

    Tools alone leave the reply free, unless the caller has restricted how they are called.
    """
    writer = _GrammarWriter(marker_ids)
    answer = writer.answer(structure)
    has_strict_tool = any(function.get("strict") for function in tools.callable)
    is_restricted = has_strict_tool or not (tools.callable and tools.parallel)
    if not (answer or tools.required or (tools.specifications and is_restricted)):
        return ""
    options = []
    if tool_format and tools.callable:
        options.append(writer.calls(tools, tool_format, after_text=not (answer or tools.required)))
    if not tools.required:
        options.append(answer or writer.text_without_calls(tools, tool_format))
    reply = writer.rule(" | ".join(options))
    if thinking != Thinking.NO:
        thought = f"{writer.text_up_to(THINK_CLOSE)} GAP?"
        if thinking == Thinking.YES:
            reply = f"{thought} {reply}"
        else:
            reply = f"({writer.marker(THINK_OPEN)} {thought})? {reply}"
    return "\n".join([f"start: {reply}", *writer.rules, _TERMINALS])
