"""The `VerifyBatch` RPC: a call that carries any number of generations."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import Any, NamedTuple

import grpc

from draftwire.errors import InvalidFieldError, RequestError
from draftwire.v1 import verifier_pb2 as pb
from draftwire_serving import wire
from draftwire_serving.limiter import StreamLimiter
from draftwire_serving.options import check_count
from draftwire_serving.parsing import parse_message
from draftwire_serving.tasks import run_together
from draftwire_serving.telemetry.calls import Call
from draftwire_speculation.pricing import Outlook
from draftwire_speculation.windows import Verdicts
from draftwire_verifier.api.admission import heartbeat_seconds
from draftwire_verifier.api.dispatcher import Dispatcher
from draftwire_verifier.api.generation import Generation
from draftwire_verifier.api.outbox import Outbox
from draftwire_verifier.api.verify_stream import CallLimits
from draftwire_verifier.api.window_checks import check_shape

ServeGeneration = Callable[
    [pb.BatchStart, Callable[[Call], Coroutine[Any, Any, None]]], Awaitable[None]
]
"""Runs a generation as a call of its own: its token is checked, and it gets a span and a place."""

# How often a call checks whether it is idle, or its verifier is stopping.
_WATCH_SECONDS = 0.1
# After so many starts or failures, the event loop gets a turn, and their answers a new message.
_STARTS_AT_ONCE = 64
# A message may have a window for each open generation, and for so many that have just ended.
_SPARE_WINDOWS = 4096
# A piece of a prompt's logprobs has up to 50 KiB, so this many keep a message well within its limit.
_PIECES_AT_ONCE = 64
# gRPC allows a call's metadata this much, and a start's metadata stands in for that.
_MAX_METADATA_BYTES = 16 << 10


def _check_metadata(start: pb.BatchStart) -> None:
    if start.ByteSize() - start.start.ByteSize() > _MAX_METADATA_BYTES:
        raise InvalidFieldError("starts.metadata", f"the limit is {_MAX_METADATA_BYTES} bytes")


def _has_verdicts(message: pb.VerifyBatchResponse) -> bool:
    return message.HasField("verdicts")


class _Open(NamedTuple):
    task: asyncio.Task[None]
    generation: Generation

    @property
    def is_ending(self) -> bool:
        return self.generation.has_ended or self.task.cancelling() > 0


class VerifyBatch:
    """Runs each generation in a task of its own. Windows and verdicts pass those tasks by."""

    def __init__(
        self,
        context: Any,
        dispatcher: Dispatcher,
        limiter: StreamLimiter,
        limits: CallLimits,
        serve_generation: ServeGeneration,
    ) -> None:
        self._context = context
        self._dispatcher = dispatcher
        self._limiter = limiter
        self._limits = limits
        self._serve_generation = serve_generation
        self._outbox: Outbox[pb.VerifyBatchResponse] = Outbox(context, limits.max_unread)
        self._open: dict[int, _Open] = {}
        self._heartbeat_interval: float | None = None
        self._is_half_closed = False

    async def run(self, verifier_id: str) -> None:
        self._outbox.put(pb.VerifyBatchResponse(verifier_id=verifier_id))
        try:
            await run_together(self._watch(), self._outbox.write_forever(), self._read())
        finally:
            tasks = [entry.task for entry in self._open.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _watch(self) -> None:
        """Sends heartbeats, and returns when the call has no generation and will get no more."""
        last_heartbeat = last_busy = time.monotonic()
        while True:
            await asyncio.sleep(min(_WATCH_SECONDS, self._heartbeat_interval or _WATCH_SECONDS))
            now = time.monotonic()
            if self._open or not self._outbox.is_idle:
                last_busy = now
            elif (
                self._is_half_closed
                or not self._limiter.is_open
                or now - last_busy > self._limits.idle_seconds
            ):
                return
            interval = self._heartbeat_interval
            if self._open and interval and now - last_heartbeat >= interval:
                last_heartbeat = now
                self._send_heartbeat()

    def _send_heartbeat(self) -> None:
        heartbeat = pb.BatchHeartbeat(
            progress=self._dispatcher.progress(),
            queued=[wire_id for wire_id, entry in self._open.items() if entry.generation.is_queued],
            stopping=not self._limiter.is_open,
        )
        self._next_message().heartbeat.CopyFrom(heartbeat)

    async def _read(self) -> None:
        while (data := await self._context.read()) is not grpc.aio.EOF:
            request = await parse_message(pb.VerifyBatchRequest, data, {"starts": wire.MAX_STARTS})
            check_count("starts", len(request.starts), wire.MAX_STARTS)
            if request.HasField("heartbeat_interval"):
                self._heartbeat_interval = heartbeat_seconds(request.heartbeat_interval)
            for entry in filter(None, map(self._open.get, request.cancelled)):
                if not entry.task.cancelling():
                    entry.task.cancel()
            for first in range(0, len(request.starts), _STARTS_AT_ONCE):
                await self._make_way_for_starts()
                for start in request.starts[first : first + _STARTS_AT_ONCE]:
                    self._start(start)
            if request.HasField("windows"):
                self._offer(request.windows)
        self._is_half_closed = True
        for entry in self._open.values():
            entry.generation.stop_waiting()

    async def _make_way_for_starts(self) -> None:
        await asyncio.sleep(0)
        # New generations may need the places, or the ids, of those that have ended.
        if ending := [entry.task for entry in self._open.values() if entry.is_ending]:
            await asyncio.wait(ending)
        # Refusals must not pile up for a caller that does not read them.
        if self._outbox.is_full:
            await self._outbox.wait_until_written()

    def _start(self, start: pb.BatchStart) -> None:
        if start.id in self._open:
            raise InvalidFieldError("starts.id", f"generation {start.id} is already open")
        generation = Generation(self._dispatcher, self, start.start, start.id)
        task = asyncio.create_task(self._serve(start, generation))
        task.add_done_callback(partial(self._forget, start.id))
        self._open[start.id] = _Open(task, generation)

    def _forget(self, wire_id: int, task: asyncio.Task[None]) -> None:
        del self._open[wire_id]

    async def _serve(self, start: pb.BatchStart, generation: Generation) -> None:
        try:
            _check_metadata(start)
            await self._serve_generation(start, partial(self._generate, start, generation))
        except RequestError as error:
            status = error.to_status().SerializeToString()
            self._next_message().failures.add(id=start.id, status=status)

    async def _generate(self, start: pb.BatchStart, generation: Generation, call: Call) -> None:
        if start.start.HasField("heartbeat_interval"):
            raise InvalidFieldError("start.heartbeat_interval", "set it on the call instead")
        try:
            async with asyncio.timeout(call.time_left):
                await generation.run(call, start.separate_hardware)
        except TimeoutError:
            code = grpc.StatusCode.DEADLINE_EXCEEDED
            raise RequestError(code, "the deadline has passed") from None

    def _offer(self, batch: pb.WindowBatch) -> None:
        if len(batch.ids) > (limit := self._limiter.limit + _SPARE_WINDOWS):
            raise InvalidFieldError(
                "window.ids", f"has {len(batch.ids)} values; the limit is {limit}"
            )
        check_shape(batch)
        entries = map(self._open.get, batch.ids)
        generations = [entry.generation if entry else None for entry in entries]
        for index, error in self._dispatcher.offer_windows(batch, generations).items():
            if generation := generations[index]:
                generation.fail(error)

    def _next_message(
        self, is_closed: Callable[[pb.VerifyBatchResponse], object] = lambda last: False
    ) -> pb.VerifyBatchResponse:
        """Returns the last message that waits, so that what happens together leaves together.

        A new one begins if that `is_closed`, as when it has a part that would apply too late.
        """
        message = self._outbox.last
        if message is None or len(message.failures) >= _STARTS_AT_ONCE or is_closed(message):
            message = pb.VerifyBatchResponse()
            self._outbox.put(message)
        return message

    async def send_started(self, generation: Generation, started: pb.VerifyStarted) -> None:
        self._next_message().started.add(id=generation.wire_id, started=started)
        await self._outbox.wait_until_written()

    def send_preempted(self, generation: Generation) -> None:
        message = self._next_message(lambda last: last.admitted or _has_verdicts(last))
        message.preempted.append(generation.wire_id)

    def send_admitted(self, generation: Generation) -> None:
        self._next_message(_has_verdicts).admitted.append(generation.wire_id)

    def send_prompt_logprobs(self, generation: Generation, piece: pb.PromptLogprobs) -> None:
        message = self._next_message(lambda last: len(last.prompt_logprobs) >= _PIECES_AT_ONCE)
        message.prompt_logprobs.append(piece)
        if self._outbox.is_full:
            generation.leave_engine()

    def send_verdicts(
        self, generations: Sequence[Generation], verdicts: Verdicts, outlook: Outlook
    ) -> None:
        wire_ids = [generation.wire_id for generation in generations]
        wire.write_verdicts(self._next_message(_has_verdicts).verdicts, wire_ids, verdicts, outlook)
        if self._outbox.is_full:
            for generation in generations:
                generation.leave_engine()

    async def wait_until_read(self) -> None:
        await self._outbox.wait_until_written()
