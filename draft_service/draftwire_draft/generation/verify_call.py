"""A call to a verifier: `VerifyBatch` with any number of generations, or `Verify` with one."""

from __future__ import annotations

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Protocol

import grpc
from google.rpc.status_pb2 import Status

from draftwire import transport
from draftwire.durations import to_duration, to_seconds
from draftwire.errors import RequestError
from draftwire.v1 import verifier_pb2 as pb
from draftwire_accept.ragged import Ints
from draftwire_draft.fleet.replica import Replica
from draftwire_draft.fleet.routing import AFFINITY_HEADER
from draftwire_draft.generation.interruptions import Cause, Interruption, classify, classify_rpc
from draftwire_draft.text.records import Commit
from draftwire_serving import wire
from draftwire_serving.parsing import SMALL_BYTES
from draftwire_serving.tasks import run_together
from draftwire_speculation.pricing import Outlook
from draftwire_speculation.windows import Verdicts, Windows

logger = logging.getLogger(__name__)

# A verifier counts as stalled once it has missed this many heartbeats.
_HEARTBEATS_IN_A_STALL = 4
# How an older verifier refuses VerifyBatch, and how a mesh's policy that lists the older RPCs does.
_UNKNOWN_RPC_CODES = (grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.PERMISSION_DENIED)

Ending = Interruption | RequestError
ReportVerdicts = Callable[[Verdicts, Outlook], None]


@dataclass(frozen=True)
class CallSettings:
    stall_timeout: float
    idle_seconds: float  # how long a call with no generation stays open
    clock: Callable[[], float]

    @property
    def heartbeat_interval(self) -> float:
        return self.stall_timeout / _HEARTBEATS_IN_A_STALL


class Passenger(Protocol):
    """A generation, as the call that carries it sees it."""

    @property
    def vocabulary_size(self) -> int: ...

    def on_started(self, started: pb.VerifyStarted) -> None: ...

    def on_admitted(self) -> None: ...

    def on_preempted(self) -> None: ...

    def on_prompt_logprobs(self, piece: pb.PromptLogprobs) -> None: ...

    def on_commit(self, commit: Commit) -> None: ...

    def on_verifier_stopping(self) -> None:
        """The generation is still queued, on a verifier that is in its grace period."""

    def on_lost(self, ending: Ending) -> None:
        """The generation has failed, or the call has."""


def commits_of(verdicts: Verdicts) -> list[Commit]:
    """Splits a batch's verdicts by generation."""
    logprobs = verdicts.logprobs
    return list(
        map(
            Commit,
            verdicts.committed(),
            verdicts.num_accepted.tolist(),
            verdicts.num_verified.tolist(),
            verdicts.finish_reasons.tolist(),
            verdicts.cached_tokens.tolist(),
            verdicts.seconds_before_pass.tolist(),
            repeat(verdicts.pass_seconds),
            logprobs.by_token(verdicts.num_tokens) if logprobs else repeat(()),
            _as_bytes(verdicts.verified_sources, verdicts.num_verified),
            _as_bytes(verdicts.accepted_sources, verdicts.num_accepted),
        )
    )


def _as_bytes(table: Ints | None, counts: Ints) -> Iterable[bytes]:
    """Returns the first `counts` bytes of each row."""
    if table is None:
        return repeat(b"")
    data = table.tobytes()
    starts = range(0, len(data), table.shape[1])
    return [
        data[start : start + count] for start, count in zip(starts, counts.tolist(), strict=True)
    ]


