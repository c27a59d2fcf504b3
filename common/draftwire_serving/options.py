"""Checks a request's options and fills in their defaults, the same way in both services."""

from __future__ import annotations

import secrets
from collections.abc import Collection

from draftwire.errors import InvalidFieldError, Reason
from draftwire.v1.options_pb2 import SamplingOptions, SpeculationOptions, StoppingOptions
from draftwire.v1.verifier_pb2 import GetModelInfoResponse, VerifyStart
from draftwire_speculation.tree import MAX_NODES

MAX_STOP_STRINGS = 64
MAX_STOP_STRING_LENGTH = 1024
MAX_SALT_LENGTH = 256
MAX_STOP_IDS = MAX_BIASED_IDS = 1024
MAX_BIAS = 1e9
_MAX_INT = 2**31 - 1

_SAMPLING_RANGES = {
    "temperature": (0, 1e6),
    "top_k": (0, _MAX_INT),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-3, 1e3),
    "presence_penalty": (-1e3, 1e3),
    "frequency_penalty": (-1e3, 1e3),
    "top_logprobs": (0, 20),
}


def neutral_sampling() -> SamplingOptions:
    """Temperature 1 with no filter and no penalty."""
    return SamplingOptions(
        temperature=1,
        top_k=0,
        top_p=1,
        min_p=0,
        choice=0,
        repetition_penalty=1,
        presence_penalty=0,
        frequency_penalty=0,
    )


def check_range(field: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails too
        bounds = f"at least {low:g}" if high == _MAX_INT else f"from {low:g} to {high:g}"
        raise InvalidFieldError(field, f"must be {bounds}, not {value:g}")


def check_count(field: str, count: int, limit: int) -> None:
    if count > limit:
        raise InvalidFieldError(field, f"has {count} entries; the limit is {limit}")


def check_token_ids(field: str, ids: Collection[int], vocabulary_size: int) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < vocabulary_size:
            raise InvalidFieldError(
                field, f"token id {token} is outside the vocabulary, 0 to {vocabulary_size - 1}"
            )


def check_sampling(sampling: SamplingOptions, vocabulary_size: int) -> None:
    for field, value in sampling.ListFields():
        if field.name in _SAMPLING_RANGES:
            check_range(f"sampling.{field.name}", value, *_SAMPLING_RANGES[field.name])
    if sampling.HasField("top_p") and sampling.top_p == 0:
        raise InvalidFieldError("sampling.top_p", "must be above 0")
    check_count("sampling.logit_bias", len(sampling.logit_bias), MAX_BIASED_IDS)
    check_token_ids("sampling.logit_bias", sampling.logit_bias, vocabulary_size)
    for token, bias in sampling.logit_bias.items():
        check_range(f"sampling.logit_bias[{token}]", bias, -MAX_BIAS, MAX_BIAS)


def resolve_sampling(sampling: SamplingOptions, model: GetModelInfoResponse) -> SamplingOptions:
    """`sampling` over the model's defaults, with a seed."""
    check_sampling(sampling, model.vocabulary_size)
    resolved = SamplingOptions(seed=secrets.randbits(53))  # exact in a JSON number
    resolved.MergeFrom(model.default_sampling)
    resolved.MergeFrom(sampling)
    return resolved


def _check_stopping(stopping: StoppingOptions, vocabulary_size: int) -> None:
    if stopping.HasField("max_tokens"):
        check_range("stopping.max_tokens", stopping.max_tokens, 1, _MAX_INT)
    check_range("stopping.min_tokens", stopping.min_tokens, 0, stopping.max_tokens or _MAX_INT)
    check_count("stopping.stop_token_ids", len(stopping.stop_token_ids), MAX_STOP_IDS)
    check_token_ids("stopping.stop_token_ids", stopping.stop_token_ids, vocabulary_size)
    check_count("stopping.stop_strings", len(stopping.stop_strings), MAX_STOP_STRINGS)
    if not all(0 < len(text) <= MAX_STOP_STRING_LENGTH for text in stopping.stop_strings):
        raise InvalidFieldError(
            "stopping.stop_strings", f"each must have 1 to {MAX_STOP_STRING_LENGTH} characters"
        )


def node_limit(speculation: SpeculationOptions) -> int | None:
    """The most guesses to verify in a pass, or None for automatic."""
    return speculation.max_draft_tokens if speculation.HasField("max_draft_tokens") else None


def ending_ids(stopping: StoppingOptions, model: GetModelInfoResponse) -> frozenset[int]:
    """The ids that end this request."""
    return frozenset(
        (*stopping.stop_token_ids, *(() if stopping.ignore_eos else model.eos_token_ids))
    )


def _max_length(start: VerifyStart, model: GetModelInfoResponse, prompt_field: str) -> int:
    prompt = len(start.prompt_token_ids)
    if not prompt:
        raise InvalidFieldError(prompt_field, "the prompt is empty")
    if prompt >= model.context_length:
        raise InvalidFieldError(
            prompt_field,
            f"the prompt has {prompt} tokens, which leaves no room in the model's context of "
            f"{model.context_length}",
            Reason.CONTEXT_LENGTH_EXCEEDED,
        )
    never_fits = f"can never fit in the verifier's cache of {model.cache_tokens} (--cache-size)"
    if prompt > model.cache_tokens:
        raise InvalidFieldError(prompt_field, f"the prompt's {prompt} tokens {never_fits}")
    longest_cached = model.cache_tokens + 1  # the last token needs no slot
    if not start.stopping.HasField("max_tokens"):
        return min(model.context_length, longest_cached)
    length = min(model.context_length, prompt + start.stopping.max_tokens)
    if length > longest_cached:
        raise InvalidFieldError(
            "stopping.max_tokens",
            f"{prompt} prompt and {length - prompt} output tokens {never_fits}",
        )
    return length


def check_start(
    start: VerifyStart,
    model: GetModelInfoResponse,
    prompt_field: str = "prompt_token_ids",
    output_field: str = "output_token_ids",
) -> int:
    """Checks all but the sampling options, and returns the length at which generation ends."""
    _check_stopping(start.stopping, model.vocabulary_size)
    check_range("speculation.max_draft_tokens", start.speculation.max_draft_tokens, 0, MAX_NODES)
    if len(start.cache_salt) > MAX_SALT_LENGTH:
        raise InvalidFieldError("cache_salt", f"at most {MAX_SALT_LENGTH} characters are allowed")
    if start.grammar and start.stopping.ignore_eos:
        raise InvalidFieldError("stopping.ignore_eos", "a reply that follows a grammar must end")
    max_length = _max_length(start, model, prompt_field)
    check_token_ids(prompt_field, start.prompt_token_ids, model.vocabulary_size)

    output, room = start.output_token_ids, max_length - len(start.prompt_token_ids)
    if len(output) > room:
        raise InvalidFieldError(output_field, f"has {len(output)} ids, but the limit is {room}")
    check_token_ids(output_field, output, model.vocabulary_size)
    if not ending_ids(start.stopping, model).isdisjoint(output[:-1]):
        raise InvalidFieldError(output_field, "goes on after an EOS or stop id")
    return max_length
