"""What a gRPC status code means outside gRPC: its HTTP status, and whose fault it is."""

from __future__ import annotations

import grpc

_HTTP_STATUSES = {
    grpc.StatusCode.OK: 200,
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.CANCELLED: 499,
    grpc.StatusCode.UNIMPLEMENTED: 501,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}
_SERVER_FAULTS = {
    grpc.StatusCode.ABORTED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNAVAILABLE,
}


def http_status(code: grpc.StatusCode) -> int:
    """Returns the HTTP status that the OpenAI API gives for `code`."""
    return _HTTP_STATUSES.get(code, 500)


def is_server_fault(code: grpc.StatusCode) -> bool:
    """Returns whether spans and logs should count a call that ended with `code` as a failure."""
    return code in _SERVER_FAULTS
