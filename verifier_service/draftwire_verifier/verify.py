"""One pass: every request's rows through the target, then acceptance."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

import draftwire_accept
from draftwire.v1.options_pb2 import TokenLogprob, TopLogprob
from draftwire_engine.runner import Runner
from draftwire_verifier.scheduler import Work


@dataclass(frozen=True)
class Result:
    outcome: draftwire_accept.Outcome
    logprobs: list[TokenLogprob]  # for each of the outcome's tokens, if the request wants them


def _logprobs(
    logits: torch.Tensor, outcome: draftwire_accept.Outcome, count: int
) -> list[TokenLogprob]:
    rows = [0, *(node + 1 for node in outcome.path)][: len(outcome.token_ids)]
    logprobs = logits[rows].float().log_softmax(-1)
    chosen = logprobs[list(range(len(rows))), outcome.token_ids].tolist()
    values, ids = logprobs.topk(min(count, logprobs.shape[1]))
    return [
        TokenLogprob(
            token_id=token,
            logprob=logprob,
            top=[TopLogprob(token_id=id_, logprob=value) for id_, value in zip(*top, strict=True)],
        )
        for token, logprob, *top in zip(
            outcome.token_ids, chosen, ids.tolist(), values.tolist(), strict=True
        )
    ]


def verify(runner: Runner, plan: Sequence[Work], vocabulary_size: int) -> list[Result | None]:
    """None for a prefill chunk that stops short of the last token. Changes no request."""
    logits = runner.forward([work.segment() for work in plan])[:, :vocabulary_size]
    choosing = [work for work in plan if work.chooses]
    batch = [
        draftwire_accept.Request(
            work.request.settings,
            work.request.token_ids,
            work.request.prompt_length,
            work.tree.token_ids,
            work.tree.parents,
        )
        for work in choosing
    ]
    results, first_row = {}, 0
    for work, outcome in zip(
        choosing, runner.backend.accept(logits, batch) if batch else (), strict=True
    ):
        count = work.request.top_logprobs
        logprobs = [] if count is None else _logprobs(logits[first_row:], outcome, count)
        results[work.request] = Result(outcome, logprobs)
        first_row += 1 + len(work.tree)
    return [results.get(work.request) for work in plan]
