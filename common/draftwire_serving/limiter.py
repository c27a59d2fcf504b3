"""Admits a service's streams up to a limit, and drains them when the service stops."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

import grpc

from draftwire.errors import RequestError
from draftwire_serving.tasks import run_together

logger = logging.getLogger(__name__)

# The delay that a refused caller is asked to wait before it tries again.
_BUSY_RETRY_SECONDS = 1.0
# How often draining checks whether the last stream has finished.
_POLL_SECONDS = 0.02


class StreamLimiter:
    """Counts a service's open streams, and refuses more while it is loading, full or stopping.

    Refusals name the `service`, and the `limit_flags` that set its `limit`.
    """

    def __init__(self, service: str, limit: int, limit_flags: str) -> None:
        self._service = service
        self.limit = limit
        self._limit_flags = limit_flags
        self._closed_because: str | None = "is not ready yet"
        # One future for each open stream. Setting its result ends the stream with that error.
        self._streams: set[asyncio.Future[RequestError]] = set()

    def __len__(self) -> int:
        return len(self._streams)

    @property
    def is_open(self) -> bool:
        return self._closed_because is None

    def explain_wait(self, cause: str) -> None:
        """Tells the callers that are refused from now on why the service is not ready yet."""
        self._closed_because = f"is not ready yet: {cause}"

    def open(self) -> None:
        """Starts to admit streams."""
        self._closed_because = None

    def check_open(self) -> None:
        """Raises a retryable UNAVAILABLE if the service is loading or stopping."""
        if not self.is_open:
            raise self._refusal()

    def _refusal(self) -> RequestError:
        message = f"the {self._service} {self._closed_because}"
        return RequestError(grpc.StatusCode.UNAVAILABLE, message, retry_after=0)

    def check_room(self) -> None:
        """Raises a retryable RESOURCE_EXHAUSTED if the service has its limit of streams."""
        if len(self) >= self.limit:
            raise RequestError(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"the {self._service} has its limit of {self.limit} streams ({self._limit_flags})",
                _BUSY_RETRY_SECONDS,
            )

    async def serve(self, stream: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Runs `stream` if there is room. Raises `RequestError` if it is refused or drained."""
        self.check_open()
        self.check_room()
        ending: asyncio.Future[RequestError] = asyncio.Future()

        async def until_ended() -> None:
            raise await ending

        self._streams.add(ending)
        try:
            await run_together(stream(), until_ended())
        finally:
            self._streams.remove(ending)

    async def drain(self, grace: float, is_working: Callable[[], bool]) -> None:
        """Stops admitting streams, and gives the open ones `grace` seconds to finish.

        Those that remain are told to resume elsewhere. The wait ends early if `is_working` turns
        false.
        """
        self._closed_because = "is stopping"
        deadline = time.monotonic() + grace
        if self._streams:
            logger.info("Stopping: %d streams have up to %g s to finish.", len(self), grace)
        while self._streams and time.monotonic() < deadline:
            if not is_working():
                break
            await asyncio.sleep(_POLL_SECONDS)
        for ending in self._streams:
            if not ending.done():
                ending.set_result(self._refusal() if is_working() else self._failure())

    def _failure(self) -> RequestError:
        # This error invites no retry, because one of the open streams may have caused the failure.
        return RequestError(grpc.StatusCode.UNAVAILABLE, f"the {self._service} failed")
