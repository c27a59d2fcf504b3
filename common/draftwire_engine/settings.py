"""Turns a request's resolved options into settings for the acceptance operation."""

from __future__ import annotations

from draftwire.v1.verifier_pb2 import GetModelInfoResponse, VerifyStart
from draftwire_accept import Settings


def settings_for(
    start: VerifyStart, model: GetModelInfoResponse, banned_ids: frozenset[int] = frozenset()
) -> Settings:
    """Both services use this, so that the draft guesses under the target's own rules and noise."""
    sampling = start.sampling
    return Settings(
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        seed=sampling.seed,
        choice=sampling.choice,
        repetition_penalty=sampling.repetition_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        logit_bias=dict(sampling.logit_bias),
        min_tokens=start.stopping.min_tokens,
        stop_ids=frozenset((*model.eos_token_ids, *start.stopping.stop_token_ids)),
        banned_ids=banned_ids,
        top_logprobs=sampling.top_logprobs if sampling.HasField("top_logprobs") else None,
    )
