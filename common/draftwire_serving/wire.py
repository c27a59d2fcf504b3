"""Converts between protobuf messages and the plain records that the engine and the proposers use."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from draftwire.durations import to_duration, to_seconds
from draftwire.v1 import verifier_pb2 as pb
from draftwire.v1.options_pb2 import FinishReason, TopLogprob
from draftwire.v1.verifier_pb2 import GetModelInfoResponse, Runtime, VerifyStart
from draftwire_accept import SamplingParams, TokenLogprobs
from draftwire_accept.ragged import Floats, Ints, padded, unpadded
from draftwire_speculation.forest import MAX_NODES
from draftwire_speculation.pricing import PRICED_GUESSES, Outlook
from draftwire_speculation.windows import Verdicts, Windows

if TYPE_CHECKING:
    # The verifier's API process runs no model, and importing transformers would take it seconds.
    from draftwire_engine.runner import RuntimeInfo

# The most generations that one `VerifyBatch` message may start.
MAX_STARTS = 1024
# A token id is an int32.
ANY_VOCABULARY_SIZE = 1 << 31
# Thirty years. Times far beyond it would not fit in a protobuf `Duration`.
_LONGEST_SECONDS = 1e9


class MalformedMessageError(Exception):
    """A verifier's message breaks the protocol. The drafter's kernels check no bounds of their own."""


def _require(is_sound: object, problem: str) -> None:
    if not is_sound:
        raise MalformedMessageError(problem)


def _all_below(values: Ints, limit: int) -> bool:
    """Returns whether each value is from 0 to `limit - 1`. Unsigned, a negative one is huge."""
    return not np.count_nonzero(values.view(np.uint64) >= limit)


def sampling_params_for(
    start: VerifyStart, model: GetModelInfoResponse, banned_ids: frozenset[int] = frozenset()
) -> SamplingParams:
    """Both services use this, so that the draft guesses under the target's own rules and noise."""
    sampling = start.sampling
    # Longer bad words depend on the tokens before them, so the verifier masks them row by row.
    bad_tokens = {word.token_ids[0] for word in start.bad_words if len(word.token_ids) == 1}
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
        banned_ids=banned_ids | bad_tokens,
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


def to_ints(values: Sequence[int]) -> Ints:
    return np.array(values, np.int64)


def to_floats(values: Sequence[float]) -> Floats:
    return np.array(values, np.float64)


def outlook_message(outlook: Outlook) -> pb.Outlook:
    return pb.Outlook(
        pass_seconds=outlook.step_seconds.tolist(),
        tokens_per_second=outlook.tokens_per_second,
        running_requests=outlook.running_requests,
        head_tokens=outlook.head_tokens,
        head_seconds=outlook.head_seconds,
    )


def read_outlook(message: pb.Outlook) -> Outlook:
    """Raises `MalformedMessageError` unless a drafter can price its windows with the outlook."""
    pass_seconds = list(message.pass_seconds)
    rate = message.tokens_per_second
    _require(len(pass_seconds) == PRICED_GUESSES + 1, "an outlook has the wrong length")
    head = (message.head_tokens, message.head_seconds)
    numbers = [*pass_seconds, rate, *head]
    is_sound = math.isfinite(sum(numbers)) and min(numbers) >= 0
    _require(is_sound, "an outlook has a negative or infinite value")
    _require(message.running_requests >= 1, "an outlook has no running request")
    return Outlook(to_floats(pass_seconds), rate, message.running_requests, *head)


def write_windows(message: pb.WindowBatch, windows: Windows) -> None:
    trees = windows.guesses.pack(len(windows.request_ids))
    message.ids.extend(windows.request_ids)
    message.positions.extend(windows.positions.tolist())
    message.max_waits.extend(windows.max_waits.tolist())
    message.sizes.extend(trees.sizes.tolist())
    message.token_ids.extend(trees.token_ids.tolist())
    message.parents.extend(trees.parents.tolist())
    message.confidences.extend(windows.guesses.p_given_parent.tolist())
    message.sources.extend(windows.guesses.sources.tolist())
    message.window_id = windows.window_id


def window_message(windows: Windows) -> pb.Window:
    """Returns a batch of one window as `Verify` takes it."""
    max_wait = float(windows.max_waits[0])
    return pb.Window(
        position=int(windows.positions[0]),
        token_ids=windows.guesses.token_ids.tolist(),
        parents=windows.guesses.parents.tolist(),
        confidences=windows.guesses.p_given_parent.tolist(),
        sources=windows.guesses.sources.tolist(),
        max_wait=None if math.isnan(max_wait) else to_duration(max_wait),
        id=windows.window_id,
    )


