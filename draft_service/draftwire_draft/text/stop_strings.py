"""Finds stop strings in text that arrives in pieces."""

from __future__ import annotations

from collections.abc import Sequence


class StopMatcher:
    """Finds stop strings in a stream of text, and holds back what could be the start of one."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings = stop_strings
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str, may_stop: bool = True) -> str:
        """Returns the text that is now safe to show. On a match, that is all that comes before it."""
        searched = len(self._held)
        text = self._held + text
        match = self._first_match(text, searched) if may_stop else None
        if match:
            start, self.matched = match
            self._held = ""
            return text[:start]
        safe = min((partial_match(text, stop) for stop in self._stop_strings), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Returns what was held back, now that nothing will complete it."""
        held = self._held
        self._held = ""
        return held

    def _first_match(self, text: str, searched: int) -> tuple[int, str] | None:
        """Returns the earliest, then shortest, match that ends past the first `searched` characters."""
        matches = []
        for stop in self._stop_strings:
            start = text.find(stop, max(0, searched - len(stop) + 1))
            if start >= 0:
                matches.append((start, stop))
        # Of two strings that match at one place, the shorter is a prefix and so sorts first.
        return min(matches, default=None)


def partial_match(text: str, stop: str) -> int:
    """Returns where the longest suffix of `text` that could grow into `stop` begins.

    If there is no such suffix, that is the length of `text`.
    """
    start = max(0, len(text) - len(stop) + 1)
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return start
        start += 1
    return len(text)
