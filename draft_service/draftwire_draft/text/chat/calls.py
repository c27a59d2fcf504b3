"""Finds tool calls in the formats of Hermes and Llama 3 in a reply as it streams."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Collection, Set
from typing import NamedTuple

from draftwire.errors import InvalidFieldError
from draftwire.v1.generation_pb2 import ToolCall
from draftwire_draft.text.chat.reasoning import MAX_HELD_SPACE, without_trailing
from draftwire_draft.text.chat.tools import (
    CALL_CLOSE,
    CALL_OPEN,
    MAX_TOOLS,
    ToolFormat,
    untagged_call_pattern,
)
from draftwire_draft.text.json_input import parse_object
from draftwire_draft.text.stop_strings import partial_match

# A call up to and including the brace that opens its arguments.
_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
# The call's object is at depth 1, and its arguments are at depth 2.
_CALL_DEPTH = 1
_ARGUMENTS_DEPTH = 2
# Text without these characters cannot change where in a JSON value a reader is.
_JSON_SYNTAX = frozenset('{}[]"\\<')
# This bounds the opening tag and the whitespace on either side of it.
_MAX_HELD = 4 * MAX_HELD_SPACE
# Without tags, an object with any other key describes a tool, and does not call it.
_CALL_KEYS = {"type", "name", "arguments", "parameters"}


class JsonDepth:
    """Tracks how deep inside JSON's brackets a stream of characters is."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped = False
        self._previous = ""

    def is_broken_by(self, character: str) -> bool:
        """Returns whether `character` opens a tag. JSON has "<" only in strings, which have no newline."""
        return character == "<" and (not self._in_string or self._previous == "\n")

    def skip(self, text: str) -> None:
        """Reads a text that has none of JSON's syntax."""
        self._previous = text[-1]
        self._escaped = False

    def push(self, character: str) -> int:
        """Returns the depth after `character`."""
        self._previous = character
        if self._escaped:
            self._escaped = False
        elif self._in_string:
            self._escaped = character == "\\"
            self._in_string = character != '"'
        elif character == '"':
            self._in_string = True
        elif character in "{[":
            self._depth += 1
        elif character in "}]":
            self._depth -= 1
        return self._depth


class CallIds:
    """Gives a reply's calls ids that depend only on `seed`, so that a resumed reply has the same."""

    def __init__(self, seed: bytes) -> None:
        self._digest = hashlib.sha256(seed)

    def of(self, index: int) -> str:
        hasher = self._digest.copy()
        hasher.update(str(index).encode())
        return f"call_{hasher.hexdigest()[:24]}"


class _Call(NamedTuple):
    name: str
    arguments: str
    keys: Set[str]


def _parse_call(text: str) -> _Call | None:
    """Returns the call in a JSON object, or None if the text is not an object with a name."""
    try:
        fields = parse_object("call", text)
    except InvalidFieldError:
        return None
    name = fields.get("name")
    arguments = fields.get("arguments") or fields.get("parameters") or {}
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return _Call(name, arguments, fields.keys()) if name and isinstance(name, str) else None


