"""Writes the one grammar that a reply must follow.

It combines structured output, tool calls and the reasoning that may come before them. `lark.py` says
what decides how the text here is divided into lexemes.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from draftwire.errors import InvalidFieldError
from draftwire.v1.generation_pb2 import Structure
from draftwire_draft.text.chat.custom_grammar import as_lark
from draftwire_draft.text.chat.formats import call_rules
from draftwire_draft.text.chat.formats.argument_rules import ArgumentRules
from draftwire_draft.text.chat.formats.dialects import DIALECTS, Dialect
from draftwire_draft.text.chat.lark import ANYTHING, Rules, either, literal, regex
from draftwire_draft.text.chat.reasoning import HARMONY, Markers, Thinking
from draftwire_draft.text.chat.schemas import Schema, as_arguments
from draftwire_draft.text.chat.tools import (
    CALL_CLOSE,
    CALL_OPEN,
    PYTHON_TAG,
    ToolFormat,
    Tools,
    untagged_call_pattern,
)
from draftwire_draft.text.json_input import parse_object


@dataclass(frozen=True)
class ReplyFormat:
    """How the target writes this reply.

    `marker_ids` and `stop_ids` are the special tokens that it may have, which a grammar names by id.
    """

    tool_format: ToolFormat | None
    thinking: Thinking
    think: Markers
    marker_ids: Mapping[str, int]
    stop_ids: Sequence[int]


class _GrammarWriter:
    """Adds a reply's rules to `rules`. Each private method returns an expression for another rule."""

    def __init__(self, tools: Tools, form: ReplyFormat, rules: Rules) -> None:
        self._tools = tools
        self._form = form
        self._rules = rules
        self._dialect = DIALECTS.get(form.tool_format) if form.tool_format else None

    def write(self, structure: Structure) -> str:
        """Returns the grammar, or an empty string if the reply is free."""
        tools = self._tools
        answer = self._answer(structure)
        has_strict_tool = any(function.get("strict") for function in tools.callable)
        is_restricted = has_strict_tool or not (tools.callable and tools.parallel)
        if not (answer or tools.required or (tools.specifications and is_restricted)):
            return ""
        allows_prose = not (answer or tools.required)
        if allows_prose:
            answer = self._prose()

        if self._form.think == HARMONY and self._form.thinking != Thinking.NO:
            arguments = self._arguments(DIALECTS[ToolFormat.HARMONY])
            final = None if tools.required else answer
            reply = call_rules.harmony_reply(self._rules, arguments, final, allows_prose)
        else:
            reply = self._reply(answer, allows_prose)
        if stop_ids := self._form.stop_ids:
            reply += f" <[{','.join(map(str, stop_ids))}]>?"
        return self._rules.grammar(reply)

    def _reply(self, answer: str | None, allows_prose: bool) -> str:
        """Matches any reasoning, and then calls or `answer`."""
        tools = self._tools
        calls = None
        tagged_call = None
        if tools.callable and self._dialect:
            prose = self._text_except() if allows_prose else None
            arguments = self._arguments(self._dialect)
            calls = call_rules.dialect_calls(
                self._rules, self._dialect, arguments, prose, tools.parallel
            )
        elif tools.callable and self._form.tool_format == ToolFormat.HERMES:
            tagged_call = self._tagged_call()
            calls = self._tagged_calls(tagged_call, allows_prose)
        elif tools.callable and self._form.tool_format == ToolFormat.LLAMA3:
            calls = self._untagged_calls(allows_prose)
        reply = self._rules.rule(either(calls, None if tools.required else answer))
        if self._form.thinking == Thinking.NO:
            return reply
        return self._after_reasoning(reply, tagged_call)

    def _answer(self, structure: Structure) -> str | None:
        """Matches the structured output. Returns None if the request asks for none."""
        match structure.WhichOneof("form"):
            case "json_schema":
                schema = parse_object("structure.json_schema", structure.json_schema)
                return self._rules.json(schema, not structure.best_effort)
            case "json_object" if structure.json_object:
                return self._rules.json({"type": "object"})
            case "regex":
                return self._rules.rule(regex(structure.regex) if structure.regex else '""')
            case "grammar":
                # As a nested grammar, its names and options are its own.
                return self._rules.rule(f"%lark {{\n{structure.grammar}\n}}")
            case "choices":
                if not structure.choices.texts:
                    raise InvalidFieldError("structure.choices", "there must be at least one")
                # One terminal, since the parser follows only so many alternatives at once.
                return self._rules.terminal(" | ".join(map(literal, structure.choices.texts)))
        return None

    def _text_except(self, *beginnings: str) -> str:
        """Matches any text that begins with none of these patterns, and does not open the reasoning."""
        if self._form.thinking == Thinking.MAYBE:
            beginnings += (r"\n*" + re.escape(self._form.think.open),)
        if not beginnings:
            return "TEXT"
        excluded = f"({'|'.join(beginnings)}){ANYTHING}"
        return self._rules.terminal(f"TEXT & ~{regex(excluded)}")

    def _prose(self) -> str:
        """Matches any text in which the format's parser would find no call."""
        names = [tool["function"]["name"] for tool in self._tools.specifications]
        if self._form.tool_format == ToolFormat.LLAMA3:
            # Python counts these control characters as whitespace, and Rust does not.
            return self._text_except(r"[\s\x1c-\x1f]*" + untagged_call_pattern(names))
        if self._dialect is None:
            return self._text_except(ANYTHING + CALL_OPEN)
        return self._text_except(call_rules.beginning_of_calls(self._dialect, names))

    def _schema_of(self, function: dict[str, Any]) -> tuple[Schema, bool]:
        """Returns the schema that a tool's arguments must follow, and whether it is strict.

        A strict tool's arguments follow its schema wholly, and a required call's as far as
        llguidance can. Any other call may have any object as its arguments.
        """
        strict = bool(function.get("strict"))
        is_bound = strict or self._tools.required
        return as_arguments(function.get("parameters")) if is_bound else {"type": "object"}, strict

    def _arguments(self, dialect: Dialect) -> dict[str, str]:
        """Returns the rule of each callable tool's arguments in a dialect, by the tool's name."""
        return {
            function["name"]: ArgumentRules(self._rules, *self._schema_of(function)).write(
                dialect.arguments
            )
            for function in self._tools.callable
        }

    def _call(self, head: Callable[[str], Sequence[str]]) -> str:
        """Matches a JSON call of any tool. `head` gives the lexemes before a named tool's arguments."""
        options = []
        for function in self._tools.callable:
            lexemes = " ".join(map(literal, head(function["name"])))
            options.append(f'{lexemes} {self._rules.json(*self._schema_of(function))} "}}"')
        return self._rules.rule(" | ".join(options))

    def _tagged_call(self) -> str:
        """Matches a Hermes call, from after its opening brace to the end of its closing tag."""
        call = self._call(lambda name: [f'"name": "{name}", "arguments": '])
        return self._rules.rule(f'{call} "\\n"? {self._rules.marker(CALL_CLOSE)}')

    def _tagged_calls(self, call: str, allows_prose: bool) -> str:
        rest = f'"\\n"? "{{" {call}'
        opening = self._rules.marker_after_gap(CALL_OPEN)
        first = self._rules.text_up_to(CALL_OPEN, self._text_except()) if allows_prose else opening
        if not self._tools.parallel:
            return f"{first} {rest} GAP?"
        if not allows_prose:
            return f"({opening} {rest})+ GAP?"
        last_words = self._rules.terminal(f"TEXT & ~{regex(ANYTHING + CALL_OPEN + ANYTHING)}")
        return f"{first} {rest} ({self._rules.text_up_to(CALL_OPEN)} {rest})* {last_words}?"

    def _untagged_calls(self, allows_prose: bool) -> str:
        def head(name: str) -> list[str]:
            lexemes = ["{", '"name"', ":", " ", f'"{name}"', ",", " ", '"parameters"', ":", " "]
            # The head must outlast prose, but must not outlast the lexemes of an answer in JSON.
            return ["".join(lexemes)] if allows_prose else lexemes

        tag = self._rules.token(PYTHON_TAG)
        call = f"{f'{tag}? ' if tag else ''}{self._call(head)}"
        more = f' (("; " | GAP) {call})*' if self._tools.parallel else ""
        return f"{call}{more} GAP?"

    def _after_reasoning(self, reply: str, tagged_call: str | None) -> str:
        """Matches the reasoning and then `reply`, or reasoning that ends with a call instead."""
        think = self._form.think
        thought = f"{self._rules.text_up_to(think.close)} GAP? {reply}"
        if tagged_call:
            # A thought may mention the tags. Only this much more makes them the start of a call.
            brace = "\n{"
            begun = either(
                self._rules.rule(f"TEXT {literal(CALL_OPEN + brace)}", "[lazy]"),
                self._rules.token(CALL_OPEN, "TEXT", self._rules.rule(literal(brace), "[lazy]")),
            )
            call = self._rules.rule(f"{begun} {tagged_call}")
            passage = either(
                call, self._rules.token(CALL_OPEN, "TEXT"), self._rules.token(CALL_CLOSE, "TEXT")
            )
            thought = f"{passage}* ({thought} | {call} GAP?)"
        if self._form.thinking == Thinking.YES:
            return thought
        return f"({self._rules.marker_after_gap(think.open)} {thought} | {reply})"


def grammar_for(
    structure: Structure,
    tools: Tools,
    form: ReplyFormat,
    can_compile: Callable[[Sequence[str]], Sequence[bool]],
) -> str:
    """Returns the grammar, or an empty string if the reply is free.

    Tools alone leave the reply free, unless the caller has restricted how they are called.
    `can_compile` says which of some grammars llguidance takes.
    """
    if structure.WhichOneof("form") == "grammar":
        # The conversion has limits of its own, so it comes before the time for writing begins.
        structure = Structure(grammar=as_lark(structure.grammar))
    rules = Rules(form.marker_ids)
    grammar = _GrammarWriter(tools, form, rules).write(structure)
    if not rules.doubts:
        return grammar
    doubts = sorted(rules.doubts)
    verdicts = zip(doubts, can_compile(doubts), strict=True)
    if unenforceable := {lark for lark, compiles in verdicts if not compiles}:
        return _GrammarWriter(tools, form, Rules(form.marker_ids, unenforceable)).write(structure)
    return grammar
