"""Prompt logprobs: which rows of a prefill need logits, and the log-probabilities that they give.

The logprob of the token at position p comes from the logits of row p - 1. The prefix cache keeps no
logits, so a request takes from it only the rows whose logprobs it has already reported.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from draftwire_accept.ragged import Ints, starts_of
from draftwire_engine.batch import Batch
from draftwire_engine.block_tables import BlockTables
from draftwire_verifier.core.records import NewRequest, PromptLogprobs

# The most prompt rows that get logits in one pass. In float32 they take 150 MiB with Qwen's vocabulary.
MAX_SCORED_ROWS = 256
# The softmax copies its input twice, so it takes this many rows at a time.
_SOFTMAX_ROWS = 32


@dataclass
class _Unscored:
    """The part of a prompt whose logprobs are still to come."""

    request: NewRequest
    position: int
    num_top: int


class _Span(NamedTuple):
    """The tokens of one prompt that a pass scores."""

    owner: int  # the index of its sequence in the pass
    seq: int
    start: int
    stop: int


class PromptScorer:
    """Follows the requests that still need prompt logprobs. Without any, it costs a step nothing."""

    def __init__(self, tables: BlockTables) -> None:
        self._tables = tables
        self._unscored: dict[int, _Unscored] = {}

    def add(self, seq: int, request: NewRequest) -> None:
        position = request.prompt_logprobs_from
        if request.prompt_logprobs is not None and position < request.prompt_length:
            self._unscored[seq] = _Unscored(request, position, request.prompt_logprobs)
            self._tables.limit_reuse(seq, position - 1)

    def remove(self, seq: int) -> None:
        self._unscored.pop(seq, None)

    def limit_rows(self, seqs: Ints, rows: Ints) -> Ints:
        """Cuts the rows that `seqs` want, so that few need logits. The first sequences go first."""
        if not self._unscored:
            return rows
        rows = rows.copy()
        room = MAX_SCORED_ROWS
        for span in self._spans(seqs, rows):
            count = span.stop - span.start
            if count > room:
                rows[span.owner] = span.start - 1 + room - self._tables.num_computed[span.seq]
            room = max(room - count, 0)
        return rows

    def with_prompt_logits(self, batch: Batch, seqs: Ints, trunk_rows: Ints) -> Batch:
        """Asks for the logits that score the prompts, after those that `batch` wants already."""
        if not self._unscored:
            return batch
        # Added to a trunk token's position, this gives its row in the batch.
        shifts = starts_of(batch.query_lens) - batch.first_slots
        rows = [
            np.arange(span.start - 1, span.stop - 1) + shifts[span.owner]
            for span in self._spans(seqs, trunk_rows)
        ]
        return replace(batch, logits_indices=np.concatenate((batch.logits_indices, *rows)))

    def score(
        self, seqs: Ints, trunk_rows: Ints, logits: torch.Tensor
    ) -> tuple[torch.Tensor, list[PromptLogprobs]]:
        """Reads the rows that `with_prompt_logits` added. Returns the other rows, and the logprobs."""
        if not self._unscored:
            return logits, []
        spans = self._spans(seqs, trunk_rows)
        counts = [span.stop - span.start for span in spans]
        other_rows, *prompt_rows = logits.split([len(logits) - sum(counts), *counts])
        pieces = list(map(self._score_span, spans, prompt_rows))
        # Only now can nothing raise, so a pass that is run again reports each token once.
        for span in spans:
            self._advance(span.seq, span.stop)
        return other_rows, pieces

    def _spans(self, seqs: Ints, trunk_rows: Ints) -> list[_Span]:
        spans = []
        for owner, seq in enumerate(seqs.tolist()):
            if unscored := self._unscored.get(seq):
                end_row = int(self._tables.num_computed[seq] + trunk_rows[owner])
                stop = min(end_row + 1, unscored.request.prompt_length)
                if stop > unscored.position:
                    spans.append(_Span(owner, seq, unscored.position, stop))
        return spans

    def _score_span(self, span: _Span, logits: torch.Tensor) -> PromptLogprobs:
        unscored = self._unscored[span.seq]
        request = unscored.request
        token_ids = torch.tensor(request.token_ids[span.start : span.stop], device=logits.device)
        parts = [
            _logprobs(rows, ids, unscored.num_top)
            for rows, ids in zip(
                logits.split(_SOFTMAX_ROWS), token_ids.split(_SOFTMAX_ROWS), strict=True
            )
        ]
        ids, values, ranks = (
            torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True)
        )
        if np.isnan(values).any():
            raise FloatingPointError("the logits of a prompt are NaN or infinite")
        return PromptLogprobs(request.request_id, span.start, ids, values, ranks)

    def _advance(self, seq: int, position: int) -> None:
        unscored = self._unscored[seq]
        unscored.position = position
        if position < unscored.request.prompt_length:
            self._tables.limit_reuse(seq, position - 1)
        else:
            self._tables.limit_reuse(seq, None)
            del self._unscored[seq]


def _logprobs(
    logits: torch.Tensor, token_ids: torch.Tensor, num_top: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the ids and logprobs of each row's token and likeliest tokens, and the token's rank."""
    logprobs = logits.float().log_softmax(-1)
    chosen = logprobs.gather(1, token_ids[:, None])
    top_values, top_ids = logprobs.topk(min(num_top, logprobs.shape[1]))
    ranks = (logprobs > chosen).sum(1) + 1
    return torch.cat((token_ids[:, None], top_ids), 1), torch.cat((chosen, top_values), 1), ranks
