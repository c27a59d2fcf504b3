"""The `Verify` RPC: a call that carries one generation."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import grpc

from draftwire.errors import InvalidFieldError, RequestError
from draftwire.v1 import verifier_pb2 as pb
from draftwire_serving import wire
from draftwire_serving.limiter import StreamLimiter
from draftwire_serving.parsing import parse_message
from draftwire_serving.tasks import run_together
from draftwire_serving.telemetry.calls import Call
from draftwire_speculation.pricing import Outlook
from draftwire_speculation.windows import Verdicts
from draftwire_verifier.api.admission import heartbeat_seconds
from draftwire_verifier.api.dispatcher import Dispatcher
from draftwire_verifier.api.generation import Generation
from draftwire_verifier.api.outbox import MAX_UNREAD, Outbox
from draftwire_verifier.api.window_checks import as_batch, check_shape


@dataclass
class CallLimits:
    """What a caller may hold without making progress."""

    start_seconds: float = 10.0  # a Verify call with no start message
    idle_seconds: float = 60.0  # a VerifyBatch call with no generation
    max_unread: int = MAX_UNREAD


class VerifyStream:
    """Carries one generation's windows to the engine, and its verdicts and heartbeats back."""

    def __init__(
        self,
        context: Any,
        call: Call,
        dispatcher: Dispatcher,
        limiter: StreamLimiter,
        limits: CallLimits,
    ) -> None:
        self._context = context
        self._call = call
        self._dispatcher = dispatcher
        self._limiter = limiter
        self._limits = limits
        self._outbox: Outbox[pb.VerifyResponse] = Outbox(context, limits.max_unread)
        self._has_started = asyncio.Event()

    async def run(self) -> None:
        start = await self._read_start()
        generation = Generation(self._dispatcher, self, start)
        interval = None
        if start.HasField("heartbeat_interval"):
            interval = heartbeat_seconds(start.heartbeat_interval)
        await run_together(
            self._generate(generation),
            self._outbox.write_forever(),
            self._read_windows(generation),
            self._send_heartbeats(generation, interval),
        )

    async def _generate(self, generation: Generation) -> None:
        """All that was committed is written before the call ends, even if it ends with an error."""
        try:
            await generation.run(self._call)
        except RequestError:
            await self._outbox.wait_until_written()
            raise
        await self._outbox.wait_until_written()

    async def _read_start(self) -> pb.VerifyStart:
        seconds = self._limits.start_seconds
        try:
            async with asyncio.timeout(seconds):
                first = await self._read()
        except TimeoutError:
            raise InvalidFieldError("start", f"it must come within {seconds:g} s") from None
        if first is None or not first.HasField("start"):
            raise InvalidFieldError("start", "the first message must be a start message")
        return first.start

    async def _read(self) -> pb.VerifyRequest | None:
        """Returns the next message, or None once the caller has half-closed the call."""
        data = await self._context.read()
        return None if data is grpc.aio.EOF else await parse_message(pb.VerifyRequest, data)

    async def _read_windows(self, generation: Generation) -> None:
        await self._has_started.wait()
        while (message := await self._read()) is not None:
            if not message.HasField("window"):
                raise InvalidFieldError("window", "every message after the first must be a window")
            self._offer(generation, message.window)
        generation.stop_waiting()

    def _offer(self, generation: Generation, window: pb.Window) -> None:
        batch = as_batch(window, generation.wire_id)
        check_shape(batch)
        errors = self._dispatcher.offer_windows(batch, [generation], bool(window.confidences))
        if errors:
            raise errors[0]

    async def _send_heartbeats(self, generation: Generation, interval: float | None) -> None:
        await self._has_started.wait()
        while interval is not None:
            num_written = self._outbox.num_written
            await asyncio.sleep(interval)
            if self._outbox.is_idle and self._outbox.num_written == num_written:
                heartbeat = pb.Heartbeat(
                    progress=self._dispatcher.progress(),
                    queued=generation.is_queued,
                    stopping=not self._limiter.is_open,
                )
                self._outbox.put(pb.VerifyResponse(heartbeat=heartbeat))
                await self._outbox.wait_until_written()

    async def send_started(self, generation: Generation, started: pb.VerifyStarted) -> None:
        self._outbox.put(pb.VerifyResponse(started=started))
        await self._outbox.wait_until_written()
        self._has_started.set()

    def send_preempted(self, generation: Generation) -> None:
        """`Verify` has no message for this. Its verdicts count the preemptions."""

    def send_admitted(self, generation: Generation) -> None:
        """`Verify` has no message for this. Its heartbeats say whether the request is queued."""

    def send_prompt_logprobs(self, generation: Generation, piece: pb.PromptLogprobs) -> None:
        self._put_output(generation, pb.VerifyResponse(prompt_logprobs=piece))

    def send_verdicts(
        self, generations: Sequence[Generation], verdicts: Verdicts, outlook: Outlook
    ) -> None:
        verdict = wire.verdict_message(verdicts, 0, outlook)
        self._put_output(generations[0], pb.VerifyResponse(verdict=verdict))

    def _put_output(self, generation: Generation, message: pb.VerifyResponse) -> None:
        self._outbox.put(message)
        if self._outbox.is_full:
            generation.leave_engine()

    async def wait_until_read(self) -> None:
        await self._outbox.wait_until_written()
