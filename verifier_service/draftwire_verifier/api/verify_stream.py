"""One `Verify` stream: carries windows to the engine, and verdicts and heartbeats back."""

from __future__ import annotations

import asyncio
from typing import Any

import grpc

from draftwire.errors import InvalidFieldError, RequestError
from draftwire.v1 import verifier_pb2 as pb
from draftwire_serving.limiter import StreamLimiter
from draftwire_serving.tasks import from_any_thread, run_together
from draftwire_serving.telemetry.calls import Call
from draftwire_speculation.tree import Tree
from draftwire_verifier.api.admission import admit, check_window, heartbeat_seconds
from draftwire_verifier.api.metrics import StreamRecord, VerifierMetrics
from draftwire_verifier.core.engine import Engine
from draftwire_verifier.core.sequence import Delivery, Hint, Paused, Request
from draftwire_verifier.loading import LoadedTarget

START_SECONDS = 10.0


class VerifyStream:
    def __init__(
        self,
        context: Any,
        call: Call,
        target: LoadedTarget,
        engine: Engine,
        metrics: VerifierMetrics,
        limiter: StreamLimiter,
    ) -> None:
        self._context, self._target, self._engine, self._limiter = context, target, engine, limiter
        self._record = StreamRecord(call, metrics)
        self._outbox: asyncio.Queue[Delivery] = asyncio.Queue()  # the engine bounds it
        self._request: Request | None = None

    async def run(self) -> None:
        start = await self._read_start()
        interval = heartbeat_seconds(start)
        request = await asyncio.to_thread(
            admit, start, self._target, from_any_thread(self._deliver)
        )
        if start.grammar:
            grammars = self._target.grammars
            request.grammar = await grammars.compile(
                "grammar", start.grammar, start.output_token_ids
            )
            request.grammar.set_min_tokens(start.stopping.min_tokens, request.settings.stop_ids)
        started = pb.VerifyStarted(
            sampling=start.sampling,
            max_length=request.max_length,
            outlook=self._engine.outlook(joining=1),
            progress=self._engine.progress(),
        )
        # Before the engine sees the request: if it kills this process, its drafter must know.
        await self._context.write(pb.VerifyResponse(started=started))
        self._request = request
        try:
            if request.finish_reason:  # resumed with nothing left to do
                self._outbox.put_nowait(
                    pb.Verdict(position=len(request.token_ids), finish_reason=request.finish_reason)
                )
            else:
                self._engine.add(request)
            await run_together(self._write(request, interval), self._read_windows(request))
        finally:
            self._engine.cancel(request)
            self._record.close(request)
            self._request = (
                None  # it refers back to this object, and must not wait for a collection
            )

    async def _read_start(self) -> pb.VerifyStart:
        try:
            async with asyncio.timeout(START_SECONDS):
                first = await self._context.read()
        except TimeoutError:
            raise InvalidFieldError("start", f"it must come within {START_SECONDS:g} s") from None
        if first is grpc.aio.EOF or not first.HasField("start"):
            raise InvalidFieldError("start", "the first message must be a start message")
        start: pb.VerifyStart = first.start
        return start

    def _deliver(self, delivery: Delivery) -> None:
        self._outbox.put_nowait(delivery)
        if self._request and isinstance(delivery, pb.Verdict):
            self._record.add(self._request, delivery)

    async def _read_windows(self, request: Request) -> None:
        hint = Hint(0, Tree())
        while (message := await self._context.read()) is not grpc.aio.EOF:
            if not message.HasField("window"):
                raise InvalidFieldError("window", "every message after the first must be a window")
            hint = check_window(message.window, len(request.token_ids), self._target.info)
            self._engine.offer(request, hint)
        # Half-closed: the last window still counts, but no other will come.
        self._engine.offer(request, Hint(hint.position, hint.tree, 0.0, hint.id, hint.arrived))

    async def _write(self, request: Request, heartbeat_interval: float | None) -> None:
        while True:
            try:
                async with asyncio.timeout(heartbeat_interval):
                    delivery = await self._outbox.get()
            except TimeoutError:
                beat = pb.Heartbeat(
                    progress=self._engine.progress(),
                    queued=not request.table.blocks,
                    stopping=not self._limiter.is_open,
                )
                await self._context.write(pb.VerifyResponse(heartbeat=beat))
                continue
            if isinstance(delivery, RequestError):
                raise delivery
            if isinstance(delivery, Paused):  # all before it has been written
                self._engine.add(request)
                continue
            await self._context.write(pb.VerifyResponse(verdict=delivery))
            request.verdicts_written += 1
            if delivery.finish_reason:
                return
