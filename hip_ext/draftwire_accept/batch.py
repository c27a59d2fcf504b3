"""One request's inputs and results, as plain Python values. The reference works on these."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# A temperature below this means greedy decoding, as in vLLM. Dividing by it could overflow.
GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class SamplingParams:
    """How one request turns logits into tokens. The caller has checked the values."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    # Which of a request's `n` completions this is. Each gets different noise from the same seed.
    choice: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    # These are masked until the output has `min_tokens` tokens.
    stop_ids: frozenset[int] = frozenset()
    # These are always masked.
    banned_ids: frozenset[int] = frozenset()
    # How many alternatives to report with each token's logprob. None reports no logprobs at all.
    top_logprobs: int | None = None

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    @property
    def penalised(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.presence_penalty or self.frequency_penalty)


@dataclass(frozen=True)
class AcceptRequest:
    """A request's committed tokens and its tree of guesses.

    It owns consecutive rows of logits: the last committed token's, then one for each guess.
    """

    params: SamplingParams
    # The prompt, and then the output so far.
    token_ids: Sequence[int]
    prompt_length: int
    guesses: Sequence[int] = ()
    # For each guess, the index of an earlier guess, or -1 for the root: the last committed token.
    parents: Sequence[int] = ()
    # Grammar masks by guess, with -1 for the root. Bit v % 8 of byte v // 8 is set if token v may follow.
    masks: Mapping[int, bytes] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return 1 + len(self.guesses)

    def path_to(self, node: int) -> list[int]:
        """Returns the indices of the guesses from the root down to `node`, and none for -1."""
        path = []
        while node >= 0:
            path.append(node)
            node = self.parents[node]
        return path[::-1]

    def outcome(self, node: int, choice: int) -> Outcome:
        """Returns the outcome of a walk that ended at `node`, whose row chose a token or failed."""
        path = self.path_to(node)
        accepted = [self.guesses[index] for index in path]
        if choice < 0:
            return Outcome(path, accepted, Failure(choice))
        return Outcome(path, [*accepted, choice], None)


class Failure(enum.IntEnum):
    """Why a row has no token. The values are those of csrc/layout.h."""

    NOT_FINITE = -1
    ALL_MASKED = -2


class Logprobs(NamedTuple):
    """One token's log-probability under the raw logits, before penalties, masks and temperature."""

    logprob: float
    # The likeliest token ids, each with its log-probability.
    top: list[tuple[int, float]]


class Outcome(NamedTuple):
    """What one request commits after a forward pass."""

    # The accepted guesses, as indices into the request's guesses.
    path: list[int]
    # Their tokens, and then the target's next token unless its row failed.
    token_ids: list[int]
    failure: Failure | None
    # One for each token, if the request wants them.
    logprobs: Sequence[Logprobs] = ()

    @property
    def rows(self) -> list[int]:
        """The request's rows that chose the tokens."""
        return [0, *(node + 1 for node in self.path)][: len(self.token_ids)]


class Candidate(NamedTuple):
    """A token that a draft might guess next."""

    token_id: int
    # Its log-probability at temperature 1, plus the temperature times its Gumbel noise.
    noisy_logprob: float
