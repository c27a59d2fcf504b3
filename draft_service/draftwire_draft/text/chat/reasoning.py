"""Splits a reply into its reasoning and its answer. How the text was cut up makes no difference."""

from __future__ import annotations

import enum

from draftwire_draft.text.stop_strings import partial_match

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"


class Thinking(enum.Enum):
    """Whether the model is writing its reasoning. MAYBE means that it may yet open it."""

    MAYBE = enum.auto()
    YES = enum.auto()
    NO = enum.auto()

    @classmethod
    def after(cls, prompt_ending: str) -> Thinking:
        """Returns the state after a prompt, whose template may have opened or closed the reasoning."""
        ending = prompt_ending.rstrip()
        if ending.endswith(THINK_OPEN):
            return cls.YES
        return cls.NO if ending.endswith(THINK_CLOSE) else cls.MAYBE


class ReasoningSplitter:
    """Sorts streamed text into reasoning and answer. Newlines around the markers go to neither."""

    def __init__(self, state: Thinking) -> None:
        self.state = state
        # Text that may be the start of a marker, or the newlines before one.
        self._held = ""
        self._after_marker = state == Thinking.YES

    def push(self, text: str) -> tuple[str, str]:
        """Returns the new reasoning, and the new text of the answer."""
        text = self._held + text
        self._held = ""
        reasoning = ""
        if self.state == Thinking.MAYBE:
            start = text.lstrip("\n")
            if start.startswith(THINK_OPEN):
                self._pass_marker(Thinking.YES)
                text = start.removeprefix(THINK_OPEN)
            elif THINK_OPEN.startswith(start):
                self._held = text
                return "", ""
            else:
                self.state = Thinking.NO
        if self.state == Thinking.YES:
            thought, marker, text = self._skip_newlines(text).partition(THINK_CLOSE)
            if not marker:
                reasoning = thought[: partial_match(thought, THINK_CLOSE)].rstrip("\n")
                self._held = thought[len(reasoning) :]
                return reasoning, ""
            reasoning = thought.rstrip("\n")
            self._pass_marker(Thinking.NO)
        return reasoning, self._skip_newlines(text)

    def flush(self) -> tuple[str, str]:
        """Returns what was held back, as reasoning or as answer."""
        held = self._held
        self._held = ""
        return (held, "") if self.state == Thinking.YES else ("", held)

    def _pass_marker(self, state: Thinking) -> None:
        self.state = state
        self._after_marker = True

    def _skip_newlines(self, text: str) -> str:
        """Drops the newlines that directly follow a marker."""
        if self._after_marker:
            text = text.lstrip("\n")
            self._after_marker = not text
        return text
