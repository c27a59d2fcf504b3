"""Errors in OpenAI's shape."""

from __future__ import annotations

import math
import re
from typing import Any

import grpc
from pydantic import ValidationError
from starlette.responses import JSONResponse

from draftwire.errors import InvalidFieldError, RequestError
from draftwire_serving.statuses import http_status

_KINDS = {401: "authentication_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}
# From the gRPC request's fields to the body's.
_PARAMETERS = {
    r"stopping\.stop_strings": "stop",
    r"chat\.template_kwargs": "chat_template_kwargs",
    r"chat\.tool_name": "tool_choice",
    r"structure\b.*": "response_format",
    r"text|tokens\.ids": "prompt",
    r"chat$": "messages",
    r"(sampling|stopping|speculation|chat)\.": "",
}


def from_validation(error: ValidationError) -> InvalidFieldError:
    errors = error.errors(include_url=False)
    same_field = [own for own in errors if own["loc"][:1] == errors[0]["loc"][:1]]
    first = max(same_field, key=lambda own: len(own["loc"]))  # a union's member that got furthest
    # A union adds the name of the member that it tried, which is no field of the caller's.
    steps = [own for own in first["loc"] if not re.search(r"\[|^(str|int|NamedTool)$", str(own))]
    field = "".join(f"[{own}]" if isinstance(own, int) else f".{own}" for own in steps)
    if first["type"] in ("extra_forbidden", "none_required", "too_long"):
        problem = "is not supported"
    elif first["type"] == "literal_error":
        problem = f"only {first['ctx']['expected']} is supported"
    else:
        problem = first["msg"]
    return InvalidFieldError(field.lstrip(".") or "body", problem)


def error_json(
    status: int, message: str, parameter: str | None = None, code: str | None = None
) -> dict[str, Any]:
    kind = _KINDS.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": parameter, "code": code}}


def describe(error: RequestError) -> dict[str, Any]:
    status, message, parameter = http_status(error.code), str(error), None
    code = _CODES.get(status)
    if error.code == grpc.StatusCode.INVALID_ARGUMENT:
        parameter, _, problem = message.removeprefix("verifier: ").partition(": ")
        for pattern, name in _PARAMETERS.items():
            parameter = re.sub(f"^(?:{pattern})", name, parameter)
        message = f"{parameter}: {problem}"
        code = "context_length_exceeded" if "the model's context" in problem else None
    return error_json(status, message, parameter, code)


def error_response(error: RequestError, headers: dict[str, str]) -> JSONResponse:
    if error.code == grpc.StatusCode.UNAVAILABLE:  # the next connection may reach another replica
        headers = headers | {"connection": "close"}
    if error.retry_after is not None:
        headers = headers | {"retry-after": str(math.ceil(error.retry_after))}
    elif (
        error.code == grpc.StatusCode.ABORTED
    ):  # OpenAI's clients would send it to the next verifiers
        headers = headers | {"x-should-retry": "false"}
    elif error.code == grpc.StatusCode.UNAUTHENTICATED:
        headers = headers | {"www-authenticate": "Bearer"}
    return JSONResponse(describe(error), http_status(error.code), headers)
