"""Errors that are meant for users."""

from __future__ import annotations

import grpc


class StartupError(Exception):
    """A service cannot start. The message says why, and needs no traceback."""


class RequestError(Exception):
    """Ends one request with a gRPC status."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class InvalidFieldError(RequestError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(grpc.StatusCode.INVALID_ARGUMENT, f"{field}: {problem}")
