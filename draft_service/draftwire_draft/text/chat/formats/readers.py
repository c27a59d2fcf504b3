"""Reads a call's arguments one character at a time, and gives them as JSON while they stream."""

from __future__ import annotations

import abc
import functools
from collections.abc import Set

import regex

from draftwire_draft.text.chat.calls import JsonDepth
from draftwire_draft.text.chat.formats import types
from draftwire_draft.text.chat.formats.dialects import (
    GEMMA_QUOTE,
    Arguments,
    GemmaArguments,
    JsonArguments,
    PythonArguments,
    TaggedArguments,
)
from draftwire_draft.text.chat.formats.patterns import Pattern, loosely
from draftwire_draft.text.chat.schemas import Schema
from draftwire_draft.text.stop_strings import partial_match

# A longer run of text after an argument's opening tag is not its key.
_LONGEST_KEY = 256


class Reader(abc.ABC):
    """Reads the arguments of one call."""

    # Once they have ended, this is the text that was pushed and turned out to follow them.
    rest: str | None = None

    @abc.abstractmethod
    def push(self, character: str) -> str:
        """Returns the JSON that this character adds."""


def _escaped(text: str) -> str:
    return types.quoted(text)[1:-1]


class _JsonReader(Reader):
    def __init__(self) -> None:
        self._depth: JsonDepth | None = None

    def push(self, character: str) -> str:
        if self._depth is None:
            if character.isspace():
                return ""
            if character != "{":
                self.rest = character
                return "{}"
            self._depth = JsonDepth()
        # Unbalanced arguments must not swallow the rest of the reply.
        if self._depth.is_broken_by(character):
            self.rest = character
            return ""
        if self._depth.push(character) == 0:
            self.rest = ""
        return character


class _KeyedReader(Reader):
    """The base of the readers that build the JSON object themselves, an argument at a time."""

    def __init__(self, parameters: Schema) -> None:
        self._parameters = parameters
        self._has_members = False

    def _separator(self) -> str:
        separator = ", " if self._has_members else "{"
        self._has_members = True
        return separator

    def _end(self, rest: str) -> str:
        self.rest = rest
        return "}" if self._has_members else "{}"


@functools.cache
def _key_pattern(syntax: TaggedArguments) -> Pattern:
    key = f"(?P<key>.{{1,{_LONGEST_KEY}}}?)"
    return regex.compile(loosely(syntax.before_key) + key + loosely(syntax.after_key))


class _TaggedReader(_KeyedReader):
    """An argument that can only be a string streams. Any other comes whole, when its type is known."""

    def __init__(self, syntax: TaggedArguments, parameters: Schema) -> None:
        super().__init__(parameters)
        self._syntax = syntax
        self._key_pattern = _key_pattern(syntax)
        self._held = ""
        # The types that the current value may have, or None between values.
        self._types: Set[str] | None = None
        self._value: list[str] = []
        self._is_value_empty = True

    def push(self, character: str) -> str:
        if self._types is not None:
            return self._in_value(character, self._types)
        self._held += character
        match = self._key_pattern.match(self._held, partial=True)
        if match is None:
            return self._end(self._held)
        if match.partial:
            return ""
        key = match["key"].strip()
        self._held = ""
        self._types = types.argument_types(self._parameters, key)
        self._value = []
        self._is_value_empty = True
        quote = '"' if self._types == {"string"} else ""
        return f"{self._separator()}{types.quoted(key)}: {quote}"

    def _in_value(self, character: str, allowed: Set[str]) -> str:
        closing = self._syntax.after_value
        padding = self._syntax.padding
        is_leading_padding = self._is_value_empty and character == padding
        self._is_value_empty = False
        if is_leading_padding:
            return ""
        self._held += character
        safe = self._held[: partial_match(self._held, closing)]
        if has_ended := self._held.endswith(closing):
            safe = self._held.removesuffix(closing)
            self._types = None
        safe = safe.removesuffix(padding)
        self._held = "" if has_ended else self._held[len(safe) :]
        if allowed == {"string"}:
            return _escaped(safe) + ('"' if has_ended else "")
        self._value.append(safe)
        return types.typed("".join(self._value), allowed) if has_ended else ""


class _PythonReader(_KeyedReader):
    """Each argument comes whole."""

    def __init__(self, parameters: Schema) -> None:
        super().__init__(parameters)
        self._argument: list[str] = []
        self._depth = 0
        self._quote = ""
        self._is_escaped = False

    def push(self, character: str) -> str:
        if self._is_escaped:
            self._is_escaped = False
        elif self._quote:
            self._is_escaped = character == "\\"
            self._quote = "" if character == self._quote else self._quote
        elif character in "\"'":
            self._quote = character
        elif self._depth == 0 and character == ",":
            return self._take_argument()
        elif self._depth == 0 and character in ")]":
            return self._take_argument() + self._end(character)
        else:
            self._depth += (character in "([{") - (character in ")]}")
        self._argument.append(character)
        return ""

    def _take_argument(self) -> str:
        argument = "".join(self._argument).strip()
        self._argument = []
        key, equals, text = argument.partition("=")
        if not equals:
            # A positional argument has no JSON, so the caller gets it as it was written.
            return argument and self._separator() + argument
        key = key.strip()
        value, as_json = types.parse_literal(text) or (text.strip(), "")
        if isinstance(value, str):
            # Some templates quote every value.
            allowed = types.argument_types(self._parameters, key)
            as_json = types.quoted(value) if "string" in allowed else types.typed(value, allowed)
        return f"{self._separator()}{types.quoted(key)}: {as_json}"


class _GemmaReader(Reader):
    def __init__(self) -> None:
        # A bare key or value so far, or in a string, what may be the start of its closing quote.
        self._held = ""
        self._in_string = False
        self._brackets: list[str] = []
        self._expects_key = False

    def push(self, character: str) -> str:
        if not self._brackets and character != "{":
            self.rest = None if character.isspace() else character
            return "" if character.isspace() else "{}"
        if self._in_string:
            return self._push_string(character)
        if character in "{}[]," or (character == ":" and self._expects_key):
            return self._take_bare() + self._punctuate(character)
        self._held += character
        if self._held.endswith(GEMMA_QUOTE):
            self._held = ""
            self._in_string = True
            return '"'
        return ""

    def _push_string(self, character: str) -> str:
        self._held += character
        if self._held.endswith(GEMMA_QUOTE):
            text = self._held.removesuffix(GEMMA_QUOTE)
            self._held = ""
            self._in_string = False
            return _escaped(text) + '"'
        safe = self._held[: partial_match(self._held, GEMMA_QUOTE)]
        self._held = self._held[len(safe) :]
        return _escaped(safe)

    def _take_bare(self) -> str:
        bare = self._held.strip()
        self._held = ""
        if not bare:
            return ""
        return types.quoted(bare) if self._expects_key else types.typed(bare, types.ALL_TYPES)

    def _punctuate(self, character: str) -> str:
        if character in "{[":
            self._brackets.append(character)
        elif character in "}]":
            self._brackets.pop()
        if not self._brackets:
            self.rest = ""
        self._expects_key = character in "{," and self._brackets[-1] == "{"
        return f"{character} " if character in ",:" else character


def reader_for(syntax: Arguments, parameters: Schema) -> Reader:
    """Returns a reader for one call of a tool whose schema is `parameters`."""
    match syntax:
        case JsonArguments():
            return _JsonReader()
        case TaggedArguments():
            return _TaggedReader(syntax, parameters)
        case GemmaArguments():
            return _GemmaReader()
        case PythonArguments():
            return _PythonReader(parameters)
