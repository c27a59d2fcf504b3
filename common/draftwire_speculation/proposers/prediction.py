"""Predicted outputs: guesses from a text that the caller expects, such as a file under edit."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from draftwire_accept import InputBatch
from draftwire_accept.ragged import Ints
from draftwire_speculation.forest import Source
from draftwire_speculation.guess_trees import GuessTrees
from draftwire_speculation.proposer import ProposalContext
from draftwire_speculation.tree_kernels import LONGEST_MATCH

# Before any output, the prediction is trusted as if this many tokens had matched. A match must be
# longer than this to count as the output's place, since a short one in new text is only chance.
_TRUSTED_MATCH = 4
# After an edit, this many places are tried on each side of the last trusted one.
_PLACES_TRIED = 64


class Place(NamedTuple):
    """Where the output stands in the prediction."""

    next_index: int
    match_length: int  # how many tokens before it agree; 0 while the output is new text


class Prediction:
    """Follows one reply through its prediction, and finds its place again after an edit."""

    def __init__(self, token_ids: Sequence[int]) -> None:
        self.token_ids = token_ids
        self.num_followed = 0
        self._place = Place(0, _TRUSTED_MATCH)
        self._last_trusted_index = 0
        self._suffix: list[int] = []
        self._indices_after: dict[int, list[int]] = defaultdict(list)
        for index, token_id in enumerate(token_ids, start=1):
            self._indices_after[token_id].append(index)

    def follow(self, committed: Sequence[int]) -> None:
        for token_id in committed:
            self._suffix = [*self._suffix[-LONGEST_MATCH:], token_id]
            self._place = self._step(self._place, self._suffix)
            if self._place.match_length > _TRUSTED_MATCH:
                self._last_trusted_index = self._place.next_index
        self.num_followed += len(committed)

    def place_after(self, guessed: Sequence[int]) -> Place | None:
        """Returns where the output would stand after `guessed`, if the prediction goes on there."""
        place = self._place
        suffix = list(self._suffix)
        for token_id in guessed:
            suffix.append(token_id)
            place = self._step(place, suffix)
        return place if self._goes_on(place) else None

    def _goes_on(self, place: Place) -> bool:
        return place.match_length > 0 and place.next_index < len(self.token_ids)

    def _step(self, place: Place, suffix: Sequence[int]) -> Place:
        if self._goes_on(place) and self.token_ids[place.next_index] == suffix[-1]:
            return Place(place.next_index + 1, place.match_length + 1)
        return self._search(suffix)

    def _search(self, suffix: Sequence[int]) -> Place:
        """Finds the longest match. Of equals, it takes the first at or after the last trusted place."""
        indices = self._indices_after.get(suffix[-1], [])
        split = bisect.bisect_left(indices, self._last_trusted_index)
        ahead = indices[split : split + _PLACES_TRIED]
        behind = indices[max(0, split - _PLACES_TRIED) : split]
        best = Place(0, 0)
        for index in (*ahead, *reversed(behind)):
            length = 1
            limit = min(index, len(suffix), LONGEST_MATCH)
            while length < limit and self.token_ids[index - 1 - length] == suffix[-1 - length]:
                length += 1
            if length > best.match_length:
                best = Place(index, length)
        return best


class PredictionProposer:
    """Proposes the rest of a request's prediction, from wherever its output has got to."""

    def __init__(self, inputs: InputBatch) -> None:
        self._inputs = inputs
        self._predictions: dict[int, Prediction] = {}

    def add_sequence(self, seq: int, context: ProposalContext) -> bool:
        if context.prediction:
            self._predictions[seq] = Prediction(context.prediction)
        return bool(context.prediction)

    def remove_sequence(self, seq: int) -> None:
        self._predictions.pop(seq, None)

    def propose(self, trees: GuessTrees, nodes: Ints) -> None:
        if not self._predictions:
            return
        continuations = []
        for node, seq in zip(nodes.tolist(), trees.seqs_of(nodes).tolist(), strict=True):
            prediction = self._predictions.get(seq)
            if prediction is None:
                continue
            prediction.follow(self._inputs.output(seq, start=prediction.num_followed))
            if place := prediction.place_after(trees.path_to(node)):
                end = place.next_index + trees.max_depths[seq]
                rest = prediction.token_ids[place.next_index : end]
                continuations.append((node, rest, place.match_length))
        trees.add_listed_continuations(continuations, Source.PREDICTION)
