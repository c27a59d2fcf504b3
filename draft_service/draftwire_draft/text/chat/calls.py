"""Finds tool calls in a reply as it streams. It reads one character at a time, so how the text was
cut up makes no difference. What turns out not to be a call is given back as text.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Collection

from draftwire.v1.generation_pb2 import ToolCall
from draftwire_draft.text.chat.tools import CALL_CLOSE, CALL_OPEN, ToolFormat
from draftwire_draft.text.detokenizer import partial_match

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


class _Depth:
    """How deep inside JSON's brackets the text is."""

    def __init__(self) -> None:
        self.value, self._in_string, self._escaped, self._last = 0, False, False, ""

    def is_broken_by(self, character: str) -> bool:
        """JSON has "<" only in strings, and no newline in those."""
        return character == "<" and (not self._in_string or self._last == "\n")

    def push(self, character: str) -> int:
        self._last = character
        if self._escaped:
            self._escaped = False
        elif self._in_string:
            self._escaped, self._in_string = character == "\\", character != '"'
        else:
            self._in_string = character == '"'
            self.value += (character in "{[") - (character in "}]")
        return self.value


class CallParser:
    """A call that gives its name first streams its arguments. Any other comes whole, at its end."""

    def __init__(self, form: ToolFormat, names: Collection[str], id_seed: bytes) -> None:
        self._is_tagged, self._names, self._id_seed = form == ToolFormat.HERMES, names, id_seed
        self.count = 0
        self._state: Callable[[str], None] = (
            self._in_text if self._is_tagged else self._before_object
        )
        self._held = ""  # what is text after all, unless a call comes of it
        self._object, self._depth = list[str](), _Depth()
        self._text, self._deltas = list[str](), list[ToolCall]()

    @property
    def in_call(self) -> bool:
        if self._state in (self._before_object, self._in_head):
            return self._is_tagged  # without a tag, it may be a reply in JSON
        return self._state in (self._in_arguments, self._in_tail)

    def push(self, text: str) -> tuple[str, list[ToolCall]]:
        for character in text:
            self._state(character)
        given, self._text, self._deltas = ("".join(self._text), self._deltas), [], []
        return given

    def flush(self) -> str:
        rest = self._held + "".join(self._object)
        is_trailing = self._state == self._after_call or (self.count and rest.isspace())
        self._held, self._object = "", []
        return "" if is_trailing else rest

    def _give_back(self) -> None:
        self._text += [self._held, *self._object]
        self._held, self._object = "", []
        self._state = self._in_text if self._is_tagged else lambda own: self._text.append(own)

    def _in_text(self, character: str) -> None:
        self._held += character
        if self._held.endswith(CALL_OPEN):
            self._state = self._before_object
            return
        safe = self._held[: partial_match(self._held, CALL_OPEN)].rstrip()
        self._text.append(safe)
        self._held = self._held[len(safe) :]

    def _before_object(self, character: str) -> None:
        if character.isspace() or (character == ";" and self.count):
            self._held += character
            return
        if character == "{":
            self._state, self._depth = self._in_head, _Depth()
        else:
            self._give_back()
        self._state(character)

    def _in_head(self, character: str) -> None:
        self._object.append(character)
        depth = self._depth.push(character)
        if depth == 0:
            self._take_whole("".join(self._object))
        elif (depth, character) == (2, "{"):
            head = _HEAD.fullmatch("".join(self._object))
            if head and self._begin(head[1], "{"):
                self._state = self._in_arguments

    def _take_whole(self, text: str) -> None:
        try:
            call = json.loads(text)
            arguments = call.get("arguments") or call.get("parameters") or {}
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            is_call = isinstance(call.get("name"), str) and self._begin(call["name"], arguments)
        except (RecursionError, ValueError):
            is_call = False
        if is_call:
            self._end_call()
        else:
            self._give_back()

    def _begin(self, name: str, arguments: str) -> bool:
        """Without tags, only a known name tells a call from a reply in JSON."""
        if not (self._is_tagged or name in self._names):
            return False
        digest = hashlib.sha256(self._id_seed + str(self.count).encode()).hexdigest()
        self._deltas.append(
            ToolCall(index=self.count, id=f"call_{digest[:24]}", name=name, arguments=arguments)
        )
        self.count += 1
        self._held, self._object = "", []
        return True

    def _in_arguments(self, character: str) -> None:
        if self._is_tagged and self._depth.is_broken_by(character):
            self._in_tail(character)  # unbalanced arguments must not swallow the rest of the reply
            return
        if not self._deltas:
            self._deltas.append(ToolCall(index=self.count - 1))
        self._deltas[-1].arguments += character
        if self._depth.push(character) == 1:
            self._state = self._in_tail

    def _in_tail(self, character: str) -> None:
        """A model that forgets the last brace has still made its call."""
        if character == "<" and self._is_tagged:
            self._end_call()
            self._state(character)
        elif self._depth.push(character) == 0:
            self._end_call()

    def _end_call(self) -> None:
        self._state = self._after_call if self._is_tagged else self._before_object

    def _after_call(self, character: str) -> None:
        held, self._held = (self._held + character).lstrip(), ""
        if held != CALL_CLOSE and CALL_CLOSE.startswith(held):
            self._held = held
            return
        self._state = self._in_text
        for own in held.removeprefix(CALL_CLOSE):
            self._state(own)
