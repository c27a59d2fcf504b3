"""One `Verify` stream, with a reader and a writer task."""

from __future__ import annotations

import asyncio
import enum
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc

from draftwire import transport
from draftwire.durations import to_seconds
from draftwire.errors import RequestError
from draftwire.v1.verifier_pb2 import Progress, Verdict, VerifyRequest, VerifyResponse, VerifyStart
from draftwire_draft.generation.draft_session import Speculation
from draftwire_serving.tasks import in_background

MAX_UNREAD = 512
_STATUS_SECONDS = 0.1


class Cause(enum.StrEnum):
    BROKEN = "broken"
    STALLED = "stalled"
    HANDED_OVER = "handed_over"
    BUSY = "busy"
    OTHER_MODEL = "other_model"
    SLOW_CLIENT = "slow_client"


class InterruptedStreamError(Exception):
    """The generation can go on in another stream."""

    def __init__(self, cause: Cause, message: str, code: grpc.StatusCode) -> None:
        super().__init__(message)
        self.cause, self.code = cause, code


def _classify(failure: grpc.aio.AioRpcError) -> Exception:
    code, message = failure.code(), f"verifier: {failure.details()}"
    error = RequestError.from_rpc(failure)
    if error is None:  # from gRPC or a proxy; only a message that is too large would fail anywhere
        if code == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in message:
            return RequestError(code, message)
        return InterruptedStreamError(Cause.BROKEN, f"{message} ({code.name})", code)
    causes = {
        grpc.StatusCode.FAILED_PRECONDITION: Cause.OTHER_MODEL,
        grpc.StatusCode.RESOURCE_EXHAUSTED: Cause.BUSY,
        grpc.StatusCode.UNAVAILABLE: Cause.BROKEN
        if error.retry_after is None
        else Cause.HANDED_OVER,
    }
    return (
        InterruptedStreamError(causes[code], message, code)
        if code in causes
        else RequestError(code, message)
    )


def _stall(message: str) -> InterruptedStreamError:
    return InterruptedStreamError(Cause.STALLED, message, grpc.StatusCode.DEADLINE_EXCEEDED)


class VerifyCall:
    """A failure is queued behind the verdicts, so that all that was committed arrives."""

    def __init__(
        self,
        call: Any,
        speculation: Speculation,
        stall_timeout: float,
        can_move: Callable[[], bool],
    ) -> None:
        self._can_move = can_move
        self._call, self._speculation, self._stall_timeout = call, speculation, stall_timeout
        self._verdicts: asyncio.Queue[Verdict | Exception] = asyncio.Queue()
        self._answered = asyncio.Event()
        self._start_sent = time.monotonic()
        self.accepted = False

    @asynccontextmanager
    async def opened(self, start: VerifyStart) -> AsyncIterator[None]:
        """Enters once the verifier has taken the request. Leaving stops the generation."""
        async with in_background(self._write(start), self._read()):
            await self._answered.wait()
            if not self.accepted:
                await self.next_verdict()
            yield

    async def next_verdict(self) -> Verdict:
        verdict = await self._verdicts.get()
        if isinstance(verdict, Exception):
            raise verdict
        return verdict

    async def let_finish(self) -> None:
        """After the last verdict. A cancel would show as a reset in the verifier's and proxies' counts."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_STATUS_SECONDS):
                await self._verdicts.get()

    def close(self) -> None:
        self._call.cancel()
        self._speculation.end()

    async def _write(self, start: VerifyStart) -> None:
        await transport.send(self._call, VerifyRequest(start=start))
        self._start_sent = time.monotonic()
        while (window := await self._speculation.next_window()) is not None:
            await transport.send(self._call, VerifyRequest(window=window))
        await transport.half_close(self._call)

    async def _read(self) -> None:
        loop = asyncio.get_running_loop()
        ending: Exception
        try:
            async with asyncio.timeout(self._stall_timeout) as silence:
                async for response in self._call:
                    silence.reschedule(loop.time() + self._stall_timeout)
                    self._take(response)
            message = "the verifier ended the stream without finishing"
            ending = InterruptedStreamError(Cause.BROKEN, message, grpc.StatusCode.UNKNOWN)
        except TimeoutError:
            ending = _stall(f"the verifier was silent for {self._stall_timeout:g} s")
        except grpc.aio.AioRpcError as failure:
            ending = _classify(failure)
        except Exception as error:
            ending = error
        finally:
            self.close()
        self._verdicts.put_nowait(ending)
        self._answered.set()

    def _take(self, response: VerifyResponse) -> None:
        match response.WhichOneof("message"):
            case "started":
                self._check(response.started.progress)
                self.accepted = True
                self._answered.set()
                self._speculation.begin(response.started, time.monotonic() - self._start_sent)
            case "heartbeat":
                beat = response.heartbeat
                self._check(beat.progress)
                if beat.queued and beat.stopping and self._can_move():
                    raise InterruptedStreamError(
                        Cause.HANDED_OVER, "the verifier is stopping", grpc.StatusCode.CANCELLED
                    )
            case "verdict":
                self._speculation.report(response.verdict)
                self._verdicts.put_nowait(response.verdict)
                if self._verdicts.qsize() >= MAX_UNREAD:  # it resumes once the client has caught up
                    raise InterruptedStreamError(
                        Cause.SLOW_CLIENT, "the client reads slowly", grpc.StatusCode.CANCELLED
                    )

    def _check(self, progress: Progress) -> None:
        if (age := to_seconds(progress.step_age)) > self._stall_timeout:
            raise _stall(f"the verifier has been in one pass for {age:.0f} s")
