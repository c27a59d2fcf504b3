"""Guesses that the text repeats itself: what followed the current ending the last time it appeared."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

_KEY_LENGTHS = (6, 3, 2, 1)
LONGEST_MATCH = 16


class Match(NamedTuple):
    token_id: int
    length: int  # how many tokens before it agree


class Lookup:
    """Indexes a list of ids that its owner keeps appending to."""

    def __init__(self, token_ids: Sequence[int]) -> None:
        self._token_ids = token_ids
        self._indexed = 1
        self._follower: dict[tuple[int, ...], int] = {}  # n-gram -> the position after its last use

    def catch_up(self) -> None:
        ids = self._token_ids
        for position in range(self._indexed, len(ids)):
            for length in _KEY_LENGTHS:
                if length <= position:
                    self._follower[tuple(ids[position - length : position])] = position
        self._indexed = len(ids)

    def after(self, guessed: Sequence[int]) -> Match | None:
        """What may follow the ids and then `guessed`."""
        ids = self._token_ids
        ending = (*ids[-LONGEST_MATCH:], *guessed)[-LONGEST_MATCH:]
        for key_length in _KEY_LENGTHS:
            if position := self._follower.get(ending[-key_length:]):
                length, limit = 0, min(len(ending), position)
                while length < limit and ids[position - 1 - length] == ending[-1 - length]:
                    length += 1
                return Match(ids[position], length)
        return None
