"""Errors that are meant for users, and their form on the wire."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import ErrorInfo, RetryInfo
from google.rpc.status_pb2 import Status

from draftwire.durations import to_duration, to_seconds

_DETAILS_KEY = "grpc-status-details-bin"
_DOMAIN = "draftwire"
_MAX_MESSAGE = 500  # more would overflow the trailers, and the caller would see another status


class StartupError(Exception):
    """A service cannot start. The message says why, and needs no traceback."""


class RequestError(Exception):
    """Ends one request with a gRPC status.

    `retry_after` says that the request did no harm, and may be sent again after so many seconds.
    """

    def __init__(
        self, code: grpc.StatusCode, message: str, retry_after: float | None = None
    ) -> None:
        super().__init__(message[:_MAX_MESSAGE])
        self.code, self.retry_after = code, retry_after

    @property
    def for_logs(self) -> str:
        """A complaint about a field can quote the prompt, so only the field is kept."""
        is_about_input = self.code == grpc.StatusCode.INVALID_ARGUMENT
        return (
            str(self).removeprefix("verifier: ").partition(":")[0] if is_about_input else str(self)
        )

    def trailers(self) -> tuple[tuple[str, str | bytes], ...]:
        status = Status(code=self.code.value[0], message=str(self))
        status.details.add().Pack(ErrorInfo(reason=self.code.name, domain=_DOMAIN))
        if self.retry_after is None:
            return ((_DETAILS_KEY, status.SerializeToString()),)
        status.details.add().Pack(RetryInfo(retry_delay=to_duration(self.retry_after)))
        pushback = ("grpc-retry-pushback-ms", str(round(1e3 * self.retry_after)))
        return ((_DETAILS_KEY, status.SerializeToString()), pushback)

    @staticmethod
    def from_rpc(failure: Any) -> RequestError | None:
        """The error that a service raised. None if the status came from gRPC or from a proxy."""
        origin, retry = ErrorInfo(), RetryInfo()
        for key, value in failure.trailing_metadata() or ():
            with suppress(DecodeError):
                for detail in Status.FromString(value).details if key == _DETAILS_KEY else ():
                    detail.Unpack(origin)
                    detail.Unpack(retry)
        if origin.domain != _DOMAIN:
            return None
        retry_after = to_seconds(retry.retry_delay) if retry.HasField("retry_delay") else None
        return RequestError(failure.code(), failure.details() or "", retry_after)


class InvalidFieldError(RequestError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(grpc.StatusCode.INVALID_ARGUMENT, f"{field}: {problem}")
