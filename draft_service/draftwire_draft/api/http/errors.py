"""Turns a `RequestError` into an HTTP status, headers and a body in OpenAI's shape."""

from __future__ import annotations

import math
from typing import Any

import grpc
from starlette.responses import JSONResponse

from draftwire.errors import InvalidFieldError, Reason, RequestError
from draftwire_serving.statuses import http_status

# OpenAI's `error.type` and `error.code`, by HTTP status.
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ERROR_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}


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


def error_response(error: RequestError, headers: dict[str, str]) -> JSONResponse:
    """Returns the whole response for an error, with headers that say whether to retry."""
    if error.code == grpc.StatusCode.UNAVAILABLE:
        # The client's next connection may reach another replica.
        headers = headers | {"connection": "close"}
    if error.retry_after is not None:
        headers = headers | {"retry-after": str(math.ceil(error.retry_after))}
    elif error.code == grpc.StatusCode.ABORTED:
        # The request may have harmed verifiers, and OpenAI's clients would send it to the next ones.
        headers = headers | {"x-should-retry": "false"}
    elif error.code == grpc.StatusCode.UNAUTHENTICATED:
        headers = headers | {"www-authenticate": "Bearer"}
    return JSONResponse(error_body(error), http_status(error.code), headers)