class CallParser:
    """Separates a reply's tool calls from its text.

    It is a state machine that reads one character at a time, so how the text was cut into tokens
    makes no difference. Each state is a method, and a call passes through them in this order:

        _in_text        up to the opening tag
        _before_object  up to the call's opening brace
        _in_head        up to the opening brace of the arguments
        _in_arguments   up to their closing brace
        _in_tail        up to the call's closing brace
        _after_call     up to the end of the closing tag

    A format without tags has no first and last state. A call that gives its name first streams its
    arguments, and any other comes whole at its end. What turns out not to be a call becomes text.

    `is_restricted` means that a grammar binds the reply.
    """

    def __init__(
        self,
        tool_format: ToolFormat,
        names: Collection[str],
        id_seed: bytes,
        is_restricted: bool = False,
    ) -> None:
        self._is_tagged = tool_format == ToolFormat.HERMES
        self._names = names
        self._ids = CallIds(id_seed)
        self._is_restricted = is_restricted
        self.count = 0
        self._state: Callable[[str], None] = (
            self._in_text if self._is_tagged else self._before_object
        )
        # What may belong to a call: the text before the object, and the object so far.
        self._held = ""
        self._object: list[str] = []
        self._depth = JsonDepth()
        self._may_stream = True
        # What the current `push` will return.
        self._text: list[str] = []
        self._deltas: list[ToolCall] = []

    @property
    def in_call(self) -> bool:
        """Whether the reply is surely inside a call. An object without a tag may be an answer."""
        if self._state in (self._before_object, self._in_head):
            return self._is_tagged
        return self._state in (self._in_arguments, self._in_tail)

    @property
    def in_arguments(self) -> bool:
        """Whether the last call's arguments have begun and not ended."""
        return self._state == self._in_arguments

    def only_extends_arguments(self, text: str) -> bool:
        """Returns whether all of `text` would surely go into the arguments of the current call."""
        return self.in_arguments and _JSON_SYNTAX.isdisjoint(text)

    def calls_ending(self, thought: str) -> str:
        """Returns the whole calls of known tools with which a thought ends, for `push` to read.

        A model sometimes makes its calls and ends its turn, and forgets to close its reasoning.
        """
        found: list[str] = []
        # A grammar has checked only the last call.
        most_calls = 1 if self._is_restricted else MAX_TOOLS
        end = len(thought)
        start = end
        # The tag can also be inside an argument, so each one is tried, from the last.
        for _ in range(MAX_TOOLS if self._is_tagged else 0):
            start = thought.rfind(CALL_OPEN, 0, start)
            if start < 0 or len(found) == most_calls:
                break
            inside = thought[start + len(CALL_OPEN) : end].strip().removesuffix(CALL_CLOSE)
            call = _parse_call(inside)
            if call and call.name in self._names:
                found.insert(0, f"{CALL_OPEN}{inside}{CALL_CLOSE}")
                end = start
        return "".join(found)

    def push(self, text: str) -> tuple[str, list[ToolCall]]:
        """Returns the new text that is not part of a call, and the new pieces of calls."""
        self._text = []
        self._deltas = []
        # Most text completes no tag, and need not be read character by character.
        if self._state == self._in_text and CALL_OPEN not in self._held + text:
            self._in_text(text)
        elif text and self.only_extends_arguments(text):
            self._depth.skip(text)
            self._deltas.append(ToolCall(index=self.count - 1, arguments=text))
        else:
            for character in text:
                self._state(character)
        return "".join(self._text), self._deltas

    def flush(self) -> str:
        """Returns what was held back, unless it only trails the last call."""
        rest = self._take_held()
        is_trailing = self._state == self._after_call or (self.count and rest.isspace())
        return "" if is_trailing else rest

    def _take_held(self) -> str:
        held = self._held + "".join(self._object)
        self._held = ""
        self._object = []
        return held

    def _release_as_text(self) -> None:
        self._text.append(self._take_held())
        self._state = self._in_text if self._is_tagged else self._in_final_text

    def _in_final_text(self, character: str) -> None:
        """Passes text through. Without tags, no call can follow text."""
        self._text.append(character)

    def _in_text(self, text: str) -> None:
        """Takes one character, or any text that cannot open a call."""
        self._held += text
        if self._held.endswith(CALL_OPEN):
            self._state = self._before_object
            return
        safe = without_trailing(self._held[: partial_match(self._held, CALL_OPEN)])
        self._text.append(safe)
        self._held = self._held[len(safe) :]

    def _before_object(self, character: str) -> None:
        is_separator = character.isspace() or (character == ";" and self.count)
        if is_separator and len(self._held) < _MAX_HELD:
            self._held += character
            return
        if character == "{":
            self._state = self._in_head
            self._depth = JsonDepth()
            self._may_stream = True
        else:
            self._release_as_text()
        self._state(character)

    def _in_head(self, character: str) -> None:
        self._object.append(character)
        depth = self._depth.push(character)
        if depth == 0:
            self._parse_whole_call("".join(self._object))
        elif depth == _ARGUMENTS_DEPTH and character == "{" and self._may_stream:
            self._may_stream = False
            head = _HEAD.fullmatch("".join(self._object))
            if head and self._begin_call(head[1], "{"):
                self._state = self._in_arguments

    def _parse_whole_call(self, text: str) -> None:
        call = _parse_call(text)
        is_call = call and (self._is_tagged or self._is_untagged_call(call, text))
        if call and is_call and self._begin_call(call.name, call.arguments):
            self._end_call()
        else:
            self._release_as_text()

    def _is_untagged_call(self, call: _Call, text: str) -> bool:
        return (
            call.name in self._names
            and call.keys <= _CALL_KEYS
            and call.arguments.startswith("{")
            and bool(re.match(untagged_call_pattern([call.name]), text))
        )

    def _begin_call(self, name: str, arguments: str) -> bool:
        """Emits a call's first piece, or returns False if this is not a call.

        Without tags, only a known name tells a call from an answer in JSON.
        """
        if not (self._is_tagged or name in self._names):
            return False
        self._deltas.append(
            ToolCall(index=self.count, id=self._ids.of(self.count), name=name, arguments=arguments)
        )
        self.count += 1
        self._held = ""
        self._object = []
        return True

    def _in_arguments(self, character: str) -> None:
        # Unbalanced arguments must not swallow the rest of the reply.
        if self._is_tagged and self._depth.is_broken_by(character):
            self._in_tail(character)
            return
        if not self._deltas:
            self._deltas.append(ToolCall(index=self.count - 1))
        self._deltas[-1].arguments += character
        if self._depth.push(character) == _CALL_DEPTH:
            self._state = self._in_tail

    def _in_tail(self, character: str) -> None:
        # A model that forgets the last brace has still made its call.
        if character == "<" and self._is_tagged:
            self._end_call()
            self._state(character)
        elif self._depth.push(character) == 0:
            self._end_call()

    def _end_call(self) -> None:
        self._state = self._after_call if self._is_tagged else self._before_object

    def _after_call(self, character: str) -> None:
        held = (self._held + character).lstrip()
        if held != CALL_CLOSE and CALL_CLOSE.startswith(held):
            self._held = held
            return
        self._held = ""
        self._state = self._in_text
        for following in held.removeprefix(CALL_CLOSE):
            self._state(following)
