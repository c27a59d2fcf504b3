"""Observes the calls that a service serves: a span, a duration and a log line for each."""

from __future__ import annotations

import asyncio
import copy
import logging
import math
import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import grpc
from opentelemetry import propagate, trace
from opentelemetry.context import Context

from draftwire import tracing
from draftwire.errors import RequestError
from draftwire_serving.statuses import http_status, is_server_fault
from draftwire_serving.telemetry import Telemetry, instruments, logs, spans

logger = logging.getLogger(__name__)

# The caller's timer can fire just before ours, and the call then arrives as cancelled.
_DEADLINE_SLACK = 0.05
_RPC_DURATION = "rpc.server.call.duration"
_HTTP_DURATION = "http.server.request.duration"


class Call:
    """One call that is being served, with its request id, its deadline and its server span."""

    def __init__(
        self,
        telemetry: Telemetry,
        name: str,
        attributes: spans.Attributes,
        headers: Mapping[str, str],
        timeout: float | None,
    ) -> None:
        self.began = time.monotonic()
        self._deadline = math.inf if timeout is None else self.began + timeout
        given = headers.get(tracing.REQUEST_ID, "")
        self.request_id = given if tracing.REQUEST_ID_FORM.fullmatch(given) else uuid.uuid4().hex
        parent = propagate.extract(headers, Context())
        self.tracer = telemetry.tracer
        self.span = self.tracer.start_span(name, parent, trace.SpanKind.SERVER, attributes)
        self.span.set_attribute("draftwire.request_id", self.request_id)
        self.context = trace.set_span_in_context(self.span, parent)
        self.timeline = spans.Timeline(self.tracer, self.span)
        # Each of its generations adds an account of itself here when it ends.
        self.generations: list[logs.Fields] = []

    @property
    def log_fields(self) -> logs.Fields:
        """Describes the generation that ended last, since that is the one that the caller waited for."""
        if len(self.generations) > 1:
            return {**self.generations[-1], "choices": len(self.generations)}
        return self.generations[0] if self.generations else {}

    @property
    def time_left(self) -> float | None:
        """The seconds left until the caller's deadline, or None if there is none."""
        return None if self._deadline == math.inf else max(self._deadline - time.monotonic(), 0)

    @property
    def is_overdue(self) -> bool:
        """Whether the caller's deadline has passed, or is about to."""
        return time.monotonic() > self._deadline - _DEADLINE_SLACK

    @contextmanager
    def part(self, name: str, attributes: spans.Attributes) -> Iterator[Call]:
        """Yields this call with a child span in place of its own, for one of several generations."""
        part = copy.copy(self)
        part.span = self.tracer.start_span(name, self.context, attributes=attributes)
        part.context = trace.set_span_in_context(part.span, self.context)
        part.timeline = spans.Timeline(self.tracer, part.span)
        code = grpc.StatusCode.OK
        try:
            yield part
        except BaseException as error:
            code = self.code_for(error)
            raise
        finally:
            tracing.end_span(part.span, code, failed=is_server_fault(code))

    def code_for(self, error: BaseException | None) -> grpc.StatusCode:
        """Returns the status of a call that ended with `error`, which is None for success."""
        if error is None:
            return grpc.StatusCode.OK
        if isinstance(error, RequestError):
            return error.code
        # A write to a peer that has left can fail before the handler is cancelled.
        if isinstance(error, asyncio.CancelledError | grpc.aio.InternalError):
            overdue = self.is_overdue
            return grpc.StatusCode.DEADLINE_EXCEEDED if overdue else grpc.StatusCode.CANCELLED
        return grpc.StatusCode.INTERNAL


class Calls:
    """Opens a `Call` for each gRPC or HTTP request, and records how it ended.

    Any exception in a call's block leaves it as a `RequestError`, except for cancellation.
    """

    def __init__(self, telemetry: Telemetry) -> None:
        self._telemetry = telemetry
        self._durations = {
            name: instruments.seconds(telemetry.meter, name, "Served generation streams.")
            for name in (_RPC_DURATION, _HTTP_DURATION)
        }

    def rpc(self, method: str, context: Any) -> AbstractContextManager[Call]:
        """Observes a gRPC call for the length of a `with` block."""
        headers = {
            key: value for key, value in context.invocation_metadata() if isinstance(value, str)
        }
        return self.carried(method, headers, context.time_remaining())

    def carried(
        self, method: str, headers: Mapping[str, str], timeout: float | None
    ) -> AbstractContextManager[Call]:
        """Observes a generation that shares its gRPC call with others, as if it had its own."""
        attributes = tracing.rpc_attributes(method)
        call = Call(self._telemetry, method, attributes, headers, timeout)
        return self._observed(
            call, method, _RPC_DURATION, lambda code: {**attributes, "rpc.status_code": code.name}
        )

    def http(
        self, route: str, scheme: str, headers: Mapping[str, str]
    ) -> AbstractContextManager[Call]:
        """Observes an HTTP request for the length of a `with` block."""
        name = f"POST {route}"
        attributes = {"http.request.method": "POST", "http.route": route, "url.scheme": scheme}

        def outcome(code: grpc.StatusCode) -> spans.Attributes:
            error = {"error.type": code.name} if is_server_fault(code) else {}
            return {**attributes, "http.response.status_code": http_status(code), **error}

        # These routes have no parameters, so the path is the route.
        call = Call(self._telemetry, name, {**attributes, "url.path": route}, dict(headers), None)
        return self._observed(call, name, _HTTP_DURATION, outcome)

    @contextmanager
    def _observed(
        self,
        call: Call,
        name: str,
        metric: str,
        outcome: Callable[[grpc.StatusCode], spans.Attributes],
    ) -> Iterator[Call]:
        failure: BaseException | None = None
        with logs.tagged(call.request_id, call.span):
            try:
                yield call
            except BaseException as error:
                failure = error
                if isinstance(error, RequestError | asyncio.CancelledError):
                    raise
                raise _unexpected(error, call) from None
            finally:
                code = call.code_for(failure)
                seconds = time.monotonic() - call.began
                failed = is_server_fault(code)
                call.span.set_attributes(outcome(code))
                tracing.end_span(call.span, code, failed=failed)
                self._durations[metric].record(seconds, outcome(code))
                logger.log(
                    logging.WARNING if failed else logging.INFO,
                    "%s ended with %s after %.3f s%s",
                    name,
                    code.name,
                    seconds,
                    f": {failure.for_logs}" if isinstance(failure, RequestError) else "",
                    extra={
                        "fields": call.log_fields,
                        "json_fields": {"status": code.name, "total_s": round(seconds, 3)},
                    },
                )
                # Its traceback refers to this frame, and that cycle would keep the request alive.
                failure = None


def _unexpected(error: BaseException, call: Call) -> RequestError:
    """Converts an unexpected exception to a `RequestError`, and logs its traceback.

    The exception's message is left out of both, because it could quote a prompt.
    """
    code = call.code_for(error)
    if code == grpc.StatusCode.INTERNAL:
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error("Unexpected %s:\n%s", type(error).__name__, frames)
    return RequestError(code, f"{type(error).__name__} in request {call.request_id}")
