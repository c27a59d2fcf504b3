"""Splits a reply into its reasoning and its answer. How the text was cut up makes no difference."""

from __future__ import annotations

import enum
import re
from typing import NamedTuple

from draftwire_draft.text.stop_strings import partial_match

# Whitespace that may turn out to precede a marker is held back, up to this many characters.
MAX_HELD_SPACE = 64
_TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")


class Markers(NamedTuple):
    """The texts with which a model opens and closes its reasoning."""

    open: str
    close: str

    @property
    def tokens(self) -> list[str]:
        """The parts of the two that may be single tokens."""
        return _TAG.findall(self.open + self.close)


THINK = Markers("<think>", "</think>")
# By the names of --reasoning-format.
MARKERS_BY_NAME = {
    "think": THINK,
    "mistral": Markers("[THINK]", "[/THINK]"),
    "seed": Markers("<seed:think>", "</seed:think>"),
    "gemma4": Markers("<|channel>thought", "<channel|>"),
}
KNOWN_MARKERS = tuple(MARKERS_BY_NAME.values())
# Harmony has more than a thought and an answer, so `formats/harmony.py` reads it.
HARMONY = Markers("<|channel|>analysis<|message|>", "<|end|>")


def without_trailing(text: str, characters: str | None = None) -> str:
    """Returns `text.rstrip(characters)`, but strips no more than may be held back."""
    return text[: max(len(text.rstrip(characters)), len(text) - MAX_HELD_SPACE)]


class Thinking(enum.Enum):
    """Whether the model is writing its reasoning. MAYBE means that it may yet open it."""

    MAYBE = enum.auto()
    YES = enum.auto()
    NO = enum.auto()

    @classmethod
    def after(cls, prompt_ending: str, markers: Markers) -> Thinking:
        """Returns the state after a prompt, whose template may have opened or closed the reasoning."""
        ending = prompt_ending.rstrip()
        if ending.endswith(markers.open):
            return cls.YES
        return cls.NO if ending.endswith(markers.close) else cls.MAYBE


class ReasoningSplitter:
    """Sorts streamed text into reasoning and answer. Newlines around the markers go to neither.

    With `drops_first_space`, nor does the space that SentencePiece puts before a text's first word.
    """

    def __init__(
        self, state: Thinking, markers: Markers = THINK, drops_first_space: bool = False
    ) -> None:
        self.state = state
        self._markers = markers
        self._drops_space = drops_first_space
        self._thought: list[str] = []
        # Text that may be the start of a marker, or the newlines before one.
        self._held = ""
        self._after_marker = state == Thinking.YES

    @property
    def unclosed_thought(self) -> str:
        """All the reasoning so far, if the model has not closed it."""
        return "".join(self._thought)

    def push(self, text: str) -> tuple[str, str]:
        """Returns the new reasoning, and the new text of the answer."""
        if self._drops_space and text:
            self._drops_space = False
            text = text.removeprefix(" ")
        opening, closing = self._markers
        text = self._held + text
        self._held = ""
        reasoning = ""
        if self.state == Thinking.MAYBE:
            start = text[:MAX_HELD_SPACE].lstrip("\n") + text[MAX_HELD_SPACE:]
            if start.startswith(opening):
                self._pass_marker(Thinking.YES)
                text = start.removeprefix(opening)
            elif opening.startswith(start):
                self._held = text
                return "", ""
            else:
                self.state = Thinking.NO
        if self.state == Thinking.YES:
            thought, marker, text = self._skip_newlines(text).partition(closing)
            if not marker:
                reasoning = without_trailing(thought[: partial_match(thought, closing)], "\n")
                self._held = thought[len(reasoning) :]
                self._thought.append(reasoning)
                return reasoning, ""
            reasoning = without_trailing(thought, "\n")
            self._pass_marker(Thinking.NO)
        return reasoning, self._skip_newlines(text)

    def flush(self) -> tuple[str, str]:
        """Returns what was held back, as reasoning or as answer."""
        held = self._held
        self._held = ""
        if self.state != Thinking.YES:
            return "", held
        self._thought.append(held)
        return held, ""

    def _pass_marker(self, state: Thinking) -> None:
        self.state = state
        self._after_marker = True
        self._thought = []

    def _skip_newlines(self, text: str) -> str:
        """Drops the newlines that directly follow a marker."""
        if self._after_marker:
            text = text.lstrip("\n")
            self._after_marker = not text
        return text
