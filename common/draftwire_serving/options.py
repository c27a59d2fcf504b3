"""Checks a request's options and fills in their defaults, the same way in both services."""

from __future__ import annotations

import secrets
from collections.abc import Collection

from draftwire.errors import InvalidFieldError, Reason
from draftwire.v1.options_pb2 import SamplingOptions, SpeculationOptions, StoppingOptions
from draftwire.v1.verifier_pb2 import GetModelInfoResponse, VerifyStart
from draftwire_speculation.forest import MAX_NODES

# These limits bound the work and memory that one request can ask for at each token.
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_LENGTH = 1024
MAX_SALT_LENGTH = 256
MAX_STOP_IDS = 1024
MAX_BIASED_IDS = 1024
MAX_BIAS = 1e9
MAX_BAD_SEQUENCES = 512
# This many tokens may make up a bad word, or a marker of the reasoning.
MAX_SEQUENCE_LENGTH = 64
MAX_TOP_LOGPROBS = 20
# Prose takes about 4 bytes a token, and scripts with long encodings up to 10.
_PROMPT_BYTES_PER_TOKEN = 12
# This much text is allowed in any field, and in a prompt however short the context is.
MAX_FIELD_BYTES = 1 << 20
MAX_INT = 2**31 - 1

_SAMPLING_RANGES = {
    "temperature": (0, 1e6),
    "top_k": (0, MAX_INT),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-3, 1e3),
    "presence_penalty": (-1e3, 1e3),
    "frequency_penalty": (-1e3, 1e3),
    "top_logprobs": (0, MAX_TOP_LOGPROBS),
}


def neutral_sampling() -> SamplingOptions:
    """Returns the options that leave the model's distribution as it is."""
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
    """Raises `InvalidFieldError` unless `low <= value <= high`."""
    if not low <= value <= high:  # NaN fails too
        bounds = f"at least {low:g}" if high == MAX_INT else f"from {low:g} to {high:g}"
        raise InvalidFieldError(field, f"must be {bounds}, not {value:g}")


def check_count(field: str, count: int, limit: int) -> None:
    """Raises `InvalidFieldError` if a repeated field has more than `limit` entries."""
    if count > limit:
        raise InvalidFieldError(field, f"has {count} entries; the limit is {limit}")


def check_size(field: str, size: int) -> None:
    """Raises `InvalidFieldError` if a field that is not part of the prompt has too many bytes."""
    if size > MAX_FIELD_BYTES:
        raise InvalidFieldError(field, f"it is too large; the limit is {MAX_FIELD_BYTES} bytes")


def context_exceeded(field: str, problem: str, context_length: int) -> InvalidFieldError:
    """Returns the error for a request that is too long. LiteLLM and LangChain know its last sentence."""
    return InvalidFieldError(
        field,
        f"{problem}. This model's maximum context length is {context_length} tokens.",
        Reason.CONTEXT_LENGTH_EXCEEDED,
    )


def max_model_len(model: GetModelInfoResponse) -> int:
    """Returns the longest request that a model takes. It must fit in the cache as well as the context."""
    return min(model.context_length, model.cache_tokens)


def max_prompt_bytes(context_length: int) -> int:
    return max(MAX_FIELD_BYTES, _PROMPT_BYTES_PER_TOKEN * context_length)


def check_prompt_size(field: str, size: int, context_length: int) -> None:
    """Refuses a prompt of at least `size` bytes if that is too much text to be worth tokenizing."""
    limit = max_prompt_bytes(context_length)
    if size > limit:
        problem = f"the prompt's text is past the limit of {limit} bytes"
        raise context_exceeded(field, problem, context_length)


def check_prompt_length(field: str, length: int, context_length: int) -> None:
    """Refuses a prompt of `length` tokens if it fills the context."""
    if length >= context_length:
        problem = f"the prompt has {length} tokens, which leaves no room for a reply"
        raise context_exceeded(field, problem, context_length)


def check_token_ids(field: str, ids: Collection[int], vocabulary_size: int) -> None:
    """Raises `InvalidFieldError` if any id is outside the vocabulary."""
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < vocabulary_size:
            raise InvalidFieldError(
                field, f"token id {token} is outside the vocabulary, 0 to {vocabulary_size - 1}"
            )


def check_sampling(sampling: SamplingOptions, vocabulary_size: int) -> None:
    """Raises `InvalidFieldError` if a sampling option that is set is out of its range."""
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
    """Checks `sampling`, and returns it with the model's defaults and a seed filled in."""
    check_sampling(sampling, model.vocabulary_size)
    # A JSON number holds 53 bits exactly, so any client can send this seed back.
    resolved = SamplingOptions(seed=secrets.randbits(53))
    resolved.MergeFrom(model.default_sampling)
    resolved.MergeFrom(sampling)
    return resolved


def check_stopping(stopping: StoppingOptions, vocabulary_size: int) -> None:
    """Raises `InvalidFieldError` if a stopping option is out of its range."""
    if stopping.HasField("max_tokens"):
        check_range("stopping.max_tokens", stopping.max_tokens, 1, MAX_INT)
    check_range("stopping.min_tokens", stopping.min_tokens, 0, stopping.max_tokens or MAX_INT)
    check_count("stopping.stop_token_ids", len(stopping.stop_token_ids), MAX_STOP_IDS)
    check_token_ids("stopping.stop_token_ids", stopping.stop_token_ids, vocabulary_size)
    check_count("stopping.stop_strings", len(stopping.stop_strings), MAX_STOP_STRINGS)
    if not all(0 < len(text) <= MAX_STOP_STRING_LENGTH for text in stopping.stop_strings):
        raise InvalidFieldError(
            "stopping.stop_strings", f"each must have 1 to {MAX_STOP_STRING_LENGTH} characters"
        )


