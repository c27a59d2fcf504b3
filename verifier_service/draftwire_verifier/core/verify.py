"""One pass: every request's rows through the target, then acceptance."""

from __future__ import annotations

from collections.abc import Sequence

import draftwire_accept
from draftwire.v1.options_pb2 import TokenLogprob, TopLogprob
from draftwire_accept import Outcome
from draftwire_engine.runner import Runner
from draftwire_verifier.core.scheduler import ScheduledSequence


def logprobs_of(outcome: Outcome) -> list[TokenLogprob]:
    return [
        TokenLogprob(
            token_id=token,
            logprob=own.logprob,
            top=[TopLogprob(token_id=id_, logprob=value) for id_, value in own.top],
        )
        for token, own in zip(outcome.token_ids, outcome.logprobs, strict=False)
    ]


def verify(
    runner: Runner, plan: Sequence[ScheduledSequence], vocabulary_size: int
) -> list[Outcome | None]:
    """None for a prefill chunk that stops short of the last token. Changes no request."""
    logits = runner.forward([work.segment() for work in plan])[:, :vocabulary_size]
    choosing = [work for work in plan if work.chooses]
    batch = [
        draftwire_accept.AcceptRequest(
            work.request.settings,
            work.request.token_ids,
            work.request.prompt_length,
            work.tree.token_ids,
            work.tree.parents,
            # On a GPU the pass is still running, and hides this.
            grammar.masks(work.tree.token_ids, work.tree.parents)
            if (grammar := work.request.grammar)
            else {},
        )
        for work in choosing
    ]
    outcomes = iter(runner.backend.accept(logits, batch) if batch else ())
    return [next(outcomes) if work.chooses else None for work in plan]
