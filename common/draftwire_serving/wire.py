"""Converts between protobuf messages and the plain records that the engine and the proposers use."""

from __future__ import annotations

from dataclasses import asdict

from draftwire.v1.verifier_pb2 import GetModelInfoResponse, Runtime, VerifyStart
from draftwire_accept import SamplingParams
from draftwire_engine.runner import RuntimeInfo


def sampling_params_for(
    start: VerifyStart, model: GetModelInfoResponse, banned_ids: frozenset[int] = frozenset()
) -> SamplingParams:
    """Both services use this, so that the draft guesses under the target's own rules and noise."""
    sampling = start.sampling
    return SamplingParams(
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
        # A grammar applies it instead, since only the grammar knows when nothing else may come.
        min_tokens=0 if start.grammar else start.stopping.min_tokens,
        stop_ids=frozenset((*model.eos_token_ids, *start.stopping.stop_token_ids)),
        banned_ids=banned_ids,
        top_logprobs=sampling.top_logprobs if sampling.HasField("top_logprobs") else None,
    )


def runtime_message(info: RuntimeInfo) -> Runtime:
    return Runtime(**asdict(info))


def share_hardware(first: Runtime, second: Runtime) -> bool:
    """Returns whether two services slow each other when both compute."""
    ours = set(first.processors)
    theirs = set(second.processors)
    oversubscribed = first.processors_used + second.processors_used > len(ours | theirs)
    return bool(ours & theirs) and oversubscribed