def _check_sequence(field: str, ids: Collection[int], vocabulary_size: int) -> None:
    if not 0 < len(ids) <= MAX_SEQUENCE_LENGTH:
        problem = f"a sequence has {len(ids)} tokens; it must have 1 to {MAX_SEQUENCE_LENGTH}"
        raise InvalidFieldError(field, problem)
    check_token_ids(field, ids, vocabulary_size)


def _check_token_rules(start: VerifyStart, vocabulary_size: int) -> None:
    """Raises `InvalidFieldError` if the bad words or the thinking budget are malformed."""
    check_count("bad_words", len(start.bad_words), MAX_BAD_SEQUENCES)
    for word in start.bad_words:
        _check_sequence("bad_words", word.token_ids, vocabulary_size)
    if start.HasField("thinking_budget"):
        budget = start.thinking_budget
        check_range("thinking_budget.max_tokens", budget.max_tokens, 0, MAX_INT)
        _check_sequence("thinking_budget.close_token_ids", budget.close_token_ids, vocabulary_size)
        if open_ids := budget.open_token_ids:
            _check_sequence("thinking_budget.open_token_ids", open_ids, vocabulary_size)


def check_salt(cache_salt: str) -> None:
    if len(cache_salt) > MAX_SALT_LENGTH:
        raise InvalidFieldError("cache_salt", f"at most {MAX_SALT_LENGTH} characters are allowed")


def check_can_end(start: VerifyStart) -> None:
    if start.grammar and start.stopping.ignore_eos:
        raise InvalidFieldError("stopping.ignore_eos", "a reply that follows a grammar must end")


def check_prompt_logprobs(start: VerifyStart, resume_field: str = "prompt_logprobs_from") -> None:
    """Checks the request for prompt logprobs. `resume_field` says how many are not wanted again."""
    if not start.HasField("prompt_logprobs"):
        return
    check_range("prompt_logprobs", start.prompt_logprobs, 0, MAX_TOP_LOGPROBS)
    prompt_length = len(start.prompt_token_ids)
    check_range(resume_field, start.prompt_logprobs_from, 0, prompt_length)
    if start.output_token_ids and max(start.prompt_logprobs_from, 1) < prompt_length:
        problem = "a prompt's logprobs come before the output, so it must be the prompt's length"
        raise InvalidFieldError(resume_field, problem)


def node_limit(speculation: SpeculationOptions) -> int | None:
    """Returns the most guesses to verify in one pass, or None to let the verifier choose."""
    return speculation.max_draft_tokens if speculation.HasField("max_draft_tokens") else None


def ending_ids(stopping: StoppingOptions, model: GetModelInfoResponse) -> frozenset[int]:
    """Returns the token ids that end this request: its stop ids, and EOS unless it is ignored."""
    return frozenset(stopping.stop_token_ids) if stopping.ignore_eos else stop_ids(stopping, model)


def stop_ids(stopping: StoppingOptions, model: GetModelInfoResponse) -> frozenset[int]:
    """Returns the token ids that `min_tokens` masks."""
    return frozenset((*model.eos_token_ids, *stopping.stop_token_ids))


def _max_length(start: VerifyStart, model: GetModelInfoResponse, prompt_field: str) -> int:
    """Returns the most tokens, prompt included, that the request may reach."""
    prompt_length = len(start.prompt_token_ids)
    if not prompt_length:
        raise InvalidFieldError(prompt_field, "the prompt is empty")
    check_prompt_length(prompt_field, prompt_length, model.context_length)
    never_fits = f"can never fit in the verifier's cache of {model.cache_tokens} (--cache-size)"
    if prompt_length > model.cache_tokens:
        problem = f"the prompt's {prompt_length} tokens {never_fits}"
        raise context_exceeded(prompt_field, problem, model.cache_tokens)
    # The last token is never fed back to the model, so it needs no slot in the cache.
    longest_cached = model.cache_tokens + 1
    if not start.stopping.HasField("max_tokens"):
        return min(model.context_length, longest_cached)
    length = min(model.context_length, prompt_length + start.stopping.max_tokens)
    if length > longest_cached:
        problem = f"{prompt_length} prompt and {length - prompt_length} output tokens {never_fits}"
        raise context_exceeded("stopping.max_tokens", problem, model.cache_tokens)
    return length


def check_start(
    start: VerifyStart,
    model: GetModelInfoResponse,
    prompt_field: str = "prompt_token_ids",
    output_field: str = "output_token_ids",
) -> int:
    """Checks every option but sampling, and returns the length at which generation ends.

    Errors name `prompt_field` and `output_field`, which differ between the two services' APIs.
    """
    check_stopping(start.stopping, model.vocabulary_size)
    check_range("speculation.max_draft_tokens", start.speculation.max_draft_tokens, 0, MAX_NODES)
    check_salt(start.cache_salt)
    check_can_end(start)
    _check_token_rules(start, model.vocabulary_size)
    max_length = _max_length(start, model, prompt_field)
    if model.max_output_tokens:
        max_length = min(max_length, len(start.prompt_token_ids) + model.max_output_tokens)
    check_token_ids(prompt_field, start.prompt_token_ids, model.vocabulary_size)

    output = start.output_token_ids
    room = max_length - len(start.prompt_token_ids)
    if len(output) > room:
        raise InvalidFieldError(output_field, f"has {len(output)} ids, but the limit is {room}")
    check_token_ids(output_field, output, model.vocabulary_size)
    if not ending_ids(start.stopping, model).isdisjoint(output[:-1]):
        raise InvalidFieldError(output_field, "goes on after an EOS or stop id")
    return max_length
