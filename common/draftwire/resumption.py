"""One generation as a client follows it from one draft service to the next. It does no I/O."""

from __future__ import annotations

import math
import time
import uuid
from typing import Any

import grpc
from opentelemetry import trace

from draftwire import tracing
from draftwire.errors import RequestError
from draftwire.recovery import Recovery
from draftwire.v1.generation_pb2 import GenerateRequest, GenerateResponse

_METHOD = "draftwire.v1.GenerationService/Generate"
_PASSING_SECONDS = 4.0
# How gRPC and proxies report a connection that was lost.
_LOST = {
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.UNKNOWN,
}


class Resumption:
    """`request` is always what to send next."""

    def __init__(
        self,
        request: GenerateRequest,
        timeout: float | None,
        request_id: str | None,
        resume_timeout: float,
        addresses: int,
    ) -> None:
        if request_id is not None and not tracing.REQUEST_ID_FORM.fullmatch(request_id):
            raise ValueError("request_id: must be 1 to 128 printable ASCII characters, no spaces")
        self.request, self.finished = request, False
        self.code = grpc.StatusCode.CANCELLED  # unless it finishes or fails
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._resume_timeout, self._addresses = resume_timeout, addresses
        self._recovery = Recovery()
        self._started = self._attempt_started = False
        self._span = tracing.start_client_span(trace.get_tracer("draftwire"), _METHOD)
        self.metadata = tracing.carried(self._span, request_id or uuid.uuid4().hex)

    @property
    def timeout(self) -> float | None:
        return None if self._deadline == math.inf else max(self._deadline - time.monotonic(), 0)

    def is_news(self, response: GenerateResponse) -> bool:
        """Records a response. False for the `start` of a resumed call, which the caller has had."""
        request = self.request
        if response.HasField("start"):
            was_started, self._started, self._attempt_started = self._started, True, True
            request.sampling.CopyFrom(response.start.sampling)
            request.resume.prompt_token_ids[:] = response.start.prompt_token_ids
            request.resume.model_fingerprint = response.start.model_fingerprint
            return not was_started
        request.resume.output_token_ids.extend(response.token_ids)
        request.resume.text_bytes += len(response.text.encode())
        if response.token_ids:
            self._recovery.progressed()
        if response.HasField("finish"):
            self.finished, self.code = True, grpc.StatusCode.OK
        return True

    def backoff(self, failure: Any) -> float | None:
        """How long to wait before the next attempt, or None if `failure` is final."""
        error, recovery = RequestError.from_rpc(failure), self._recovery
        invited = error is not None and error.retry_after is not None
        lost = failure.code() == grpc.StatusCode.UNAVAILABLE if error else failure.code() in _LOST
        recovery.failed(was_taken=self._attempt_started, warned=invited)
        self._attempt_started = False
        if self._started:
            patient = recovery.seconds < self._resume_timeout
            # In a rollout, a new draft service may not have met the old model yet.
            invited |= failure.code() == grpc.StatusCode.FAILED_PRECONDITION
        else:  # nothing is lost yet, so each address gets one try, or a few while it is stopping
            is_passing = invited and failure.code() == grpc.StatusCode.UNAVAILABLE
            grace = min(self._resume_timeout, _PASSING_SECONDS) if is_passing else 0
            patient = recovery.attempts < self._addresses or recovery.seconds < grace
        delay = recovery.backoff()
        in_time = time.monotonic() + delay < self._deadline
        if (invited or lost) and patient and in_time and not recovery.is_harmful:
            self._span.add_event("resume", {"rpc.status_code": failure.code().name})
            return delay
        self.code = failure.code()
        return None

    def close(self) -> None:
        tracing.end_client_span(self._span, self.code)
