"""Writes one grammar, in llguidance's Lark, for all that a request asks of its reply's form."""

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


def _json(schema: Schema, strict: bool = True) -> str:
    options = _JSON_OPTIONS if strict else _JSON_OPTIONS | _BEST_EFFORT
    return "%json " + json.dumps(enforceable(schema, not strict) | {"x-guidance": options})


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Writer:
    """A marker may be a token of its own, and may also be spelled out."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self._marker_ids, self.rules = marker_ids, list[str]()

    def rule(self, body: str, attributes: str = "") -> str:
        name = f"part{len(self.rules)}"
        self.rules.append(f"{name}{attributes}: {body}")
        return name

    def marker(self, text: str) -> str:
        token = f" | <[{self._marker_ids[text]}]>" if text in self._marker_ids else ""
        return f"({_literal(text)}{token})"

    def text_up_to(self, text: str) -> str:
        token = f" | TEXT <[{self._marker_ids[text]}]>" if text in self._marker_ids else ""
        return f"({self.rule(f'TEXT {_literal(text)}', '[lazy]')}{token})"

    def answer(self, structure: Structure) -> str | None:
        match structure.WhichOneof("form"):
            case "json_schema":
                schema = parse_object("structure.json_schema", structure.json_schema)
                return self.rule(_json(schema, not structure.best_effort))
            case "json_object" if structure.json_object:
                return self.rule(_json({"type": "object"}))
            case "regex":
                return self.rule(f"/{regex_to_lark(structure.regex)}/" if structure.regex else '""')
            case "choices":
                if not structure.choices.texts:
                    raise InvalidFieldError("structure.choices", "there must be at least one")
                # One terminal, since the parser follows only so many alternatives at once.
                self.rules.append(f"CHOICE: {' | '.join(map(_literal, structure.choices.texts))}")
                return "CHOICE"
        return None

    def calls(self, tools: Tools, form: ToolFormat, after_text: bool) -> str:
        """A forced call follows its schema as far as llguidance can; a strict tool's, wholly."""
        key, options = "arguments" if form == ToolFormat.HERMES else "parameters", []
        for function in tools.callable:
            strict = bool(function.get("strict"))
            schema = as_arguments(function.get("parameters"))
            arguments = _json(schema if strict or tools.required else {"type": "object"}, strict)
            head = _literal(f'{{"name": "{function["name"]}", "{key}": ')
            options.append(f'{head} {self.rule(arguments)} "}}"')
        call = self.rule(" | ".join(options))
        if form == ToolFormat.LLAMA3:
            return f'{call} ("; " {call})*' if tools.parallel else call
        opening, rest = self.marker(CALL_OPEN), f'"\\n" {call} "\\n" {self.marker(CALL_CLOSE)}'
        first = self.text_up_to(CALL_OPEN) if after_text else opening
        return f'{first} {rest} ("\\n" {opening} {rest})*' if tools.parallel else f"{first} {rest}"

    def text_without_calls(self, tools: Tools, form: ToolFormat | None) -> str:
        if form != ToolFormat.LLAMA3:
            call = f"(?s:.*){CALL_OPEN}(?s:.*)"
        elif tools.callable:  # the parser takes a call's keys in any order
            call = r"\s*\{(?s:.*)"
        else:
            call = r'\s*\{\s*"(name|type"\s*:\s*"function)"(?s:.*)'
        self.rules.append(f"PROSE: TEXT & ~/{call}/")
        return "PROSE"


def grammar_for(
    structure: Structure,
    tools: Tools,
    form: ToolFormat | None,
    thinking: Thinking,
    marker_ids: Mapping[str, int],
) -> str:
    """Empty if the reply is free. Tools alone leave it so, unless the caller has restricted them."""
    writer = _Writer(marker_ids)
    answer = writer.answer(structure)
    is_restricted = not (tools.callable and tools.parallel) or any(
        own.get("strict") for own in tools.callable
    )
    if not (answer or tools.required or (tools.specifications and is_restricted)):
        return ""
    options = []
    if form and tools.callable:
        options.append(writer.calls(tools, form, after_text=not (answer or tools.required)))
    if not tools.required:
        options.append(answer or writer.text_without_calls(tools, form))
    reply = writer.rule(" | ".join(options))
    if thinking != Thinking.NO:
        thought = f"{writer.text_up_to(THINK_CLOSE)} GAP?"
        reply = (
            f"{thought} {reply}"
            if thinking == Thinking.YES
            else f"({writer.marker(THINK_OPEN)} {thought})? {reply}"
        )
    return "\n".join([f"start: {reply}", *writer.rules, _TERMINALS])
