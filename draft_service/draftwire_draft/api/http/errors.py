"""Turns a `RequestError` into an HTTP status, headers and a body in the shape of its API."""

from __future__ import annotations

import math
from typing import Any

import grpc
from starlette.responses import JSONResponse

from draftwire.errors import RequestError
from draftwire_draft.api.anthropic import errors as anthropic
from draftwire_draft.api.openai import errors as openai
from draftwire_serving.statuses import http_status

# The routes under this path answer in Anthropic's shape, and all others in OpenAI's.
_ANTHROPIC_PATH = "/v1/messages"


def status_json(path: str, status: int, message: str) -> dict[str, Any]:
    """Returns the JSON for an error that has only a status and a message."""
    to_json = anthropic.error_json if path.startswith(_ANTHROPIC_PATH) else openai.error_json
    return to_json(status, message)


def error_response(error: RequestError, headers: dict[str, str], path: str = "") -> JSONResponse:
    """Returns the whole response for an error, with headers that say whether to retry."""
    if error.code == grpc.StatusCode.UNAVAILABLE:
        # The client's next connection may reach another replica.
        headers = headers | {"connection": "close"}
    if error.retry_after is not None:
        headers = headers | {"retry-after": str(math.ceil(error.retry_after))}
    elif error.code == grpc.StatusCode.ABORTED:
        # The request may have harmed verifiers, and the official clients would send it to the next.
        headers = headers | {"x-should-retry": "false"}
    elif error.code == grpc.StatusCode.UNAUTHENTICATED:
        headers = headers | {"www-authenticate": "Bearer"}
    to_json = anthropic.error_body if path.startswith(_ANTHROPIC_PATH) else openai.error_body
    return JSONResponse(to_json(error), http_status(error.code), headers)
