"""Reads gpt-oss's Harmony format, in which a reply is several messages, each on a channel.

<|channel|>analysis<|message|>REASONING<|end|>
<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>
<|start|>assistant<|channel|>final<|message|>ANSWER<|return|>
"""

from __future__ import annotations

import re

from draftwire_draft.text.chat.formats.dialects import DIALECTS
from draftwire_draft.text.chat.reasoning import Thinking
from draftwire_draft.text.chat.tools import NAME_PATTERN, ToolFormat
from draftwire_draft.text.stop_strings import partial_match

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
# The model ends its turn with this after a call. Some checkpoints do not list it as an EOS.
CALL = "<|call|>"

_HEADER_BEGINNINGS = (START, CHANNEL, "to=")
# This leaves room for the longest name of a tool.
_LONGEST_HEADER = 512
_FUNCTION = re.compile(rf"to=functions\.({NAME_PATTERN})")


def thinking_after(prompt_ending: str) -> Thinking:
    """Returns MAYBE if the reply begins with a header, and NO if it continues an answer."""
    at_header = prompt_ending.endswith((f"{START}assistant", START, END))
    return Thinking.MAYBE if at_header else Thinking.NO


class HarmonySplitter:
    """Sorts streamed messages into reasoning and answer, as `ReasoningSplitter` does other text.

    `state` is MAYBE in a header. With `reads_calls`, a call goes to the answer in the one form that
    `DialectParser` knows. A message to any other recipient, such as the browser, counts as reasoning.
    """

    # The calls are messages of their own, so none can end a thought.
    unclosed_thought = ""

    def __init__(self, state: Thinking, reads_calls: bool) -> None:
        self.state = state
        self._reads_calls = reads_calls
        self._held = ""
        self._has_begun: set[Thinking] = set()
        self._pieces: dict[Thinking, list[str]] = {}

    def push(self, text: str) -> tuple[str, str]:
        """Returns the new reasoning, and the new text of the answer."""
        self._pieces = {Thinking.YES: [], Thinking.NO: []}
        self._held += text
        while self._read_header() if self.state == Thinking.MAYBE else self._read_body():
            pass
        return "".join(self._pieces[Thinking.YES]), "".join(self._pieces[Thinking.NO])

    def flush(self) -> tuple[str, str]:
        """Returns what was held back. Half a header is dropped."""
        held = self._held
        self._held = ""
        if self.state == Thinking.MAYBE:
            return "", "" if "<|" in held else held
        return (held, "") if self.state == Thinking.YES else ("", held)

    def _read_header(self) -> bool:
        """Returns whether a body has begun. Text that cannot be a header is taken for an answer."""
        header, marker, _ = self._held[:_LONGEST_HEADER].partition(MESSAGE)
        start = self._held[:_LONGEST_HEADER].lstrip()
        fits = any(start[: len(known)] == known[: len(start)] for known in _HEADER_BEGINNINGS)
        if fits and marker:
            self._held = self._held[len(header + marker) :]
            self._begin_body(header)
        elif not fits or len(self._held) >= _LONGEST_HEADER:
            self.state = Thinking.NO
        return self.state != Thinking.MAYBE

    def _begin_body(self, header: str) -> None:
        if self._reads_calls and (function := _FUNCTION.search(header)):
            self.state = Thinking.NO
            opening = DIALECTS[ToolFormat.HARMONY].opening
            self._pieces[self.state].append(opening + function[1] + MESSAGE)
            return
        is_reasoning = "to=" in header or f"{CHANNEL}analysis" in header
        self.state = Thinking.YES if is_reasoning else Thinking.NO
        if self.state in self._has_begun:
            self._pieces[self.state].append("\n")
        self._has_begun.add(self.state)

    def _read_body(self) -> bool:
        """Returns whether the message has ended."""
        body, marker, rest = self._held.partition(END)
        if not marker:
            body = body[: partial_match(body, END)]
            rest = self._held[len(body) :]
        self._pieces[self.state].append(body)
        self._held = rest
        if marker:
            self.state = Thinking.MAYBE
        return bool(marker)
