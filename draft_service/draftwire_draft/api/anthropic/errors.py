"""Writes errors in Anthropic's shape."""

from __future__ import annotations

from typing import Any

from draftwire.errors import InvalidFieldError, Reason, RequestError
from draftwire_serving.statuses import http_status

# Anthropic's `error.type`, by HTTP status.
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_json(status: int, message: str) -> dict[str, Any]:
    error_type = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": error_type, "message": message}}


def error_body(error: RequestError) -> dict[str, Any]:
    """Returns the JSON for an error."""
    message = str(error)
    if isinstance(error, InvalidFieldError):
        is_too_long = error.reason == Reason.CONTEXT_LENGTH_EXCEEDED
        # The API has no code for an overflow, so Claude Code looks for these words.
        message = f"{'prompt is too long' if is_too_long else error.field}: {error.problem}"
    return error_json(http_status(error.code), message)
