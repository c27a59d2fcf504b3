"""Finds the tool calls of a dialect in a reply as it streams."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping

from draftwire.v1.generation_pb2 import ToolCall
from draftwire_draft.text.chat.calls import CallIds, CallParser
from draftwire_draft.text.chat.formats.dialects import DIALECTS, Dialect
from draftwire_draft.text.chat.formats.patterns import Pattern, patterns_of
from draftwire_draft.text.chat.formats.readers import Reader, reader_for
from draftwire_draft.text.chat.reasoning import MAX_HELD_SPACE, without_trailing
from draftwire_draft.text.chat.schemas import Schema
from draftwire_draft.text.chat.tools import CALL_CLOSE, CALL_OPEN, ToolFormat
from draftwire_draft.text.stop_strings import partial_match

# The calls that end a thought are sought past this many openings that begin none. Each costs a parse.
_MAX_FALSE_OPENINGS = 4


class DialectParser:
    """Separates a reply's tool calls from its text, and gives their arguments as JSON.

    It is a state machine that reads one character at a time, so how the text was cut into tokens
    makes no difference. Each state is a method, and a call passes through them in this order:

        _in_text          up to the dialect's opening
        _after_opening    up to the first call's arguments
        _in_arguments     up to their end
        _after_arguments  up to the call's end
        _after_call       up to the next call's arguments, or to the dialect's closing

    What turns out not to be a call becomes text. `parameters` has each tool's schema, by name, and
    `is_restricted` means that a grammar binds the reply.
    """

    def __init__(
        self,
        dialect: Dialect,
        parameters: Mapping[str, Schema],
        id_seed: bytes,
        is_restricted: bool = False,
    ) -> None:
        self.count = 0
        self._dialect = dialect
        self._patterns = patterns_of(dialect)
        self._parameters = parameters
        self._ids = CallIds(id_seed)
        self._is_restricted = is_restricted
        self._state: Callable[[str], None] = self._in_text
        self._reader: Reader | None = None
        # The opening with the whitespace before it, and what the current state has not yet matched.
        self._opening = ""
        self._held = ""
        self._unread: deque[str] = deque()
        # What the current `push` will return, and the arguments that it has not yet put in a piece.
        self._text: list[str] = []
        self._deltas: list[ToolCall] = []
        self._arguments: list[str] = []

    @property
    def in_call(self) -> bool:
        """Whether the reply is surely inside a call, or between two."""
        if self._state == self._after_opening:
            return not self._dialect.is_whole_reply
        if self._state == self._after_call:
            return bool(self._dialect.closing or self._held.strip())
        return self._state in (self._in_arguments, self._after_arguments)

    @property
    def in_arguments(self) -> bool:
        """Whether the last call's arguments have begun and not ended."""
        return self._state == self._in_arguments

    def only_extends_arguments(self, text: str) -> bool:
        """Returns False, since any character may be the one that ends them."""
        return False

    def calls_ending(self, thought: str) -> str:
        """Returns the whole calls of known tools with which a thought ends, for `push` to read.

        A model sometimes makes its calls and ends its turn, and forgets to close its reasoning.
        """
        # A grammar has checked nothing inside the reasoning.
        if self._is_restricted or self._dialect.is_whole_reply:
            return ""
        start = end = len(thought)
        false_openings = 0
        while false_openings < _MAX_FALSE_OPENINGS:
            start = thought.rfind(self._dialect.opening, 0, start)
            if start < 0:
                break
            if self._is_only_calls(thought[start:end]):
                end = start
            else:
                false_openings += 1
        return thought[end:]

    def _is_only_calls(self, text: str) -> bool:
        trial = DialectParser(self._dialect, self._parameters, b"")
        shown, deltas = trial.push(text)
        names = {delta.name for delta in deltas if delta.name}
        is_whole = not (trial.in_arguments or (shown + trial.flush()).strip())
        return is_whole and bool(names) and names <= self._parameters.keys()

    def push(self, text: str) -> tuple[str, list[ToolCall]]:
        """Returns the new text that is not part of a call, and the new pieces of calls."""
        self._text = []
        self._deltas = []
        # Most text completes no opening, and need not be read character by character.
        is_only_text = (
            self._state == self._in_text and self._dialect.opening not in self._held + text
        )
        if is_only_text or self._state == self._in_final_text:
            self._state(text)
        else:
            self._unread.extend(text)
            while self._unread:
                self._state(self._unread.popleft())
            self._emit_arguments()
        return "".join(self._text), self._deltas

    def flush(self) -> str:
        """Returns what was held back, unless it only trails the last call."""
        rest = self._opening + self._held
        self._opening = self._held = ""
        is_trailing = self._state == self._after_arguments or (self.count and rest.isspace())
        return "" if is_trailing else rest

    def _read_again(self, text: str, state: Callable[[str], None]) -> None:
        self._held = ""
        self._state = state
        self._unread.extendleft(reversed(text))

    def _leave_calls(self, text: str) -> None:
        self._read_again(
            text, self._in_final_text if self._dialect.is_whole_reply else self._in_text
        )

    def _in_final_text(self, text: str) -> None:
        """Passes text through, where no call can follow it."""
        self._text.append(text)

    def _in_text(self, text: str) -> None:
        """Takes one character, or any text that cannot complete the opening."""
        opening = self._dialect.opening
        self._held += text
        before = self._held.removesuffix(opening)
        if self._dialect.is_whole_reply and (before.strip() or len(before) > MAX_HELD_SPACE):
            self._text.append(self._held)
            self._leave_calls("")
        elif self._held.endswith(opening):
            self._opening = self._held
            self._read_again("", self._after_opening)
        else:
            safe = without_trailing(self._held[: partial_match(self._held, opening)])
            self._text.append(safe)
            self._held = self._held[len(safe) :]

    def _after_opening(self, character: str) -> None:
        if not self._follow(self._patterns.after_opening, character):
            self._text.append(self._opening)
            self._opening = ""
            self._leave_calls(self._held)

    def _after_call(self, character: str) -> None:
        if not self._follow(self._patterns.after_call, character):
            self._leave_calls(self._held)

    def _follow(self, pattern: Pattern, character: str) -> bool:
        """Reads toward a call's arguments or the closing. Returns False if neither can come."""
        self._held += character
        match = pattern.match(self._held, partial=True)
        if match is None or match.partial:
            return match is not None
        name = match["name"]
        following = self._held[match.end() :]
        if name is None:
            self._read_again(following, self._in_text)
        elif self._dialect.is_whole_reply and self._opening and name not in self._parameters:
            return False
        else:
            self._begin_call(name)
            self._read_again(following, self._in_arguments)
        return True

    def _begin_call(self, name: str) -> None:
        self._emit_arguments()
        self._deltas.append(ToolCall(index=self.count, id=self._ids.of(self.count), name=name))
        self._reader = reader_for(self._dialect.arguments, self._parameters.get(name, {}))
        self._opening = ""
        self.count += 1

    def _emit_arguments(self) -> None:
        if arguments := "".join(self._arguments):
            if not self._deltas:
                self._deltas.append(ToolCall(index=self.count - 1))
            self._deltas[-1].arguments += arguments
        self._arguments = []

    def _in_arguments(self, character: str) -> None:
        assert self._reader
        self._arguments.append(self._reader.push(character))
        if self._reader.rest is not None:
            has_ending = any(self._dialect.after_arguments)
            self._read_again(
                self._reader.rest, self._after_arguments if has_ending else self._after_call
            )

    def _after_arguments(self, character: str) -> None:
        self._held += character
        match = self._patterns.after_arguments.match(self._held, partial=True)
        # A model that leaves out the call's ending has still made its call.
        if match is None or not match.partial:
            self._read_again("" if match else self._held, self._after_call)


AnyCallParser = CallParser | DialectParser


def call_parser(
    tool_format: ToolFormat,
    parameters: Mapping[str, Schema],
    id_seed: bytes,
    is_restricted: bool = False,
) -> AnyCallParser:
    """Returns the parser of a format. `parameters` has each callable tool's schema, by name."""
    if tool_format in DIALECTS:
        return DialectParser(DIALECTS[tool_format], parameters, id_seed, is_restricted)
    return CallParser(tool_format, parameters.keys(), id_seed, is_restricted)


def call_markers(tool_format: ToolFormat) -> tuple[str, ...]:
    """Returns the texts that a format's parser must see, even if they are special tokens."""
    return DIALECTS[tool_format].markers if tool_format in DIALECTS else (CALL_OPEN, CALL_CLOSE)
