"""The client's record of one generation, from which it resumes on another draft service."""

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
from draftwire.revisions import ignored_field
from draftwire.v1.generation_pb2 import GenerateRequest, GenerateResponse, GenerationStart

_METHOD = "draftwire.v1.GenerationService/Generate"
# How long a new request retries a service that is starting or stopping. A stopping service keeps
# its port open for 2 s.
_RESTART_SECONDS = 4.0
# How gRPC and proxies report a connection that was lost.
_CONNECTION_LOST = {
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.UNKNOWN,
}


class Resumption:
    """Records a generation's responses, and decides whether to retry after a failure.

    `request` is kept up to date, so that sending it again continues from the last token received.
    This class does no I/O, so the blocking and asyncio clients share it.
    """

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
        self.request = request
        self.finished = False
        # A generation that neither finishes nor fails was cancelled by its caller.
        self.code = grpc.StatusCode.CANCELLED
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._resume_timeout = resume_timeout
        self._addresses = addresses
        self._recovery = Recovery()
        # Whether any attempt, and whether the current one, has received its `start` response.
        self._started = False
        self._attempt_started = False
        self._span = tracing.start_client_span(trace.get_tracer("draftwire"), _METHOD)
        self.metadata = tracing.carried(self._span, request_id or uuid.uuid4().hex)

    @property
    def timeout(self) -> float | None:
        """The seconds left until the caller's deadline, or None if there is none."""
        return None if self._deadline == math.inf else max(self._deadline - time.monotonic(), 0)

    def observe(self, response: GenerateResponse) -> bool:
        """Records a response, and returns whether to pass it on to the caller.

        The `start` of a resumed call is not passed on, because the caller has already had one.
        """
        request = self.request
        if response.HasField("start"):
            self._check_nothing_ignored(response.start)
            was_started = self._started
            self._started = True
            self._attempt_started = True
            request.sampling.CopyFrom(response.start.sampling)
            request.resume.prompt_token_ids[:] = response.start.prompt_token_ids
            request.resume.model_fingerprint = response.start.model_fingerprint
            return not was_started
        request.resume.output_token_ids.extend(response.token_ids)
        request.resume.text_bytes += len(response.text.encode())
        request.resume.prompt_logprobs += len(response.prompt_logprobs)
        if response.token_ids or response.prompt_logprobs:
            self._recovery.progressed()
        if response.HasField("finish"):
            self.finished = True
            self.code = grpc.StatusCode.OK
        return True

    def _check_nothing_ignored(self, start: GenerationStart) -> None:
        """Raises if an older service has ignored a part of the request."""
        if field := ignored_field(self.request, start.revision):
            self.code = grpc.StatusCode.UNIMPLEMENTED
            raise RequestError(self.code, f"{field}: the draft service is too old for it")

    def backoff(self, failure: Any) -> float | None:
        """Returns the seconds to wait before the next attempt, or None if `failure` is final."""
        code = failure.code()
        error = RequestError.from_rpc(failure)
        retry_invited = error is not None and error.retry_after is not None
        self._recovery.failed(was_taken=self._attempt_started, warned=retry_invited)
        self._attempt_started = False

        delay = self._recovery.backoff()
        if (
            (retry_invited or self._is_transient(code, from_service=error is not None))
            and self._has_attempts_left(code, retry_invited)
            and time.monotonic() + delay < self._deadline
            and not self._recovery.is_harmful
        ):
            self._span.add_event("resume", {"rpc.status_code": code.name})
            return delay
        self.code = code
        return None

    def _is_transient(self, code: grpc.StatusCode, from_service: bool) -> bool:
        """Returns whether another attempt could succeed where this one ended with `code`."""
        if self._started and code == grpc.StatusCode.FAILED_PRECONDITION:
            # In a rollout, a new draft service may not have found the old model's verifier yet.
            return True
        return code == grpc.StatusCode.UNAVAILABLE if from_service else code in _CONNECTION_LOST

    def _has_attempts_left(self, code: grpc.StatusCode, retry_invited: bool) -> bool:
        recovery = self._recovery
        if self._started:
            return recovery.seconds < self._resume_timeout
        # No output is at stake yet, so each address gets one try, unless a service is restarting.
        if recovery.attempts < self._addresses:
            return True
        is_restarting = retry_invited and code == grpc.StatusCode.UNAVAILABLE
        return is_restarting and recovery.seconds < min(self._resume_timeout, _RESTART_SECONDS)

    def close(self) -> None:
        """Ends the generation's span."""
        tracing.end_client_span(self._span, self.code)
