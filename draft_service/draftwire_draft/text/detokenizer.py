"""Turns ids into text one token at a time, so the result never depends on how passes grouped them."""

from __future__ import annotations

from collections.abc import Sequence

from tokenizers import Tokenizer

_REPLACEMENT = "\ufffd"
_LONGEST_PARTIAL = 3  # an unfinished character decodes to at most this many replacements
_MAX_PENDING = 16


class Detokenizer:
    """Forward-only: text that was returned never changes, and an unfinished character is held back."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # SentencePiece drops the space at the start of a text, so ids are decoded behind a letter.
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(tokenizer.decode(self._anchor))
        self._pending: list[int] = []
        self._returned = 0  # characters of the pending ids' text

    def _decode(self) -> str:
        text: str = self._tokenizer.decode(self._anchor + self._pending, skip_special_tokens=True)
        return text[self._anchor_length :]

    def push(self, token_id: int) -> str:
        self._pending.append(token_id)
        text = self._decode()
        held = min(len(text) - len(text.rstrip(_REPLACEMENT)), _LONGEST_PARTIAL)
        new = text[self._returned : len(text) - held]
        self._returned += len(new)
        if not held:
            self._pending, self._returned = [], 0
        elif (
            len(self._pending) > _MAX_PENDING
        ):  # a long run of invalid bytes must not cost its square
            unreturned = len(text) - self._returned
            del self._pending[: _MAX_PENDING // 2]
            self._returned = max(0, len(self._decode()) - unreturned)
        return new

    def flush(self) -> str:
        """What was held back, now that nothing will complete it."""
        rest = self._decode()[self._returned :]
        self._pending, self._returned = [], 0
        return rest


class StopMatcher:
    """Finds stop strings in a stream of text, and holds back what could be the start of one."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings = stop_strings
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str, may_stop: bool = True) -> str:
        """Returns the text that is now safe to show: on a match, all that comes before it."""
        seen, window = len(self._held), self._held + text
        matches = [
            (start, len(stop), stop)
            for stop in (self._stop_strings if may_stop else ())
            if (start := window.find(stop, max(0, seen - len(stop) + 1))) >= 0
        ]
        if matches:
            safe, _, self.matched = min(matches)
            self._held = ""
        else:
            safe = min(
                (partial_match(window, stop) for stop in self._stop_strings), default=len(window)
            )
            self._held = window[safe:]
        return window[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` begins."""
    start = max(0, len(text) - len(stop) + 1)
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return start
        start += 1
    return len(text)
