"""Admits a service's streams up to a limit, and sees them out when the service stops."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

import grpc

from draftwire.errors import RequestError
from draftwire.tasks import run_together

logger = logging.getLogger(__name__)

_BUSY_RETRY_SECONDS = 1.0
_POLL_SECONDS = 0.02


class Gate:
    def __init__(self, service: str, limit: int, limit_flags: str) -> None:
        self._service, self._limit, self._limit_flags = service, limit, limit_flags
        self._closed_because: str | None = "is not ready yet"
        # A stream's future ends it, and its function says whether it is still only queued.
        self._streams: dict[asyncio.Future[RequestError], Callable[[], bool]] = {}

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

    async def serve(
        self,
        stream: Callable[[], Coroutine[Any, Any, None]],
        is_queued: Callable[[], bool] = lambda: False,
    ) -> None:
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

        self._streams[ending] = is_queued
        try:
            await run_together(stream(), until_ended())
        finally:
            del self._streams[ending]

    async def drain(self, grace: float, is_working: Callable[[], bool]) -> None:
        """Running streams get `grace` seconds. The others are told to resume elsewhere at once."""
        self._closed_because = "is stopping"
        deadline = time.monotonic() + grace
        if self._streams:
            logger.info("Stopping: %d streams have up to %g s to finish.", len(self), grace)
        while self._streams and is_working() and time.monotonic() < deadline:
            for ending, is_queued in self._streams.items():
                if is_queued() and not ending.done():
                    ending.set_result(self._refusal())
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
