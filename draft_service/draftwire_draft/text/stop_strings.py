"""Finds stop strings in text that arrives in pieces."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence


class StopMatcher:
    """Finds stop strings in a stream of text, and holds back what could be the start of one.

    The work is linear in the text: a position that cannot start a stop string is never tried again.
    With `keeps_match`, the text ends after the stop string and not before it.
    """

    def __init__(self, stop_strings: Sequence[str], keeps_match: bool = False) -> None:
        self._keeps_match = keeps_match
        self._stop_strings = tuple(sorted(stop_strings))
        self._first_characters = {stop[0] for stop in stop_strings}
        self._last_characters = {stop[-1] for stop in stop_strings}
        self.held = ""
        self.matched: str | None = None

    def push(self, text: str, may_stop: bool = True) -> str:
        """Returns the text that is now safe to show. On a match, that is all the rest of it."""
        if not self.held and self._first_characters.isdisjoint(text):
            return text
        has_match = may_stop and self.is_completed_by(text)
        searched = len(self.held)
        text = self.held + text
        if has_match:
            start, self.matched = self._first_match(text, searched)
            self.held = ""
            return text[: start + len(self.matched)] if self._keeps_match else text[:start]
        safe = 0
        while safe < len(text) and not self._could_grow(text[safe:]):
            safe += 1
        self.held = text[safe:]
        return text[:safe]

    def is_completed_by(self, text: str) -> bool:
        """Returns whether a stop string would end within `text`, if that came next."""
        if self._last_characters.isdisjoint(text):
            return False
        whole = self.held + text
        new_ends = range(len(self.held) + 1, len(whole) + 1)
        return any(whole.endswith(self._stop_strings, 0, end) for end in new_ends)

    def flush(self) -> str:
        """Returns what was held back, now that nothing will complete it."""
        held = self.held
        self.held = ""
        return held

    def _could_grow(self, text: str) -> bool:
        """Returns whether a longer stop string starts with `text`. It would sort directly after it."""
        index = bisect_right(self._stop_strings, text)
        return index < len(self._stop_strings) and self._stop_strings[index].startswith(text)

    def _first_match(self, text: str, searched: int) -> tuple[int, str]:
        """Returns the earliest, then shortest, match that ends past the first `searched` characters."""
        matches = []
        for stop in self._stop_strings:
            start = text.find(stop, max(0, searched - len(stop) + 1))
            if start >= 0:
                matches.append((start, stop))
        # Of two strings that match at one place, the shorter is a prefix and so sorts first.
        return min(matches)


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