def write_verdicts(
    message: pb.VerdictBatch, ids: Sequence[int], verdicts: Verdicts, outlook: Outlook
) -> None:
    message.ids.extend(ids)
    message.positions.extend(verdicts.positions.tolist())
    message.num_tokens.extend(verdicts.num_tokens.tolist())
    message.num_accepted.extend(verdicts.num_accepted.tolist())
    message.token_ids.extend(unpadded(verdicts.token_ids, verdicts.num_tokens).tolist())
    message.verified_nodes.extend(verdicts.num_verified.tolist())
    message.finish_reasons.extend(verdicts.finish_reasons.tolist())
    message.needs_window.extend(verdicts.needs_window.tolist())
    message.late.extend(verdicts.late.tolist())
    message.trimmed.extend(verdicts.trimmed.tolist())
    message.cached_tokens.extend(verdicts.cached_tokens.tolist())
    message.preemptions.extend(verdicts.preemptions.tolist())
    message.window_ids.extend(verdicts.window_ids.tolist())
    message.window_ages.extend(verdicts.window_ages.tolist())
    message.seconds_before_pass.extend(verdicts.seconds_before_pass.tolist())
    message.pass_seconds = verdicts.pass_seconds
    if logprobs := verdicts.logprobs:
        message.logprob_widths.extend(logprobs.widths.tolist())
        message.logprob_token_ids.extend(logprobs.token_ids.tolist())
        message.logprobs.extend(logprobs.values.tolist())
    if verdicts.verified_sources is not None and verdicts.accepted_sources is not None:
        message.verified_sources = unpadded(
            verdicts.verified_sources, verdicts.num_verified
        ).tobytes()
        message.accepted_sources = unpadded(
            verdicts.accepted_sources, verdicts.num_accepted
        ).tobytes()
    message.outlook.CopyFrom(outlook_message(outlook))


def _read_sources(sources: bytes, counts: Ints) -> Ints:
    _require(len(sources) == counts.sum(), "the sources do not fit the guesses")
    return padded(np.frombuffer(sources, np.uint8), counts)


def _read_logprobs(
    message: pb.VerdictBatch, num_tokens: Ints, vocabulary_size: int
) -> TokenLogprobs | None:
    if not message.logprob_widths:
        return None
    widths = to_ints(message.logprob_widths)
    token_ids = to_ints(message.logprob_token_ids)
    values = to_floats(message.logprobs)
    _require(
        len(widths) == len(num_tokens)
        and widths.min() >= 0
        and widths @ num_tokens == len(token_ids) == len(values),
        "the logprobs do not fit the tokens",
    )
    _require(_all_below(token_ids, vocabulary_size), "a logprob's id is outside the vocabulary")
    return TokenLogprobs(widths, token_ids, values)


def _check_verdicts(verdicts: Verdicts) -> None:
    count = len(verdicts.request_ids)
    lengths = {len(column) for column in vars(verdicts).values() if type(column) is np.ndarray}
    _require(lengths == {count}, "the verdicts' lists differ in length")
    _require(len(set(verdicts.request_ids)) == count, "a generation has two verdicts")
    num_tokens = verdicts.num_tokens
    _require(
        np.count_nonzero(num_tokens | verdicts.finish_reasons) == count,
        "a verdict has no token and does not finish",
    )
    _require(
        _all_below(verdicts.num_verified, MAX_NODES + 1)
        and not np.count_nonzero(verdicts.num_accepted.view(np.uint64) > num_tokens),
        "a verdict's count of guesses is impossible",
    )
    seconds = sum(verdicts.seconds_before_pass.tolist(), verdicts.pass_seconds)
    _require(
        abs(seconds) < _LONGEST_SECONDS
        and verdicts.pass_seconds >= 0
        and not np.count_nonzero(np.isinf(verdicts.window_ages)),
        "a verdict's times are impossible",
    )


