"""All that is known of the next token without a model: a grammar, a prediction and the lookup."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from draftwire_engine.grammar import Grammar
from draftwire_speculation.proposers.lookup import LONGEST_MATCH, Lookup, Match
from draftwire_speculation.proposers.prediction import Prediction


@dataclass(frozen=True)
class Guidance:
    """What a request brings besides its start message."""

    grammar: Grammar | None = None  # before any output
    prediction: Sequence[int] = ()


class Hints:
    """Follows a list of ids that its owner keeps appending to."""

    def __init__(
        self, token_ids: Sequence[int], prompt_length: int, guidance: Guidance, lookup: bool
    ) -> None:
        self._token_ids, self._followed = token_ids, prompt_length
        self._grammar = guidance.grammar.copy() if guidance.grammar else None
        self._sources: list[Prediction | Lookup] = [Lookup(token_ids)] if lookup else []
        if guidance.prediction:  # first, so that it wins a tie
            self._sources.insert(0, Prediction(guidance.prediction, token_ids, prompt_length))

    def __bool__(self) -> bool:
        return bool(self._sources or self._grammar)

    def catch_up(self) -> None:
        for source in self._sources:
            source.catch_up()
        if self._grammar:
            self._grammar.advance(self._token_ids[self._followed :])
        self._followed = len(self._token_ids)

    def mask_after(self, guessed: Sequence[int]) -> bytes | None:
        return self._grammar.after(guessed).mask() if self._grammar else None

    def after(self, guessed: Sequence[int]) -> Match | None:
        matches = [match for source in self._sources if (match := source.after(guessed))]
        if self._grammar:
            state = self._grammar.after(guessed)
            if (forced := state.forced()) is not None:
                return Match(forced, LONGEST_MATCH)
            matches = [match for match in matches if state.allows(match.token_id)]
        return max(matches, key=lambda match: match.length, default=None)
