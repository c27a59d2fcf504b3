"""Masks for a request's bad words and its thinking budget.

A mask depends only on the output before it, guessed or committed. So neither windows nor a resume on
another verifier can change the reply.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

TokenIds = tuple[int, ...]

# A model may write newlines before it opens its reasoning. A later marker is part of the answer.
_MAX_TOKENS_BEFORE_REASONING = 2


class ThinkingBudget(NamedTuple):
    """A limit on the reasoning with which a reply begins. Without `open_ids`, the prompt has opened it."""

    max_tokens: int
    open_ids: TokenIds
    close_ids: TokenIds


class _State(NamedTuple):
    """What the rules need to know of an output."""

    length: int
    last_tokens: TokenIds
    # While the model reasons, the length at which it must stop.
    close_at: int | None

    def ends_with(self, token_ids: TokenIds) -> bool:
        return not token_ids or self.last_tokens[-len(token_ids) :] == token_ids


class TokenRules:
    """A request's rules, in their state after the committed output.

    A bad word of one token needs no mask, since it is among the request's banned ids.
    """

    def __init__(
        self, bad_words: Collection[TokenIds], budget: ThinkingBudget | None, output: Iterable[int]
    ) -> None:
        self.bad_words = frozenset(bad_words)
        self._budget = budget
        # The tokens that would complete a bad word, by the tokens before them.
        self._completions: dict[TokenIds, list[int]] = defaultdict(list)
        for word in self.bad_words:
            if len(word) > 1:
                self._completions[word[:-1]].append(word[-1])
        self._prefix_lengths = {len(prefix) for prefix in self._completions}
        markers = (budget.open_ids, budget.close_ids) if budget else ()
        self._num_remembered = max(map(len, (*self.bad_words, *markers)))
        # The reasoning can open until the output has this many tokens.
        self._opens_by = 0
        close_at = None
        if budget and budget.open_ids:
            self._opens_by = _MAX_TOKENS_BEFORE_REASONING + len(budget.open_ids)
        elif budget:
            close_at = budget.max_tokens
        self._state = _State(0, (), close_at)
        self.advance(output)

    def advance(self, token_ids: Iterable[int]) -> None:
        """Consumes committed tokens."""
        for token_id in token_ids:
            self._state = self._after(self._state, token_id)

    def restrict(
        self,
        masks: Mapping[int, bytes],
        guesses: Sequence[int],
        parents: Sequence[int],
        vocab_size: int,
    ) -> dict[int, bytes]:
        """Adds these rules to a window's grammar masks. A node with no mask allows every token."""
        restricted = dict(masks)
        if not self._applies_within(len(guesses)):
            return restricted
        states = {-1: self._state}
        for node, (token_id, parent) in enumerate(zip(guesses, parents, strict=True)):
            states[node] = self._after(states[parent], token_id)
        for node, state in states.items():
            banned = self._banned_after(state)
            closing = self._closing_token_after(state)
            if banned or closing is not None:
                mask = masks.get(node) or b"\xff" * -(-vocab_size // 8)
                restricted[node] = _narrowed(mask, banned, closing)
        return restricted

    def _applies_within(self, depth: int) -> bool:
        """Returns whether the next tokens, down to `depth` guesses, could need a mask."""
        state = self._state
        if self._completions or state.length < self._opens_by:
            return True
        return state.close_at is not None and state.length + depth >= state.close_at

    def _after(self, state: _State, token_id: int) -> _State:
        last_tokens = (*state.last_tokens, token_id)[-self._num_remembered :]
        state = _State(state.length + 1, last_tokens, state.close_at)
        budget = self._budget
        if budget is None:
            return state
        if state.close_at is not None:
            return state._replace(close_at=None) if state.ends_with(budget.close_ids) else state
        if state.length <= self._opens_by and state.ends_with(budget.open_ids):
            return state._replace(close_at=state.length + budget.max_tokens)
        return state

    def _banned_after(self, state: _State) -> list[int]:
        return [
            token_id
            for length in self._prefix_lengths
            for token_id in self._completions.get(state.last_tokens[-length:], ())
        ]

    def _closing_token_after(self, state: _State) -> int | None:
        """Returns the next token of the closing marker, if the budget is used up."""
        if self._budget is None or state.close_at is None or state.length < state.close_at:
            return None
        close_ids = self._budget.close_ids
        written = max(n for n in range(len(close_ids)) if state.ends_with(close_ids[:n]))
        token_id = close_ids[written]
        return None if (token_id,) in self.bad_words else token_id


def _narrowed(mask: bytes, banned: Iterable[int], only: int | None) -> bytes:
    """Returns `mask` without the banned tokens. If it then allows `only`, it allows nothing else."""
    bits = bytearray(mask)
    for token_id in banned:
        bits[token_id // 8] &= ~(1 << token_id % 8)
    if only is not None and bits[only // 8] >> only % 8 & 1:
        bits = bytearray(len(mask))
        bits[only // 8] = 1 << only % 8
    return bytes(bits)