def read_verdicts(message: pb.VerdictBatch, vocabulary_size: int = ANY_VOCABULARY_SIZE) -> Verdicts:
    """Raises `MalformedMessageError` unless the arrays fit each other and the vocabulary."""
    num_tokens = to_ints(message.num_tokens)
    committed = to_ints(message.token_ids)
    # A pass commits at most a whole window and the target's own token.
    _require(
        _all_below(num_tokens, MAX_NODES + 2) and num_tokens.sum() == len(committed),
        "the verdicts' tokens do not fit their counts",
    )
    _require(_all_below(committed, vocabulary_size), "a token id is outside the vocabulary")
    verdicts = Verdicts(
        request_ids=list(message.ids),
        positions=to_ints(message.positions),
        token_ids=padded(committed, num_tokens),
        num_tokens=num_tokens,
        num_accepted=to_ints(message.num_accepted),
        num_verified=to_ints(message.verified_nodes),
        finish_reasons=to_ints(message.finish_reasons),
        needs_window=np.array(message.needs_window, bool),
        late=np.array(message.late, bool),
        trimmed=np.array(message.trimmed, bool),
        cached_tokens=to_ints(message.cached_tokens),
        preemptions=to_ints(message.preemptions),
        window_ids=np.array(message.window_ids, np.uint64),
        window_ages=to_floats(message.window_ages),
        seconds_before_pass=to_floats(message.seconds_before_pass),
        pass_seconds=message.pass_seconds,
        logprobs=_read_logprobs(message, num_tokens, vocabulary_size),
    )
    _check_verdicts(verdicts)
    if not message.verified_sources:
        return verdicts
    return replace(
        verdicts,
        verified_sources=_read_sources(message.verified_sources, verdicts.num_verified),
        accepted_sources=_read_sources(message.accepted_sources, verdicts.num_accepted),
    )


def verdict_message(verdicts: Verdicts, row: int, outlook: Outlook) -> pb.Verdict:
    """Returns one of a batch's verdicts as `Verify` sends it."""
    token_ids = verdicts.token_ids[row, : verdicts.num_tokens[row]].tolist()
    num_accepted = int(verdicts.num_accepted[row])
    window_age = float(verdicts.window_ages[row])
    message = pb.Verdict(
        position=int(verdicts.positions[row]),
        accepted_token_ids=token_ids[:num_accepted],
        correction_token_id=token_ids[-1] if len(token_ids) > num_accepted else None,
        verified_nodes=int(verdicts.num_verified[row]),
        late=bool(verdicts.late[row]),
        trimmed=bool(verdicts.trimmed[row]),
        finish_reason=FinishReason.ValueType(int(verdicts.finish_reasons[row])),
        timings=pb.Timings(
            before_pass=to_duration(float(verdicts.seconds_before_pass[row])),
            forward_pass=to_duration(verdicts.pass_seconds),
            window_age=None if math.isnan(window_age) else to_duration(window_age),
        ),
        cached_tokens=int(verdicts.cached_tokens[row]),
        preemptions=int(verdicts.preemptions[row]),
        needs_window=bool(verdicts.needs_window[row]),
        window_id=int(verdicts.window_ids[row]),
        outlook=outlook_message(outlook),
    )
    if verdicts.verified_sources is not None and verdicts.accepted_sources is not None:
        message.verified_sources = verdicts.verified_sources[
            row, : message.verified_nodes
        ].tobytes()
        message.accepted_sources = verdicts.accepted_sources[row, :num_accepted].tobytes()
    if verdicts.logprobs:
        for (token_id, logprob), *top in verdicts.logprobs.by_token(verdicts.num_tokens)[row]:
            alternatives = [TopLogprob(token_id=other, logprob=value) for other, value in top]
            message.logprobs.add(token_id=token_id, logprob=logprob, top=alternatives)
    return message


def committed_ids(verdict: pb.Verdict) -> list[int]:
    correction = [verdict.correction_token_id] if verdict.HasField("correction_token_id") else []
    return [*verdict.accepted_token_ids, *correction]


def verdict_as_batch(verdict: pb.Verdict, generation_id: int) -> pb.VerdictBatch:
    """Returns a `Verify` call's verdict as a batch of one."""
    token_ids = committed_ids(verdict)
    timings = verdict.timings
    logprobs: list[Any] = [entry for token in verdict.logprobs for entry in (token, *token.top)]
    return pb.VerdictBatch(
        ids=[generation_id],
        positions=[verdict.position],
        num_tokens=[len(token_ids)],
        num_accepted=[len(verdict.accepted_token_ids)],
        token_ids=token_ids,
        verified_nodes=[verdict.verified_nodes],
        finish_reasons=[verdict.finish_reason],
        needs_window=[verdict.needs_window],
        late=[verdict.late],
        trimmed=[verdict.trimmed],
        cached_tokens=[verdict.cached_tokens],
        preemptions=[verdict.preemptions],
        window_ids=[verdict.window_id],
        window_ages=[
            to_seconds(timings.window_age) if timings.HasField("window_age") else math.nan
        ],
        seconds_before_pass=[to_seconds(timings.before_pass)],
        pass_seconds=to_seconds(timings.forward_pass),
        logprob_widths=[len(logprobs) // max(len(token_ids), 1)] if logprobs else [],
        logprob_token_ids=[entry.token_id for entry in logprobs],
        logprobs=[entry.logprob for entry in logprobs],
        outlook=verdict.outlook,
        verified_sources=verdict.verified_sources,
        accepted_sources=verdict.accepted_sources,
    )