class VerifyCall(ABC):
    """Writes to a verifier, hands its answers to the drafter and the generations, and notices a stall.

    Only `run` waits. The other methods queue a message, so no generation can hold up another.
    """

    def __init__(
        self, replica: Replica, rpc: Any, settings: CallSettings, report: ReportVerdicts
    ) -> None:
        self.replica = replica
        self.verifier_id = replica.name  # until the verifier names itself
        self.answered = asyncio.Event()  # it has had a message, or has ended
        self.is_retired = False  # it takes no new generation, and closes after its last
        self.is_held = False  # it stays open although it is idle
        self._rpc = rpc
        self._settings = settings
        self._report = report
        self._passengers: dict[int, Passenger] = {}
        self._outbox: deque[Any] = deque()
        self._has_work = asyncio.Event()
        self._ending: Ending | None = None
        # A call reaches one model, which is known once the verifier has taken a generation.
        self._vocabulary_size = wire.ANY_VOCABULARY_SIZE
        # When the verifier was last heard, or an idle call was given a generation.
        self._active_at = settings.clock()

    @property
    def num_generations(self) -> int:
        return len(self._passengers)

    def start(self, start: pb.BatchStart, passenger: Passenger) -> None:
        """Opens a generation. If the call has already ended, the generation ends in the same way."""
        if self._ending:
            passenger.on_lost(self._ending)
            return
        if not self._passengers:
            self._active_at = self._settings.clock()
        self._passengers[start.id] = passenger
        self._send_start(start)

    def cancel(self, generation_id: int) -> None:
        """Stops a generation. One that has ended is passed over."""
        if self._remove(generation_id):
            self._send_cancel(generation_id)

    def retire(self) -> None:
        self.is_retired = True
        self._has_work.set()

    @abstractmethod
    def send_windows(self, windows: Windows) -> None: ...

    @abstractmethod
    def _send_start(self, start: pb.BatchStart) -> None: ...

    @abstractmethod
    def _send_cancel(self, generation_id: int) -> None: ...

    @abstractmethod
    def _as_batch(self, response: Any) -> pb.VerifyBatchResponse: ...

    async def run(self) -> None:
        """Serves the call until it ends, and then tells the generations that were still on it."""
        message = "the verifier ended the call without finishing"
        ending: Ending = Interruption(Cause.BROKEN, message, grpc.StatusCode.UNKNOWN)
        try:
            await run_together(self._read(), self._write(), self._watch())
        except _StallError as stall:
            ending = Interruption.stall(str(stall))
        except wire.MalformedMessageError as error:
            message = f"the verifier broke the protocol: {error}"
            ending = Interruption(Cause.BROKEN, message, grpc.StatusCode.INTERNAL)
        except grpc.aio.AioRpcError as failure:
            ending = self._classify(failure)
        except Exception:
            logger.exception("The call to the verifier at %s failed.", self.replica.name)
        finally:
            self._rpc.cancel()
            self._ending = ending
            self.is_retired = True
            self.answered.set()
            while self._passengers:
                self._passengers.pop(next(iter(self._passengers))).on_lost(ending)

    def _classify(self, failure: grpc.aio.AioRpcError) -> Ending:
        return classify_rpc(failure)

    def _remove(self, generation_id: int) -> Passenger | None:
        passenger = self._passengers.pop(generation_id, None)
        if self.is_retired:
            self._has_work.set()
        return passenger

    def _put(self, message: Any) -> None:
        self._outbox.append(message)
        self._has_work.set()

    async def _write(self) -> None:
        while self._outbox or self._passengers or not self.is_retired:
            if self._outbox:
                await transport.send(self._rpc, self._outbox.popleft())
            else:
                self._has_work.clear()
                await self._has_work.wait()
        # A cancel would show as a reset in the verifier's and proxies' counts.
        await transport.half_close(self._rpc)

    async def _watch(self) -> None:
        """Raises if the verifier owes an answer and is silent. Retires the call if it is idle."""
        settings = self._settings
        while True:
            await asyncio.sleep(min(settings.heartbeat_interval, settings.idle_seconds) / 2)
            quiet_seconds = settings.clock() - self._active_at
            if self._passengers or self.is_retired or not self.answered.is_set():
                if quiet_seconds > settings.stall_timeout:
                    raise _StallError(f"the verifier was silent for {settings.stall_timeout:g} s")
            elif self.is_held:
                self._active_at = settings.clock()
            elif quiet_seconds > settings.idle_seconds:
                self._active_at = settings.clock()
                self.retire()

    async def _read(self) -> None:
        async for response in self._rpc:
            self._active_at = self._settings.clock()
            self._take(self._as_batch(response))

    def _take(self, response: pb.VerifyBatchResponse) -> None:
        if not self.answered.is_set():
            self.verifier_id = response.verifier_id or self.verifier_id
            self.answered.set()
        for entry in response.started:
            self._check_progress(entry.started.progress)
            if passenger := self._passengers.get(entry.id):
                self._vocabulary_size = passenger.vocabulary_size
                passenger.on_started(entry.started)
        for passenger in self._passengers_of(response.preempted):
            passenger.on_preempted()
        for passenger in self._passengers_of(response.admitted):
            passenger.on_admitted()
        for piece in response.prompt_logprobs:
            for passenger in self._passengers_of([piece.id]):
                passenger.on_prompt_logprobs(piece)
        if response.verdicts.ids:
            self._take_verdicts(response.verdicts)
        for failure in response.failures:
            self._take_failure(failure)
        if response.HasField("heartbeat"):
            self._take_heartbeat(response.heartbeat)

    def _passengers_of(self, generation_ids: Iterable[int]) -> Iterable[Passenger]:
        """Passes over the generations that have ended."""
        return filter(None, map(self._passengers.get, generation_ids))

    def _take_verdicts(self, message: pb.VerdictBatch) -> None:
        verdicts = wire.read_verdicts(message, self._vocabulary_size)
        # The drafter comes first, because the verifier may be waiting for its windows.
        self._report(verdicts, wire.read_outlook(message.outlook))
        find = self._passengers.get
        for generation_id, commit in zip(verdicts.request_ids, commits_of(verdicts), strict=True):
            passenger = self._remove(generation_id) if commit.finish_reason else find(generation_id)
            if passenger:
                passenger.on_commit(commit)

    def _take_failure(self, failure: pb.BatchFailure) -> None:
        status = Status.FromString(failure.status)
        error = RequestError.from_status(status)
        ending = classify(error or RequestError(grpc.StatusCode.UNAVAILABLE, status.message))
        if ending.code == grpc.StatusCode.UNAVAILABLE:
            # The verifier is stopping or hung, and a new call may reach another.
            self.retire()
        if passenger := self._remove(failure.id):
            passenger.on_lost(ending)

    def _take_heartbeat(self, heartbeat: pb.BatchHeartbeat) -> None:
        self._check_progress(heartbeat.progress)
        if heartbeat.stopping:
            self.retire()
            for passenger in self._passengers_of(heartbeat.queued):
                passenger.on_verifier_stopping()

    def _check_progress(self, progress: pb.Progress) -> None:
        if (age := to_seconds(progress.step_age)) > self._settings.stall_timeout:
            raise _StallError(f"the verifier has been in one pass for {age:.0f} s")


