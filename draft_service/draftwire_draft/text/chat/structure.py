"""Writes the one grammar that a reply must follow, in llguidance's dialect of Lark.

It combines structured output, tool calls and the reasoning that may come before them.

llguidance's lexer is greedy and never goes back: while any lexeme can take the next byte, the shorter
ones are lost. That explains how the text here is divided into lexemes.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from llguidance import regex_to_lark

from draftwire.errors import InvalidFieldError
from draftwire.v1.generation_pb2 import Structure
from draftwire_draft.text.chat.custom_grammar import as_lark
from draftwire_draft.text.chat.reasoning import Markers, Thinking
from draftwire_draft.text.chat.schemas import Schema, as_arguments, enforceable
from draftwire_draft.text.chat.tools import (
    CALL_CLOSE,
    CALL_OPEN,
    PYTHON_TAG,
    ToolFormat,
    Tools,
    untagged_call_pattern,
)
from draftwire_draft.text.json_input import parse_object

_JSON_OPTIONS = {
    # Whitespace is bounded, since a model that may write any amount sometimes writes nothing else.
    "whitespace_pattern": r"[\x20\x0A\x09]{1,40}",
    # By default, a model that begins "\u00e9" is forced to write another character.
    "json_allow_general_unicode_escapes": True,
}
_BEST_EFFORT = {"lenient": True, "coerce_one_of": True}
_TERMINALS = r"""TEXT: /(?s:.*)/
GAP: /\n{1,2}/
"""
_ANYTHING = "(?s:.*)"


@dataclass(frozen=True)
class ReplyFormat:
    """How the target writes this reply.

    A marker such as `<think>` can always be spelled out. If it is in `marker_ids`, it is also a
    special token, which a grammar must name by its id. So must the special `stop_ids`.
    """

    tool_format: ToolFormat | None
    thinking: Thinking
    think: Markers
    marker_ids: Mapping[str, int]
    stop_ids: Sequence[int]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern)}/"


def _json(schema: Schema, options: Mapping[str, object]) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False)


def _either(*options: str | None) -> str:
    return f"({' | '.join(filter(None, options))})"


class _GrammarWriter:
    """Collects a grammar's rules. Each method returns an expression for use in another rule.

    Where a schema is followed with best effort, each doubtful keyword is noted in `doubts` as a
    grammar of its own. It is left out if that grammar is in `unenforceable`.
    """

    def __init__(
        self, tools: Tools, form: ReplyFormat, unenforceable: Collection[str] = ()
    ) -> None:
        self._tools = tools
        self._form = form
        self._unenforceable = unenforceable
        self._rules: list[str] = []
        self.doubts: set[str] = set()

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

        calls = None
        tagged_call = None
        if tools.callable and self._form.tool_format == ToolFormat.HERMES:
            tagged_call = self._tagged_call()
            calls = self._tagged_calls(tagged_call, allows_prose)
        elif tools.callable and self._form.tool_format == ToolFormat.LLAMA3:
            calls = self._untagged_calls(allows_prose)
        reply = self._rule(_either(calls, None if tools.required else answer))
        if self._form.thinking != Thinking.NO:
            reply = self._after_reasoning(reply, tagged_call)
        if stop_ids := self._form.stop_ids:
            reply += f" <[{','.join(map(str, stop_ids))}]>?"
        return "\n".join([f"start: {reply}", *self._rules, _TERMINALS])

    def _rule(self, body: str, attributes: str = "") -> str:
        """Adds a rule, and returns its name."""
        name = f"part{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def _terminal(self, body: str) -> str:
        """Adds a terminal, which is one lexeme, and returns its name."""
        name = f"PART{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def _token(self, marker: str, before: str = "", after: str = "") -> str | None:
        """Matches the marker as a special token. Returns None if it is not one."""
        token_id = self._form.marker_ids.get(marker)
        return None if token_id is None else f"{before} <[{token_id}]> {after}".strip()

    def _marker(self, marker: str) -> str:
        return _either(_literal(marker), self._token(marker))

    def _marker_after_gap(self, marker: str) -> str:
        return _either(self._terminal(f"GAP? {_literal(marker)}"), self._token(marker, "GAP?"))

    def _text_up_to(self, marker: str, text: str = "TEXT") -> str:
        """Matches `text`, up to and including the first `marker`."""
        spelled = self._rule(f"{text} {_literal(marker)}", "[lazy]")
        return _either(spelled, self._token(marker, before=text))

    def _can_follow(self, keyword: Schema) -> bool:
        lark = f"start: {_json(keyword, _BEST_EFFORT)}"
        self.doubts.add(lark)
        return lark not in self._unenforceable

    def _json_rule(self, schema: Schema, strict: bool = True) -> str:
        if strict:
            return self._rule(_json(enforceable(schema), _JSON_OPTIONS))
        return self._rule(
            _json(enforceable(schema, self._can_follow), _JSON_OPTIONS | _BEST_EFFORT)
        )

    def _answer(self, structure: Structure) -> str | None:
        """Matches the structured output. Returns None if the request asks for none."""
        match structure.WhichOneof("form"):
            case "json_schema":
                schema = parse_object("structure.json_schema", structure.json_schema)
                return self._json_rule(schema, not structure.best_effort)
            case "json_object" if structure.json_object:
                return self._json_rule({"type": "object"})
            case "regex":
                return self._rule(_regex(structure.regex) if structure.regex else '""')
            case "grammar":
                # As a nested grammar, its names and options are its own.
                return self._rule(f"%lark {{\n{as_lark(structure.grammar)}\n}}")
            case "choices":
                if not structure.choices.texts:
                    raise InvalidFieldError("structure.choices", "there must be at least one")
                # One terminal, since the parser follows only so many alternatives at once.
                return self._terminal(" | ".join(map(_literal, structure.choices.texts)))
        return None

    def _text_except(self, *beginnings: str) -> str:
        """Matches any text that begins with none of these patterns, and does not open the reasoning."""
        if self._form.thinking == Thinking.MAYBE:
            beginnings += (r"\n*" + re.escape(self._form.think.open),)
        if not beginnings:
            return "TEXT"
        excluded = f"({'|'.join(beginnings)}){_ANYTHING}"
        return self._terminal(f"TEXT & ~{_regex(excluded)}")

    def _prose(self) -> str:
        """Matches any text in which `CallParser` would find no call."""
        if self._form.tool_format == ToolFormat.LLAMA3:
            names = [tool["function"]["name"] for tool in self._tools.specifications]
            # Python counts these control characters as whitespace, and Rust does not.
            return self._text_except(r"[\s\x1c-\x1f]*" + untagged_call_pattern(names))
        return self._text_except(_ANYTHING + CALL_OPEN)

    def _call(self, head: Callable[[str], Sequence[str]]) -> str:
        """Matches a call of any tool. `head` gives the lexemes before a named tool's arguments.

        A strict tool's arguments follow its schema wholly, and a required call's as far as
        llguidance can. Any other call may have any object as its arguments.
        """
        options = []
        for function in self._tools.callable:
            strict = bool(function.get("strict"))
            is_bound = strict or self._tools.required
            schema = as_arguments(function.get("parameters")) if is_bound else {"type": "object"}
            lexemes = " ".join(map(_literal, head(function["name"])))
            options.append(f'{lexemes} {self._json_rule(schema, strict)} "}}"')
        return self._rule(" | ".join(options))

    def _tagged_call(self) -> str:
        """Matches a Hermes call, from after its opening brace to the end of its closing tag."""
        call = self._call(lambda name: [f'"name": "{name}", "arguments": '])
        return self._rule(f'{call} "\\n"? {self._marker(CALL_CLOSE)}')

    def _tagged_calls(self, call: str, allows_prose: bool) -> str:
        rest = f'"\\n"? "{{" {call}'
        opening = self._marker_after_gap(CALL_OPEN)
        first = self._text_up_to(CALL_OPEN, self._text_except()) if allows_prose else opening
        if not self._tools.parallel:
            return f"{first} {rest} GAP?"
        if not allows_prose:
            return f"({opening} {rest})+ GAP?"
        last_words = self._terminal(f"TEXT & ~{_regex(_ANYTHING + CALL_OPEN + _ANYTHING)}")
        return f"{first} {rest} ({self._text_up_to(CALL_OPEN)} {rest})* {last_words}?"

    def _untagged_calls(self, allows_prose: bool) -> str:
        def head(name: str) -> list[str]:
            lexemes = ["{", '"name"', ":", " ", f'"{name}"', ",", " ", '"parameters"', ":", " "]
            # The head must outlast prose, but must not outlast the lexemes of an answer in JSON.
            return ["".join(lexemes)] if allows_prose else lexemes

        tag = self._token(PYTHON_TAG)
        call = f"{f'{tag}? ' if tag else ''}{self._call(head)}"
        more = f' (("; " | GAP) {call})*' if self._tools.parallel else ""
        return f"{call}{more} GAP?"

    def _after_reasoning(self, reply: str, tagged_call: str | None) -> str:
        """Matches the reasoning and then `reply`, or reasoning that ends with a call instead."""
        think = self._form.think
        thought = f"{self._text_up_to(think.close)} GAP? {reply}"
        if tagged_call:
            # A thought may mention the tags. Only this much more makes them the start of a call.
            brace = "\n{"
            begun = _either(
                self._rule(f"TEXT {_literal(CALL_OPEN + brace)}", "[lazy]"),
                self._token(CALL_OPEN, "TEXT", self._rule(_literal(brace), "[lazy]")),
            )
            call = self._rule(f"{begun} {tagged_call}")
            passage = _either(call, self._token(CALL_OPEN, "TEXT"), self._token(CALL_CLOSE, "TEXT"))
            thought = f"{passage}* ({thought} | {call} GAP?)"
        if self._form.thinking == Thinking.YES:
            return thought
        return f"({self._marker_after_gap(think.open)} {thought} | {reply})"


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
    writer = _GrammarWriter(tools, form)
    grammar = writer.write(structure)
    if not writer.doubts:
        return grammar
    doubts = sorted(writer.doubts)
    verdicts = zip(doubts, can_compile(doubts), strict=True)
    unenforceable = {lark for lark, compiles in verdicts if not compiles}
    return _GrammarWriter(tools, form, unenforceable).write(structure) if unenforceable else grammar
