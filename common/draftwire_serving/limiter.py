"""Admits a service's streams up to a limit, and sees them out when the service stops."""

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

_BUSY_RETRY_SECONDS = 1.0
_POLL_SECONDS = 0.02


class StreamLimiter:
    def __init__(self, service: str, limit: int, limit_flags: str) -> None:
        self._service, self._limit, self._limit_flags = service, limit, limit_flags
        self._closed_because: str | None = "is not ready yet"
        self._streams: set[asyncio.Future[RequestError]] = set()  # setting one ends its stream

    def __len__(self) -> int:
        return len(self._streams)

    @property
    def is_open(self) -> bool:
        return self._closed_because is None

    def open(self) -> None:
        self._closed_because = None

    def check_open(self) -> None:
        if not self.is_open:
            raise self._refusal()

    def _refusal(self) -> RequestError:
        message = f"the {self._service} {self._closed_because}"
        return RequestError(grpc.StatusCode.UNAVAILABLE, message, retry_after=0)

    async def serve(self, stream: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self.check_open()
        if len(self) >= self._limit:
            raise RequestError(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"the {self._service} has its limit of {self._limit} streams ({self._limit_flags})",
                _BUSY_RETRY_SECONDS,
            )
        ending: asyncio.Future[RequestError] = asyncio.Future()

        async def until_ended() -> None:
            raise await ending

        self._streams.add(ending)
        try:
            await run_together(stream(), until_ended())
        finally:
            self._streams.remove(ending)

    async def drain(self, grace: float, is_working: Callable[[], bool]) -> None:
        """Streams get `grace` seconds to finish, and are then told to resume elsewhere."""
        self._closed_because = "is stopping"
        deadline = time.monotonic() + grace
        if self._streams:
            logger.info("Stopping: %d streams have up to %g s to finish.", len(self), grace)
        while self._streams and time.monotonic() < deadline:
            if not is_working():
                break
            await asyncio.sleep(_POLL_SECONDS)
        # A failure carries no leave to retry, since one of these streams may have caused it.
        failure = f"the {self._service} failed"
        for ending in self._streams:
            if not ending.done():
                ending.set_result(
                    self._refusal()
                    if is_working()
                    else RequestError(grpc.StatusCode.UNAVAILABLE, failure)
                )