class _StallError(Exception):
    pass


class BatchCall(VerifyCall):
    """A `VerifyBatch` call. What is queued while a write is under way shares the next message."""

    def __init__(
        self, replica: Replica, affinity: str, settings: CallSettings, report: ReportVerdicts
    ) -> None:
        metadata = (*replica.credentials.metadata(), (AFFINITY_HEADER, affinity))
        super().__init__(replica, replica.stub.VerifyBatch(metadata=metadata), settings, report)
        self._put(
            pb.VerifyBatchRequest(heartbeat_interval=to_duration(settings.heartbeat_interval))
        )

    def send_windows(self, windows: Windows) -> None:
        message = self._message(lambda last: not last.HasField("windows"))
        wire.write_windows(message.windows, windows)

    def _send_start(self, start: pb.BatchStart) -> None:
        # A message that passed one of the verifier's limits would end the whole call.
        room = SMALL_BYTES - start.ByteSize()

        def has_room(last: pb.VerifyBatchRequest) -> bool:
            return len(last.starts) < wire.MAX_STARTS and last.ByteSize() < room

        self._message(has_room).starts.append(start)

    def _send_cancel(self, generation_id: int) -> None:
        # A message's cancellations apply before its starts, which could include this generation's.
        self._message(lambda last: not last.starts).cancelled.append(generation_id)

    def _message(self, can_share: Callable[[pb.VerifyBatchRequest], bool]) -> pb.VerifyBatchRequest:
        """Returns the last message that waits if it can take more, or else a new one."""
        if not (self._outbox and can_share(self._outbox[-1])):
            self._put(pb.VerifyBatchRequest())
        message: pb.VerifyBatchRequest = self._outbox[-1]
        return message

    def _as_batch(self, response: pb.VerifyBatchResponse) -> pb.VerifyBatchResponse:
        return response

    def _classify(self, failure: grpc.aio.AioRpcError) -> Ending:
        if self.answered.is_set() or failure.code() not in _UNKNOWN_RPC_CODES:
            return classify_rpc(failure)
        if self.replica.refused_batch_at is None:
            logger.warning(
                "The verifier at %s refuses VerifyBatch (%s), so each generation gets a Verify call. "
                "That is slower under load: upgrade the verifier, or allow the method in the mesh.",
                self.replica.name,
                failure.code().name,
            )
        self.replica.refused_batch_at = self._settings.clock()
        return Interruption(Cause.NO_BATCH_RPC, "the verifier refuses VerifyBatch", failure.code())


class SingleCall(VerifyCall):
    """A `Verify` call, for a verifier that has no `VerifyBatch`. It is read as a batch of one."""

    def __init__(
        self,
        replica: Replica,
        affinity: str,
        settings: CallSettings,
        report: ReportVerdicts,
        start: pb.BatchStart,
    ) -> None:
        rpc = replica.stub.Verify(
            metadata=(*start.metadata.items(), (AFFINITY_HEADER, affinity)),
            timeout=to_seconds(start.timeout) if start.HasField("timeout") else None,
        )
        super().__init__(replica, rpc, settings, report)
        self._generation_id = start.id

    def send_windows(self, windows: Windows) -> None:
        self._put(pb.VerifyRequest(window=wire.window_message(windows)))

    def _send_start(self, start: pb.BatchStart) -> None:
        message = pb.VerifyRequest(start=start.start)
        message.start.heartbeat_interval.CopyFrom(to_duration(self._settings.heartbeat_interval))
        self._put(message)
        self.retire()

    def _send_cancel(self, generation_id: int) -> None:
        self._rpc.cancel()

    def _as_batch(self, response: pb.VerifyResponse) -> pb.VerifyBatchResponse:
        batch = pb.VerifyBatchResponse()
        match response.WhichOneof("message"):
            case "started":
                batch.started.add(id=self._generation_id, started=response.started)
            case "prompt_logprobs":
                response.prompt_logprobs.id = self._generation_id
                batch.prompt_logprobs.append(response.prompt_logprobs)
            case "verdict":
                batch.verdicts.CopyFrom(
                    wire.verdict_as_batch(response.verdict, self._generation_id)
                )
            case "heartbeat":
                batch.heartbeat.progress.CopyFrom(response.heartbeat.progress)
                batch.heartbeat.stopping = response.heartbeat.stopping
                if response.heartbeat.queued:
                    batch.heartbeat.queued.append(self._generation_id)
        return batch
