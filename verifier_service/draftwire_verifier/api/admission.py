"""Checks a start message, and turns it into the engine's record."""

from __future__ import annotations

import grpc
from google.protobuf.duration_pb2 import Duration

from draftwire.durations import to_seconds
from draftwire.errors import InvalidFieldError, RequestError
from draftwire.v1.verifier_pb2 import GetModelInfoResponse, VerifyStart
from draftwire_serving import options, wire
from draftwire_verifier.core.records import FinishReason, NewRequest
from draftwire_verifier.core.token_rules import ThinkingBudget

SHORTEST_HEARTBEAT = 0.05


def heartbeat_seconds(interval: Duration) -> float:
    if to_seconds(interval) < SHORTEST_HEARTBEAT:
        raise InvalidFieldError("heartbeat_interval", f"must be at least {SHORTEST_HEARTBEAT:g} s")
    return to_seconds(interval)


def _thinking_budget_of(start: VerifyStart) -> ThinkingBudget | None:
    if not start.HasField("thinking_budget"):
        return None
    budget = start.thinking_budget
    return ThinkingBudget(
        budget.max_tokens, tuple(budget.open_token_ids), tuple(budget.close_token_ids)
    )


def admit(
    request_id: int, start: VerifyStart, info: GetModelInfoResponse, banned_ids: frozenset[int]
) -> NewRequest:
    """Raises if `start` is invalid. Otherwise it fills in the message's sampling options too."""
    if start.model_fingerprint not in ("", info.fingerprint):
        raise RequestError(
            grpc.StatusCode.FAILED_PRECONDITION,
            f"model_fingerprint: this verifier serves another model, {info.model} ({info.fingerprint})",
        )
    if start.stopping.stop_strings:
        raise InvalidFieldError(
            "stopping.stop_strings", "the verifier has no text; match them and cancel"
        )
    options.check_size("grammar", len(start.grammar))
    start.sampling.CopyFrom(options.resolve_sampling(start.sampling, info))
    max_length = options.check_start(start, info)
    options.check_prompt_logprobs(start)
    if to_seconds(start.max_wait) < 0:
        raise InvalidFieldError("max_wait", "must not be negative")
    return NewRequest(
        request_id=request_id,
        token_ids=[*start.prompt_token_ids, *start.output_token_ids],
        prompt_length=len(start.prompt_token_ids),
        max_length=max_length,
        sampling_params=wire.sampling_params_for(start, info, banned_ids),
        ending_ids=options.ending_ids(start.stopping, info),
        max_draft_tokens=options.node_limit(start.speculation),
        max_wait=min(to_seconds(start.max_wait), to_seconds(info.max_wait)),
        cache_salt=start.cache_salt,
        grammar_min_tokens=start.stopping.min_tokens if start.grammar else 0,
        bad_words=tuple(tuple(word.token_ids) for word in start.bad_words),
        thinking_budget=_thinking_budget_of(start),
        priority=start.priority,
        prompt_logprobs=start.prompt_logprobs if start.HasField("prompt_logprobs") else None,
        prompt_logprobs_from=max(start.prompt_logprobs_from, 1),
    )


def finish_reason_on_arrival(request: NewRequest) -> FinishReason:
    """A resumed request may have nothing left to generate."""
    has_output = len(request.token_ids) > request.prompt_length
    if has_output and request.token_ids[-1] in request.ending_ids:
        return FinishReason.STOP
    return (
        FinishReason.LENGTH if len(request.token_ids) >= request.max_length else FinishReason.NONE
    )
