"""One stay of a generation on one verifier."""

from __future__ import annotations

import asyncio
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass

import grpc

from draftwire import tracing
from draftwire.durations import to_duration
from draftwire.errors import RequestError
from draftwire.revisions import ignored_field
from draftwire.transport import MAX_MESSAGE_BYTES
from draftwire.v1.verifier_pb2 import BatchStart, PromptLogprobs, VerifyStart, VerifyStarted
from draftwire_draft.fleet import routing
from draftwire_draft.fleet.replica import Replica
from draftwire_draft.generation.context import ServiceContext
from draftwire_draft.generation.draft_session import DraftSession
from draftwire_draft.generation.interruptions import Cause, Interruption
from draftwire_draft.generation.record import GenerationRecord
from draftwire_draft.generation.verify_call import Ending, VerifyCall
from draftwire_draft.text.processor import RequestProcessor
from draftwire_draft.text.prompt_logprobs import PromptLogprobQueue
from draftwire_draft.text.records import Commit
from draftwire_draft.text.transcript import Transcript
from draftwire_serving.listener import VERIFIER_SERVICE
from draftwire_serving.telemetry.calls import Call
from draftwire_serving.wire import MalformedMessageError
from draftwire_speculation.proposer import ProposalContext

# An attempt has this name in traces, whichever RPC carries it.
_SPAN_NAME = f"{VERIFIER_SERVICE}/Verify"
# Room in a message for all that goes with a start.
_ENVELOPE_BYTES = 1 << 16


@dataclass(frozen=True)
class PreparedRequest:
    """A request that has been tokenized for one model."""

    target: RequestProcessor
    start: VerifyStart
    transcript: Transcript
    proposal_context: ProposalContext
    conversation_key: str
    prompt_logprobs: PromptLogprobQueue | None


