"""Splits a reply into its reasoning and its answer. How the text was cut up makes no difference."""

from __future__ import annotations

import enum

from draftwire_draft.text.detokenizer import partial_match

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


class Thinking(enum.Enum):
    MAYBE = enum.auto()  # the model may begin with THINK_OPEN
    YES = enum.auto()
    NO = enum.auto()

    @classmethod
    def after(cls, prompt_ending: str) -> Thinking:
        """A template may have opened the reasoning already, or opened and closed it."""
        ending = prompt_ending.rstrip()
        if ending.endswith(THINK_OPEN):
            return cls.YES
        return cls.NO if ending.endswith(THINK_CLOSE) else cls.MAYBE


class ReasoningSplitter:
    """The newlines around the markers belong to neither part."""

    def __init__(self, state: Thinking) -> None:
        self.state, self._held = state, ""
        self._after_marker = state == Thinking.YES

    def _trimmed(self, text: str) -> str:
        if self._after_marker:
            text = text.lstrip("\n")
            self._after_marker = not text
        return text

    def push(self, text: str) -> tuple[str, str]:
        """Returns new reasoning, and new text of the answer."""
        text, self._held, reasoning = self._held + text, "", ""
        if self.state == Thinking.MAYBE:
            start = text.lstrip("\n")
            if start.startswith(THINK_OPEN):
                self.state, self._after_marker = Thinking.YES, True
                text = start.removeprefix(THINK_OPEN)
            elif THINK_OPEN.startswith(start):
                self._held = text
                return "", ""
            else:
                self.state = Thinking.NO
        if self.state == Thinking.YES:
            thought, marker, text = self._trimmed(text).partition(THINK_CLOSE)
            if not marker:
                reasoning = thought[: partial_match(thought, THINK_CLOSE)].rstrip("\n")
                self._held = thought[len(reasoning) :]
                return reasoning, ""
            reasoning, self.state, self._after_marker = thought.rstrip("\n"), Thinking.NO, True
        return reasoning, self._trimmed(text)

    def flush(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return (held, "") if self.state == Thinking.YES else ("", held)
