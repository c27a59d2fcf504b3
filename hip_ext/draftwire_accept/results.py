"""What acceptance returns for a whole batch, as arrays."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice

import numpy as np

from draftwire_accept.batch import Failure, Logprobs, Outcome
from draftwire_accept.ragged import Floats, Ints, spread, starts_of


@dataclass(frozen=True)
class TokenLogprobs:
    """The logprobs of a batch's new tokens, laid end to end: request by request, token by token.

    Each token has its own entry and then its alternatives, the likeliest first. The methods take
    `num_tokens`, [requests], which says how many tokens each request has here.
    """

    widths: Ints  # [requests], the entries of each token; 0 if the request wants no logprobs
    token_ids: Ints  # [entries]
    values: Floats  # [entries]

    def cut(self, old_num_tokens: Ints, new_num_tokens: Ints) -> TokenLogprobs:
        """Returns the logprobs of each request's first `new_num_tokens` tokens."""
        if (old_num_tokens == new_num_tokens).all():
            return self
        return self._gather(self.widths, starts_of(self.widths * old_num_tokens), new_num_tokens)

    def take(self, indices: Ints, num_tokens: Ints) -> TokenLogprobs:
        """Returns the logprobs of some of the requests."""
        starts = starts_of(self.widths * num_tokens)
        return self._gather(self.widths[indices], starts[indices], num_tokens[indices])

    def _gather(self, widths: Ints, starts: Ints, num_tokens: Ints) -> TokenLogprobs:
        owners, offsets = spread(widths * num_tokens)
        entries = starts[owners] + offsets
        return TokenLogprobs(widths, self.token_ids[entries], self.values[entries])

    def by_token(self, num_tokens: Ints) -> list[list[list[tuple[int, float]]]]:
        """Returns each request's tokens, each as (id, logprob) pairs. With no logprobs it has none."""
        entries = zip(self.token_ids.tolist(), self.values.tolist(), strict=True)
        return [
            [list(islice(entries, width)) for _ in range(count if width else 0)]
            for width, count in zip(self.widths.tolist(), num_tokens.tolist(), strict=True)
        ]


@dataclass(frozen=True)
class Acceptance:
    """What each request of a batch may commit after a forward pass.

    The two tables are as wide as the longest accepted path plus one, and are padded with zeros.
    """

    token_ids: Ints  # [requests, width]: the accepted guesses, then the target's token
    nodes: Ints  # [requests, width]: the accepted guesses' numbers within their tree
    num_accepted: Ints
    num_tokens: Ints  # one more than `num_accepted`, unless the last row failed
    failures: Ints  # a `Failure`, or 0
    logprobs: TokenLogprobs | None = None  # None if no request wants any

    @staticmethod
    def of(outcomes: list[Outcome], logprob_widths: Ints) -> Acceptance:
        """Packs the reference's outcomes."""
        num_accepted = np.array([len(outcome.path) for outcome in outcomes], np.int64)
        token_ids = np.zeros((len(outcomes), num_accepted.max(initial=0) + 1), np.int64)
        nodes = np.zeros_like(token_ids)
        entries: list[tuple[int, float]] = []
        for index, outcome in enumerate(outcomes):
            token_ids[index, : len(outcome.token_ids)] = outcome.token_ids
            nodes[index, : len(outcome.path)] = outcome.path
            for token_id, (logprob, top) in zip(outcome.token_ids, outcome.logprobs, strict=False):
                entries += [(token_id, logprob), *top]
        logprobs = TokenLogprobs(
            logprob_widths,
            np.array([token_id for token_id, _ in entries], np.int64),
            np.array([logprob for _, logprob in entries], np.float32),
        )
        return Acceptance(
            token_ids=token_ids,
            nodes=nodes,
            num_accepted=num_accepted,
            num_tokens=np.array([len(outcome.token_ids) for outcome in outcomes], np.int64),
            failures=np.array([outcome.failure or 0 for outcome in outcomes], np.int64),
            logprobs=logprobs if logprob_widths.any() else None,
        )

    def outcomes(self) -> list[Outcome]:
        """Returns the same results in the reference's form."""
        logprobs = self.logprobs.by_token(self.num_tokens) if self.logprobs else None
        return [
            Outcome(
                path=self.nodes[index, : self.num_accepted[index]].tolist(),
                token_ids=self.token_ids[index, : self.num_tokens[index]].tolist(),
                failure=Failure(failure) if failure else None,
                logprobs=[Logprobs(logprob, top) for (_, logprob), *top in logprobs[index]]
                if logprobs
                else (),
            )
            for index, failure in enumerate(self.failures.tolist())
        ]
