"""What a drafter and a verifier exchange at each step: windows one way, and verdicts the other."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from draftwire_accept import TokenLogprobs
from draftwire_accept.ragged import Bools, Floats, Ints
from draftwire_speculation.forest import Forest


@dataclass(frozen=True)
class Windows:
    """A new window for each of some requests. It replaces the request's last one."""

    request_ids: list[int]
    positions: Ints  # of each window's first guess; the prompt's first token is at 0
    max_waits: Floats  # how long the verifier may wait for later windows; NaN changes nothing
    guesses: Forest  # sorted by tree; tree i is the window of request_ids[i]
    window_id: int = 0  # verdicts echo it, so that the drafter can time the round trip
    has_probabilities: bool = True  # if not, the verifier takes the guesses in their order

    def take(self, indices: Ints) -> Windows:
        """Returns some of the windows. `indices` must ascend."""
        new_index = np.full(len(self.request_ids), -1)
        new_index[indices] = np.arange(len(indices))
        guesses = self.guesses.take((new_index[self.guesses.tree_ids] >= 0).nonzero()[0])
        guesses.tree_ids = new_index[guesses.tree_ids]
        return replace(
            self,
            request_ids=[self.request_ids[index] for index in indices.tolist()],
            positions=self.positions[indices],
            max_waits=self.max_waits[indices],
            guesses=guesses,
        )


@dataclass(frozen=True)
class Verdicts:
    """What one pass committed. Each array has an element for each request that got tokens."""

    request_ids: list[int]
    positions: Ints  # of the first token committed here
    token_ids: Ints  # [requests, longest]: the accepted guesses, then the target's token
    num_tokens: Ints  # how many of `token_ids` count
    num_accepted: Ints  # how many of those were guesses
    num_verified: Ints  # how many guesses the pass checked
    finish_reasons: Ints  # the values of `FinishReason`
    needs_window: Bools  # no usable guess is left, so the verifier waits for up to max_wait
    late: Bools  # a window came too late for the pass at its own position
    trimmed: Bools  # usable guesses were left out of the pass
    cached_tokens: Ints
    preemptions: Ints
    window_ids: Ints  # of the newest window received
    window_ages: Floats  # seconds since that window arrived; NaN if there was none
    seconds_before_pass: Floats  # since the request's previous verdict
    pass_seconds: float
    logprobs: TokenLogprobs | None = None
    # A `Source` in one byte for each verified guess, and for each accepted one, as padded rows.
    # They are None if no guess was verified, or the verifier does not say.
    verified_sources: Ints | None = None
    accepted_sources: Ints | None = None

    @staticmethod
    def without_tokens(position: int, finish_reason: int) -> Verdicts:
        """Returns the one verdict of a request that was resumed with nothing left to generate."""
        zero = np.zeros(1, np.int64)
        no = np.zeros(1, bool)
        return Verdicts(
            request_ids=[0],
            positions=zero + position,
            token_ids=zero[:, None],
            num_tokens=zero,
            num_accepted=zero,
            num_verified=zero,
            finish_reasons=zero + finish_reason,
            needs_window=no,
            late=no,
            trimmed=no,
            cached_tokens=zero,
            preemptions=zero,
            window_ids=zero,
            window_ages=np.full(1, np.nan),
            seconds_before_pass=np.zeros(1),
            pass_seconds=0.0,
        )

    def take(self, indices: Ints) -> Verdicts:
        """Returns some of the verdicts. `indices` must ascend."""
        columns: dict[str, Any] = {
            name: column[indices]
            for name, column in vars(self).items()
            if isinstance(column, np.ndarray)
        }
        request_ids = [self.request_ids[index] for index in indices.tolist()]
        logprobs = self.logprobs and self.logprobs.take(indices, self.num_tokens)
        return replace(self, request_ids=request_ids, logprobs=logprobs, **columns)

    def committed(self) -> list[list[int]]:
        """Returns each request's new tokens."""
        rows = zip(self.token_ids.tolist(), self.num_tokens.tolist(), strict=True)
        return [row[:count] for row, count in rows]
