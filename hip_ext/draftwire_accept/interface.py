"""What every implementation of sampling offers."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence

import numpy as np
import torch

from draftwire_accept.batch import AcceptRequest, Candidate, Outcome
from draftwire_accept.input_batch import SamplingBatch
from draftwire_accept.ragged import Floats, Ints
from draftwire_accept.results import Acceptance


class Backend(abc.ABC):
    """An implementation of sampling: `accept_batch` serves the verifier, and `rank_batch` drafts.

    `accept` and `rank` do the same for lists of requests. They build a batch at each call, so they
    are for checks and tests.
    """

    name: str

    @abc.abstractmethod
    def accept_batch(self, logits: torch.Tensor, sampling: SamplingBatch) -> Acceptance:
        """Walks down each request's tree for as long as a guess equals the target's token.

        `logits` is [the batch's rows, vocab_size].
        """

    @abc.abstractmethod
    def rank_batch(
        self, logits: torch.Tensor, sampling: SamplingBatch, rows: Ints, count: int
    ) -> tuple[Ints, Floats]:
        """Returns the ids and noisy logprobs of the best tokens to follow some of the batch's rows.

        `logits` is [len(rows), vocab_size]. Both results are [len(rows), count], the best first. A
        place that no token fills has id 0 and minus infinity.
        """

    def accept(self, logits: torch.Tensor, requests: Sequence[AcceptRequest]) -> list[Outcome]:
        return self.accept_batch(logits, SamplingBatch.of(requests, logits.shape[-1])).outcomes()

    def rank(
        self,
        logits: torch.Tensor,
        requests: Sequence[AcceptRequest],
        nodes: Sequence[Sequence[int]],
        count: int,
    ) -> list[list[Candidate]]:
        """`nodes` lists guesses of each request, -1 for the root, and `logits` has a row for each."""
        sampling = SamplingBatch.of(requests, logits.shape[-1])
        rows = [
            first_row + 1 + node
            for first_row, request_nodes in zip(sampling.first_rows, nodes, strict=True)
            for node in request_nodes
        ]
        token_ids, scores = self.rank_batch(logits, sampling, np.array(rows, np.int64), count)
        return [
            [Candidate(*pair) for pair in zip(*row, strict=True) if pair[1] > -math.inf]
            for row in zip(token_ids.tolist(), scores.tolist(), strict=True)
        ]


def check_logits(logits: torch.Tensor, rows: int, vocab_size: int) -> None:
    """Raises unless `logits` has this shape, and contiguous rows. Native code trusts both."""
    if logits.shape != (rows, vocab_size) or logits.stride(1) != 1:
        raise ValueError(
            f"expected {rows} contiguous rows of {vocab_size} logits, got {tuple(logits.shape)}"
        )