class Attempt:
    """Lives from a start message until the generation finishes or loses that verifier.

    The call runs the `on_` methods, which never wait. They put tokens in the transcript, and wake
    the generation's task only when it has something to do.
    """

    def __init__(
        self,
        context: ServiceContext,
        prepared: PreparedRequest,
        replica: Replica,
        record: GenerationRecord,
    ) -> None:
        self.replica = replica
        self.was_accepted = False
        self.has_ended = False
        self.failure: Interruption | Exception | None = None
        self._id = next(context.attempt_ids)
        self._context = context
        self._prepared = prepared
        self._transcript = prepared.transcript
        self._record = record
        self._report = record.report
        self._max_undelivered = context.limits.max_undelivered_tokens
        self._resources = AsyncExitStack()
        self._call: VerifyCall | None = None
        self._session: DraftSession | None = None
        self._started_at = 0.0
        self._has_tokens = False
        self._code = grpc.StatusCode.CANCELLED
        self._wakeup = asyncio.Event()

    @property
    def vocabulary_size(self) -> int:
        return self._prepared.target.info.vocabulary_size

    async def start(self, client_call: Call, affinity: str) -> None:
        """Sends the start message, and returns once the verifier has taken it or the attempt has ended."""
        span = tracing.start_client_span(client_call.tracer, _SPAN_NAME, client_call.context)
        span.set_attributes(tracing.server_attributes(self.replica.name))
        self._resources.callback(lambda: tracing.end_client_span(span, self._code))
        self.replica.streams += 1
        self._resources.callback(self._leave_replica)

        self._report.stopwatch.sent()
        message = self._start_message()
        message.metadata.update(tracing.carried(span, client_call.request_id, client_call.context))
        message.metadata.update(self.replica.credentials.metadata())
        if (time_left := client_call.time_left) is not None:
            message.timeout.CopyFrom(to_duration(time_left))
        finding_call = self._context.connections.call_for(self.replica, affinity, message)
        self._call = await self._resources.enter_async_context(finding_call)
        self._started_at = time.monotonic()
        self._call.start(message, self)
        await self.wait()

    async def wait(self) -> None:
        """Returns when it is the generation's turn to write, or the attempt has ended."""
        if not self.has_ended:
            await self._wakeup.wait()
            self._wakeup.clear()

    async def close(self) -> None:
        """Stops the generation on its verifier, if it still runs there."""
        self._end()
        await self._resources.aclose()

    def on_started(self, started: VerifyStarted) -> None:
        if self.was_accepted:
            raise MalformedMessageError("a generation was started twice")
        if field := ignored_field(self._prepared.start, started.revision):
            # Another verifier may be newer, so this counts as having no room.
            message = f"{field}: the verifier is too old for it"
            self.on_lost(Interruption(Cause.BUSY, message, grpc.StatusCode.UNIMPLEMENTED))
            return
        assert self._call
        self._report.taken(self.replica.name, self._call.verifier_id)
        self.was_accepted = True
        self._wakeup.set()
        if self._session:
            round_trip = time.monotonic() - self._started_at
            self._context.drafter.open(self._session, self._call, started, round_trip)

    def on_admitted(self) -> None:
        self._report.admitted()

    def on_preempted(self) -> None:
        self._report.preempted()

    def on_prompt_logprobs(self, piece: PromptLogprobs) -> None:
        if self._prepared.prompt_logprobs is None:
            raise MalformedMessageError("prompt logprobs came that were not asked for")
        self._prepared.prompt_logprobs.put(piece)
        self._context.pacer.ask_urgently(self._wakeup.set)

    def on_commit(self, commit: Commit) -> None:
        """Runs for each generation in each pass, so its usual path must stay short."""
        transcript = self._transcript
        has_asked_for_turn = transcript.undelivered_tokens > 0
        self._report.committed(commit)
        if self._record.is_traced:
            self._record.verified(commit)
        try:
            transcript.add(commit)
        except Exception as error:
            # It belongs to this generation alone, and not to the call that the others share.
            self._fail(error, grpc.StatusCode.CANCELLED)
            return
        if transcript.is_complete:
            self._report.completed()
            # If a stop string completed it, the verifier sees a cancellation.
            self._code = grpc.StatusCode.OK if commit.finish_reason else grpc.StatusCode.CANCELLED
            self._end()
            self._context.pacer.ask_urgently(self._wakeup.set)
        elif not self._has_tokens:
            self._has_tokens = True
            self._context.pacer.ask_urgently(self._wakeup.set)
        elif transcript.undelivered_tokens >= self._max_undelivered:
            message = "the client reads slowly"
            self.on_lost(Interruption(Cause.SLOW_CLIENT, message, grpc.StatusCode.CANCELLED))
        elif not has_asked_for_turn:
            self._context.pacer.ask(self._wakeup.set)

    def on_verifier_stopping(self) -> None:
        fingerprints = [self._prepared.start.model_fingerprint]
        if routing.has_untried(self._context.fleet.replicas, fingerprints, [self.replica]):
            message = "the verifier is stopping"
            self.on_lost(Interruption(Cause.HANDED_OVER, message, grpc.StatusCode.CANCELLED))

    def on_lost(self, ending: Ending) -> None:
        failure = ending.relayed_from("verifier") if isinstance(ending, RequestError) else ending
        if isinstance(ending, Interruption):
            self._report.left_verifier(for_slow_client=ending.cause == Cause.SLOW_CLIENT)
        self._fail(failure, ending.code)

    def _start_message(self) -> BatchStart:
        prepared = self._prepared
        if prepared.prompt_logprobs:
            prepared.prompt_logprobs.ask_for_rest(prepared.start)
        message = BatchStart(id=self._id, start=prepared.start)
        message.start.output_token_ids[:] = self._transcript.output_ids
        # gRPC would refuse a larger message by ending the call, with all its other generations.
        if message.ByteSize() > MAX_MESSAGE_BYTES - _ENVELOPE_BYTES:
            problem = (
                f"the tokenized request is over a message's limit of {MAX_MESSAGE_BYTES} bytes"
            )
            raise RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, problem)
        info = prepared.target.info
        session = DraftSession(
            request_id=self._id,
            start=message.start,
            verifier=self.replica.models.get(info.fingerprint, info),
            context=prepared.proposal_context,
            model_fits=not prepared.target.mismatch,
            record=self._record,
        )
        drafter = self._context.drafter
        if drafter.accepts(session):
            self._session = session
            message.start.max_wait.CopyFrom(to_duration(drafter.first_wait(session)))
            message.separate_hardware = drafter.has_separate_hardware(session)
        if drafter.switches_head_off(session):
            message.start.speculation.max_draft_tokens = 0
        return message

    def _fail(self, failure: Interruption | Exception, code: grpc.StatusCode) -> None:
        self.failure = failure
        self._code = code
        self._end()
        self._wakeup.set()

    def _end(self) -> None:
        self.has_ended = True
        self._context.drafter.close(self._id)
        if self._call:
            self._call.cancel(self._id)

    def _leave_replica(self) -> None:
        self.replica.streams -= 1
