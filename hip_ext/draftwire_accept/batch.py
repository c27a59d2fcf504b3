"""What goes into the acceptance operation and what comes out, the same for every backend."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch

GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class SamplingParams:
    """How one request turns logits into tokens. The caller has checked the values."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    choice: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()  # masked until the output has `min_tokens`
    banned_ids: frozenset[int] = frozenset()  # always masked
    top_logprobs: int | None = None  # None: no logprobs at all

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
    token_ids: Sequence[int]  # the prompt, then the output so far
    prompt_length: int
    guesses: Sequence[int] = ()
    parents: Sequence[int] = ()  # for each guess, -1 or an earlier guess
    # By guess, -1 for the root: bit v % 8 of byte v // 8 is set if token v may follow.
    masks: Mapping[int, bytes] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return 1 + len(self.guesses)

    def path_to(self, node: int) -> list[int]:
        """The guesses from the root down to `node`; none for -1."""
        path = []
        while node >= 0:
            path.append(node)
            node = self.parents[node]
        return path[::-1]

    def outcome(self, node: int, choice: int) -> Outcome:
        """The outcome of a walk that ended at `node`, whose row chose `choice`."""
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
    """Under a row's raw logits."""

    logprob: float
    top: list[tuple[int, float]]  # the likeliest ids, with theirs


class Outcome(NamedTuple):
    path: list[int]  # the accepted guesses, as indices into the window
    token_ids: list[int]  # their tokens, then the target's own unless its row failed
    failure: Failure | None
    logprobs: Sequence[Logprobs] = ()  # for each token, if the request wants them

    @property
    def rows(self) -> list[int]:
        """The request's rows that chose the tokens."""
        return [0, *(node + 1 for node in self.path)][: len(self.token_ids)]


class Candidate(NamedTuple):
    token_id: int
    noisy_logprob: float  # its log-probability at temperature 1, plus temperature times its noise


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    def accept(self, logits: torch.Tensor, requests: Sequence[AcceptRequest]) -> list[Outcome]:
        """Walks each request's window. `logits` is [the requests' rows, vocabulary]."""

    def rank(
        self,
        logits: torch.Tensor,
        requests: Sequence[AcceptRequest],
        nodes: Sequence[Sequence[int]],
        count: int,
    ) -> list[list[Candidate]]:
        """For drafts: the `count` best tokens to follow each of `nodes`, the best first.

        `nodes` lists guesses of each request, -1 for the root, and `logits` has a row for each.
        """


def check_rows(logits: torch.Tensor, rows: int) -> None:
    """Native code trusts the shape, so it is checked here."""
    if logits.ndim != 2 or logits.shape[0] != rows or logits.stride(1) != 1:
        raise ValueError(f"expected {rows} contiguous rows of logits, got {tuple(logits.shape)}")
