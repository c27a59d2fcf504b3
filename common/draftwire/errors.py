"""The errors that end a request, and their form on the wire.

An error travels as a `google.rpc.Status` in the call's trailers. Its `ErrorInfo` has the reason, its
`BadRequest` names the field at fault, and its `RetryInfo` invites a retry. No code parses a message.
"""

from __future__ import annotations

import enum
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import BadRequest, ErrorInfo, RetryInfo
from google.rpc.status_pb2 import Status

from draftwire.durations import to_duration, to_seconds

_DETAILS_KEY = "grpc-status-details-bin"
_DOMAIN = "draftwire"
# Longer texts would overflow the trailers, and the caller would then see another status.
_MAX_MESSAGE_LENGTH = 500
_MAX_FIELD_LENGTH = 128


class Reason(enum.StrEnum):
    """The causes that callers act on. Any other error has its status code's name as its reason."""

    CONTEXT_LENGTH_EXCEEDED = "CONTEXT_LENGTH_EXCEEDED"
    NO_CHAT_TEMPLATE = "NO_CHAT_TEMPLATE"


class RequestError(Exception):
    """Ends one request with a gRPC status.

    If `retry_after` is set, the request did no harm and may be sent again after that many seconds.
    """

    def __init__(
        self,
        code: grpc.StatusCode,
        message: str,
        retry_after: float | None = None,
        reason: str | None = None,
    ) -> None:
        super().__init__(message[:_MAX_MESSAGE_LENGTH])
        self.code = code
        self.retry_after = retry_after
        self.reason = reason or code.name

    @property
    def for_logs(self) -> str:
        """The message without anything that could quote the prompt."""
        return "a field is invalid" if self.code == grpc.StatusCode.INVALID_ARGUMENT else str(self)

    def relayed_from(self, service: str) -> RequestError:
        """Returns this error as another service's, for passing on to our own caller."""
        return RequestError(self.code, f"{service}: {self}", reason=self.reason)

    def to_status(self) -> Status:
        status = Status(code=self.code.value[0], message=str(self))
        status.details.add().Pack(ErrorInfo(reason=self.reason, domain=_DOMAIN))
        if self.retry_after is not None:
            status.details.add().Pack(RetryInfo(retry_delay=to_duration(self.retry_after)))
        return status

    def trailers(self) -> tuple[tuple[str, str | bytes], ...]:
        """Returns the trailing metadata with which a handler aborts its call."""
        details = (_DETAILS_KEY, self.to_status().SerializeToString())
        if self.retry_after is None:
            return (details,)
        return details, ("grpc-retry-pushback-ms", str(round(1e3 * self.retry_after)))

    @staticmethod
    def from_status(status: Status) -> RequestError | None:
        """Returns the error that `status` describes, or None if Draftwire did not make it."""
        info = ErrorInfo()
        retry = RetryInfo()
        bad_request = BadRequest()
        for detail in status.details:
            for known in (info, retry, bad_request):
                detail.Unpack(known)
        if info.domain != _DOMAIN:
            return None
        if bad_request.field_violations:
            violation = bad_request.field_violations[0]
            return InvalidFieldError(
                violation.field, violation.description, info.reason, status.message
            )
        retry_after = to_seconds(retry.retry_delay) if retry.HasField("retry_delay") else None
        code = _CODES.get(status.code, grpc.StatusCode.UNKNOWN)
        return RequestError(code, status.message, retry_after, info.reason)

    @staticmethod
    def from_rpc(failure: Any) -> RequestError | None:
        """Returns the error that a service raised, or None if gRPC or a proxy ended the call."""
        for key, value in failure.trailing_metadata() or ():
            if key == _DETAILS_KEY:
                with suppress(DecodeError):
                    return RequestError.from_status(Status.FromString(value))
        return None


class InvalidFieldError(RequestError):
    """A request's `field` has a `problem`. Unless `message` is given, it is the two joined."""

    def __init__(
        self, field: str, problem: str, reason: str | None = None, message: str | None = None
    ) -> None:
        message = message or f"{field}: {problem}"
        super().__init__(grpc.StatusCode.INVALID_ARGUMENT, message, reason=reason)
        self.field = field[:_MAX_FIELD_LENGTH]
        self.problem = problem[:_MAX_MESSAGE_LENGTH]

    @property
    def for_logs(self) -> str:
        return self.field

    def relayed_from(self, service: str) -> InvalidFieldError:
        return InvalidFieldError(self.field, self.problem, self.reason, f"{service}: {self}")

    def to_status(self) -> Status:
        violation = BadRequest.FieldViolation(field=self.field, description=self.problem)
        status = super().to_status()
        status.details.add().Pack(BadRequest(field_violations=[violation]))
        return status


class InvalidOptionError(ValueError):
    """A Python value cannot go into a request. `option` is its keyword, or "prompt"."""

    def __init__(self, option: str, problem: str) -> None:
        super().__init__(f"{option}: {problem}")
        self.option = option
        self.problem = problem


_CODES = {code.value[0]: code for code in grpc.StatusCode}
