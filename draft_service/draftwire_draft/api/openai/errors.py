"""Writes errors in OpenAI's shape, and names an invalid field as the caller wrote it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from draftwire.errors import InvalidFieldError, Reason, RequestError
from draftwire_draft.api.openai.schema import ResponseFormat
from draftwire_serving.statuses import http_status

Parameters = Mapping[str, Sequence[str]]
"""An API's names for the fields of a `GenerateRequest`.

Each pattern matches the start of a field, or an option of `build_request`. It maps to the parameters
that can set it. Any other field is named like its parameter, without its group.
"""

# OpenAI's `error.type` and `error.code`, by HTTP status.
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ERROR_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}
_STRUCTURED_OUTPUTS = (
    "structured_outputs.json",
    "structured_outputs.json_object",
    "structured_outputs.regex",
    "structured_outputs.choice",
    "structured_outputs.grammar",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "response_format",
)
PARAMETERS: Parameters = {
    r"stopping\.stop_strings": ("stop",),
    r"(stopping\.)?max_tokens$": ("max_tokens", "max_completion_tokens"),
    r"(sampling\.)?top_logprobs$": ("top_logprobs", "logprobs"),
    r"chat\.template_kwargs\.documents": ("documents", "chat_template_kwargs.documents"),
    r"chat\.template_kwargs": ("chat_template_kwargs", "documents"),
    r"chat\.tool_name": ("tool_choice",),
    r"(structure\b.*|grammar)$": (*_STRUCTURED_OUTPUTS, "tools"),
    r"(text|tokens\.ids|prompt|(resume\.)?prompt_token_ids|chat)$": ("prompt", "messages"),
}
_GROUP = re.compile(r"^(sampling|stopping|speculation|chat)\.")
# In an error's location, pydantic includes the member of a union that it tried.
_UNION_MEMBER = re.compile(r"\[|^(str|int|NamedTool)$")


def error_json(
    status: int, message: str, parameter: str | None = None, code: str | None = None
) -> dict[str, Any]:
    default_type = "invalid_request_error" if status < 500 else "server_error"
    error_type = _ERROR_TYPES.get(status, default_type)
    return {"error": {"message": message, "type": error_type, "param": parameter, "code": code}}


def error_body(error: RequestError) -> dict[str, Any]:
    """Returns the JSON for an error."""
    status = http_status(error.code)
    code = _ERROR_CODES.get(status)
    if error.reason == Reason.CONTEXT_LENGTH_EXCEEDED:
        code = "context_length_exceeded"
    if isinstance(error, InvalidFieldError):
        return error_json(status, f"{error.field}: {error.problem}", error.field, code)
    return error_json(status, str(error), code=code)


def _was_sent(parameter: str, body: BaseModel) -> bool:
    name, _, member = parameter.partition(".")
    if name not in body.model_fields_set:
        return False
    value = getattr(body, name)
    if isinstance(value, ResponseFormat):
        return value.type != "text"
    if member and isinstance(value, BaseModel):
        return member in value.model_dump(by_alias=True, exclude_unset=True)
    return True


def as_sent(
    error: InvalidFieldError, body: BaseModel, parameters: Parameters = PARAMETERS
) -> InvalidFieldError:
    """Returns an error about a request that was made from `body`, with the caller's name for the field."""
    parameter = _GROUP.sub("", error.field)
    for pattern, candidates in parameters.items():
        if match := re.match(pattern, error.field):
            sent = (candidate for candidate in candidates if _was_sent(candidate, body))
            parameter = next(sent, candidates[0]) + error.field[match.end() :]
            break
    return InvalidFieldError(parameter, error.problem, error.reason)


def from_validation(error: ValidationError) -> InvalidFieldError:
    """Returns the first problem that pydantic found in a body."""
    failures = error.errors(include_url=False, include_input=False)
    first_field = failures[0]["loc"][:1]
    # A union fails once for each member. The member that got furthest is the one that was meant.
    attempts = [failure for failure in failures if failure["loc"][:1] == first_field]
    failure = max(attempts, key=lambda attempt: len(attempt["loc"]))

    steps = [step for step in failure["loc"] if not _UNION_MEMBER.search(str(step))]
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    if failure["type"] in ("extra_forbidden", "none_required", "too_long"):
        problem = "is not supported"
    elif failure["type"] == "literal_error":
        problem = f"only {failure['ctx']['expected']} is supported"
    elif failure["type"] == "model_type":
        problem = "must be an object"
    else:
        problem = failure["msg"]
    return InvalidFieldError(field.lstrip(".") or "body", problem)
