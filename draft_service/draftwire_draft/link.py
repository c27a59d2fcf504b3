"""One `Verify` stream, with a reader and a writer task."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

import grpc

from draftwire import options, transport
from draftwire.durations import to_duration
from draftwire.errors import RequestError
from draftwire.serving import from_any_thread
from draftwire.v1.verifier_pb2 import Verdict, VerifyRequest, VerifyStart, Window
from draftwire_draft.drafter import Drafter
from draftwire_draft.stream import Stream


class VerifierLink:
    """Verdicts go straight to the drafter, so a slow client never delays a window."""

    def __init__(
        self, stub: Any, drafter: Drafter | None, start: VerifyStart, timeout: float | None
    ) -> None:
        self._drafter = drafter if options.node_limit(start.speculation) != 0 else None
        self._start = start
        if self._drafter:
            start.max_wait.CopyFrom(to_duration(self._drafter.first_wait(start)))
        self._call = stub.Verify(timeout=timeout)
        self._windows: asyncio.Queue[Window | None] = asyncio.Queue()
        self._verdicts: asyncio.Queue[Verdict | RequestError] = asyncio.Queue()
        self._started_or_failed = asyncio.Event()
        self._start_sent = 0.0
        self._stream: Stream | None = None
        self._accepted = False

    def tasks(self) -> list[Coroutine[Any, Any, None]]:
        return [self._write(), self._read()]

    async def started(self) -> None:
        """Returns once the verifier has taken the request."""
        await self._started_or_failed.wait()
        if not self._accepted:
            await self.next_verdict()

    async def next_verdict(self) -> Verdict:
        verdict = await self._verdicts.get()
        if isinstance(verdict, RequestError):
            raise verdict
        return verdict

    def close(self) -> None:
        """Stops the generation, if it is still running."""
        self._call.cancel()
        self._stop_drafting()

    def _stop_drafting(self) -> None:
        if self._drafter and self._stream:
            self._drafter.close(self._stream)
        self._drafter = self._stream = None

    async def _write(self) -> None:
        await transport.send(self._call, VerifyRequest(start=self._start))
        self._start_sent = time.monotonic()
        while self._drafter and (window := await self._windows.get()) is not None:
            if self._windows.empty():  # else a newer one replaces it
                await transport.send(self._call, VerifyRequest(window=window))
        await transport.half_close(self._call)

    async def _read(self) -> None:
        error = RequestError(
            grpc.StatusCode.INTERNAL, "the verifier ended the stream without finishing"
        )
        try:
            async for response in self._call:
                if response.HasField("started"):
                    self._accepted = True
                    self._started_or_failed.set()
                    if self._drafter:
                        round_trip = time.monotonic() - self._start_sent
                        self._stream = self._drafter.open(
                            self._start,
                            response.started,
                            round_trip,
                            from_any_thread(self._windows),
                        )
                elif response.HasField("verdict"):
                    if response.verdict.finish_reason:
                        self._stop_drafting()
                    elif self._drafter and self._stream:
                        self._drafter.report(self._stream, response.verdict)
                    self._verdicts.put_nowait(response.verdict)
        except grpc.aio.AioRpcError as failure:
            # To the client, a verifier that was stopped is unavailable: it did not cancel anything.
            code = (
                grpc.StatusCode.UNAVAILABLE
                if failure.code() == grpc.StatusCode.CANCELLED
                else failure.code()
            )
            error = RequestError(code, f"verifier: {failure.details()}")
        self._stop_drafting()
        self._verdicts.put_nowait(
            error
        )  # behind the verdicts, so that all that was committed arrives
        self._started_or_failed.set()
