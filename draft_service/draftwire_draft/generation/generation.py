"""One generation, carried from verifier to verifier until it finishes."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import grpc
from opentelemetry.trace import Span

from draftwire import tracing
from draftwire.durations import to_duration
from draftwire.errors import InvalidFieldError, RequestError
from draftwire.recovery import Recovery
from draftwire.v1.generation_pb2 import GenerateRequest, GenerateResponse, GenerationStart
from draftwire.v1.verifier_pb2 import Verdict, VerifyStart
from draftwire_draft.fleet import routing
from draftwire_draft.fleet.fleet import Fleet
from draftwire_draft.fleet.replica import Replica
from draftwire_draft.generation.draft_session import Drafting, Speculation
from draftwire_draft.generation.record import GenerationRecord
from draftwire_draft.generation.verify_call import Cause, InterruptedStreamError, VerifyCall
from draftwire_draft.text.processor import RequestProcessor
from draftwire_draft.text.transcript import Transcript
from draftwire_serving.config import DraftConfig
from draftwire_serving.listener import VERIFIER_SERVICE
from draftwire_serving.options import stop_ids
from draftwire_serving.telemetry.calls import Call
from draftwire_speculation.proposers.hints import Guidance

logger = logging.getLogger(__name__)

NEW_REQUEST_PATIENCE = 3.0  # seconds; its client has lost nothing, and may know a better place
_HEARTBEATS_IN_A_STALL = 4
_MISSES_OF_A_MODEL = 4  # behind a proxy, before a new request settles for another model
_RETRY_SECONDS = 1.0

Write = Callable[[GenerateResponse], Awaitable[None]]


@dataclass(frozen=True)
class ServiceContext:
    """What all generations share."""

    config: DraftConfig
    fleet: Fleet
    router: routing.Router
    drafting: Drafting
    text_thread: ThreadPoolExecutor  # its own, so that replies never queue behind long prompts


@dataclass(frozen=True)
class _Prepared:
    target: RequestProcessor
    start: VerifyStart  # its output ids grow with the reply, so it always resumes from there
    transcript: Transcript
    guidance: Guidance
    key: str


def _cache_needed(start: VerifyStart) -> int:
    return len(start.prompt_token_ids) + max(
        start.stopping.max_tokens - 1, len(start.output_token_ids)
    )


class Generation:
    def __init__(
        self,
        backing: ServiceContext,
        request: GenerateRequest,
        call: Call,
        record: GenerationRecord,
    ) -> None:
        self._backing, self._request, self._call, self._record = backing, request, call, record
        self._fleet, self._recovery = backing.fleet, Recovery()
        self._prepared: _Prepared | None = None
        self._announced = False  # the client has `start`, so the model can no longer change
        self._tried: set[Replica] = set()
        self._misses: Counter[str] = Counter()
        self._setbacks = 0

    async def run(self, write: Write) -> None:
        request = self._request
        if (
            request.speculation.max_draft_tokens > 0 or request.prediction
        ) and not self._backing.drafting.drafter:
            field = "prediction" if request.prediction else "speculation.max_draft_tokens"
            raise InvalidFieldError(field, "this service has no draft model or lookup")
        while True:
            try:
                return await self._attempt(await self._prepare(), write)
            except InterruptedStreamError as interruption:
                if interruption.cause != Cause.SLOW_CLIENT:
                    self._check_hope(interruption)
                    await asyncio.sleep(self._recovery.backoff())

    @property
    def _fixed_model(self) -> str:
        if self._announced and self._prepared:
            return self._prepared.start.model_fingerprint
        return self._request.resume.model_fingerprint

    async def _prepare(self) -> _Prepared:
        avoided = [own for own, misses in self._misses.items() if misses >= _MISSES_OF_A_MODEL]
        fingerprint = self._fixed_model or routing.newest_model(self._fleet.replicas, avoided)
        if fingerprint is None:
            raise self._no_verifier()
        if self._prepared and self._prepared.start.model_fingerprint == fingerprint:
            return self._prepared
        if (target := self._fleet.target(fingerprint)) is None:
            raise RequestError(
                grpc.StatusCode.FAILED_PRECONDITION,
                "resume.model_fingerprint: no verifier of this service has that model",
            )
        began = time.monotonic()
        prepared = await asyncio.to_thread(target.prepare, self._request)
        start, grammar = prepared.start, None
        if start.grammar:
            field = "structure" if self._request.HasField("structure") else "chat.tools"
            grammar = await target.grammars.compile(field, start.grammar)
            grammar.set_min_tokens(start.stopping.min_tokens, stop_ids(start.stopping, target.info))
        interval = self._backing.config.stall_timeout / _HEARTBEATS_IN_A_STALL
        start.heartbeat_interval.CopyFrom(to_duration(interval))
        self._record.prepared(began, target.info, start)
        key = routing.conversation_key(self._request, start.prompt_token_ids)
        self._prepared = _Prepared(
            target, start, prepared.transcript, Guidance(grammar, prepared.prediction), key
        )
        return self._prepared

    def _no_verifier(self) -> InterruptedStreamError:
        self._recovery.failed()
        return InterruptedStreamError(
            Cause.BROKEN, "no verifier answers", grpc.StatusCode.UNAVAILABLE
        )

    async def _attempt(self, prepared: _Prepared, write: Write) -> None:
        if prepared.transcript.stopped:  # resumed after its stop string
            await self._announce(prepared, write)
            await write(self._record.noted(prepared.transcript.respond(Verdict())))
            return
        fingerprint = prepared.start.model_fingerprint
        replica = self._backing.router.choose(
            self._fleet.replicas,
            fingerprint,
            prepared.key,
            self._tried,
            _cache_needed(prepared.start),
        )
        if replica is None:
            raise self._no_verifier()
        span = tracing.start_client_span(
            self._call.tracer, f"{VERIFIER_SERVICE}/Verify", self._call.context
        )
        span.set_attributes(tracing.server_attributes(replica.name))
        link = self._connect(prepared, replica, span)
        code = grpc.StatusCode.CANCELLED
        replica.streams += 1
        try:
            async with link.opened(prepared.start):
                self._backing.router.settle(prepared.key, replica)
                await self._announce(prepared, write)
                if await self._relay(prepared, link, write):
                    await link.let_finish()
                    code = grpc.StatusCode.OK
        except RequestError as error:
            code = error.code
            if link.accepted or not self._announced or code != grpc.StatusCode.INVALID_ARGUMENT:
                raise
            # Another verifier took this request, so this one differs, as in the size of its cache.
            refusal = InterruptedStreamError(Cause.BUSY, error.for_logs, code)
            self._note(refusal, replica, fingerprint, accepted=False)
            raise refusal from None
        except InterruptedStreamError as interruption:
            code = interruption.code
            self._note(interruption, replica, fingerprint, link.accepted)
            raise
        finally:
            replica.streams -= 1
            link.close()
            tracing.end_client_span(span, code)

    def _connect(self, prepared: _Prepared, replica: Replica, span: Span) -> VerifyCall:
        target, call = prepared.target, self._call
        # A proxy hashes this too. It changes after a setback, or the proxy would choose as before.
        affinity = f"{prepared.key}-{self._setbacks}" if self._setbacks else prepared.key
        metadata = (
            *tracing.carried(span, call.request_id, call.context),
            *replica.credentials.metadata(),
            (routing.AFFINITY_HEADER, affinity),
        )
        verifier = replica.models.get(target.info.fingerprint, target.info)
        speculation = Speculation(
            self._backing.drafting,
            self._record,
            prepared.start,
            verifier,
            not target.mismatch,
            prepared.guidance,
        )
        stream = replica.stub.Verify(timeout=call.time_left, metadata=metadata)
        can_move = partial(
            routing.untried, self._fleet.replicas, target.info.fingerprint, [replica]
        )
        return VerifyCall(stream, speculation, self._backing.config.stall_timeout, can_move)

    async def _announce(self, prepared: _Prepared, write: Write) -> None:
        if self._announced:
            return
        self._announced, start = True, prepared.start
        opening = GenerationStart(
            seed=start.sampling.seed,
            prompt_token_ids=start.prompt_token_ids,
            sampling=start.sampling,
            model_fingerprint=start.model_fingerprint,
            request_id=self._call.request_id,
        )
        await write(GenerateResponse(start=opening))

    async def _relay(self, prepared: _Prepared, link: VerifyCall, write: Write) -> bool:
        """Returns whether the verifier ended it too: a stop string is known only here."""
        loop, respond = asyncio.get_running_loop(), prepared.transcript.respond
        while True:
            verdict = await link.next_verdict()
            response = await loop.run_in_executor(self._backing.text_thread, respond, verdict)
            prepared.start.output_token_ids.extend(response.token_ids)
            self._recovery.progressed()
            self._tried.clear()
            await write(self._record.noted(response))
            if response.HasField("finish"):
                return bool(verdict.finish_reason)

    def _note(
        self, interruption: InterruptedStreamError, replica: Replica, model: str, accepted: bool
    ) -> None:
        cause = interruption.cause
        if cause == Cause.SLOW_CLIENT:
            return
        if self._call.is_overdue:
            raise RequestError(grpc.StatusCode.DEADLINE_EXCEEDED, "the deadline has passed")
        self._recovery.failed(was_taken=accepted, warned=cause == Cause.HANDED_OVER)
        self._tried.add(replica)
        self._setbacks += 1
        if cause in (Cause.BUSY, Cause.OTHER_MODEL):
            self._misses[model] += 1
        else:
            replica.suspect = True
        if accepted and not self._recovery.is_harmful:
            logger.warning("Failing over from %s: %s", replica.name, interruption)
            self._record.failed_over(cause)

    def _check_hope(self, interruption: InterruptedStreamError) -> None:
        """Raises unless another attempt is worth making."""
        if self._recovery.is_harmful:
            raise RequestError(
                grpc.StatusCode.ABORTED,
                f"the request lost two verifiers with no token between, so it may be the cause "
                f"({interruption})",
            )
        if routing.untried(self._fleet.replicas, self._fixed_model, self._tried):
            return
        if interruption.cause == Cause.BUSY and not self._announced:
            raise RequestError(interruption.code, str(interruption), _RETRY_SECONDS)
        patience = self._backing.config.failover_timeout
        if not self._announced:
            patience = min(patience, NEW_REQUEST_PATIENCE)
        if self._recovery.seconds > patience:
            raise RequestError(
                grpc.StatusCode.UNAVAILABLE,
                f"no verifier took the request for {patience:g} s ({interruption})",
                _RETRY_SECONDS,
            )
