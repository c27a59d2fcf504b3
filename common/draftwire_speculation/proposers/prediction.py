"""Guesses from a text that the caller expects, and finds its place again after an edit."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from draftwire_speculation.proposers.lookup import LONGEST_MATCH, Match

_FIRST_TRUST = 4  # before any output, as if so many tokens had matched
_PLACES_TRIED = 64


class _Place(NamedTuple):
    next: int  # an index into the prediction
    matched: int  # how many tokens before it agree; 0 while the output is new text


class Prediction:
    """Follows a list of ids that its owner keeps appending to."""

    def __init__(
        self, predicted: Sequence[int], token_ids: Sequence[int], prompt_length: int
    ) -> None:
        self._predicted, self._token_ids, self._followed = predicted, token_ids, prompt_length
        self._place, self._anchor = _Place(0, _FIRST_TRUST), 0
        self._after: dict[int, list[int]] = defaultdict(list)  # token -> the indices that follow it
        for index, token in enumerate(predicted, start=1):
            self._after[token].append(index)

    def catch_up(self) -> None:
        for end in range(self._followed + 1, len(self._token_ids) + 1):
            self._place = self._step(
                self._place, self._token_ids[max(0, end - LONGEST_MATCH) : end]
            )
            if self._place.matched > _FIRST_TRUST:  # a short match inside new text is only chance
                self._anchor = self._place.next
        self._followed = len(self._token_ids)

    def after(self, guessed: Sequence[int]) -> Match | None:
        place, ending = self._place, list(self._token_ids[-LONGEST_MATCH:])
        for token in guessed:
            ending.append(token)
            place = self._step(place, ending)
        if place.matched and place.next < len(self._predicted):
            return Match(self._predicted[place.next], min(place.matched, LONGEST_MATCH))
        return None

    def _step(self, place: _Place, ending: Sequence[int]) -> _Place:
        """On a miss: the longest match, and of equals the first that is not behind the last sure place."""
        predicted, token = self._predicted, ending[-1]
        if place.matched and place.next < len(predicted) and predicted[place.next] == token:
            return _Place(place.next + 1, place.matched + 1)
        places = self._after.get(token, [])
        ahead = bisect.bisect_left(places, self._anchor)
        nearby = (
            places[ahead : ahead + _PLACES_TRIED]
            + places[max(0, ahead - _PLACES_TRIED) : ahead][::-1]
        )
        best = _Place(0, 0)
        for index in nearby:
            length, limit = 1, min(index, len(ending), LONGEST_MATCH)
            while length < limit and predicted[index - 1 - length] == ending[-1 - length]:
                length += 1
            if length > best.matched:
                best = _Place(index, length)
        return best
