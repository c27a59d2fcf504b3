"""One generation, carried from verifier to verifier until it finishes."""

from __future__ import annotations

import asyncio
import enum
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable

import grpc

from draftwire.errors import InvalidFieldError, RequestError
from draftwire.recovery import Recovery
from draftwire.revisions import REVISION
from draftwire.v1.generation_pb2 import GenerateRequest, GenerationStart
from draftwire_draft.fleet import routing
from draftwire_draft.fleet.replica import Replica
from draftwire_draft.generation.admission import RETRY_SECONDS
from draftwire_draft.generation.attempt import Attempt, PreparedRequest
from draftwire_draft.generation.context import ServiceContext
from draftwire_draft.generation.interruptions import Cause, Interruption
from draftwire_draft.generation.record import GenerationRecord
from draftwire_draft.text.prompt_logprobs import PromptLogprobQueue
from draftwire_draft.text.records import Response
from draftwire_serving.options import stop_ids
from draftwire_serving.telemetry.calls import Call
from draftwire_speculation.proposer import ProposalContext

logger = logging.getLogger(__name__)

# Behind a proxy, a new request misses its model this often before it settles for another.
_MISSES_OF_A_MODEL = 4
_NO_VERIFIER = Interruption(Cause.BROKEN, "no verifier answers", grpc.StatusCode.UNAVAILABLE)

Write = Callable[[Response], Awaitable[None]]


class State(enum.Enum):
    """Where a generation is. An error, or its client's cancellation, ends it in any state.

    PREPARING -> STARTING -> STREAMING -> FINISHED
       ^   |         |           |
       |   v         v           v
       +--------- RECOVERING ----+
    """

    PREPARING = enum.auto()  # choosing a model, and tokenizing the request for it
    STARTING = enum.auto()  # waiting for a verifier to take it
    STREAMING = enum.auto()  # passing the verifier's tokens to the client
    RECOVERING = enum.auto()  # it has no verifier, and decides whether to try again
    FINISHED = enum.auto()


class Generation:
    """Runs one request. Each state has a method, which returns the next state."""

    def __init__(
        self,
        context: ServiceContext,
        request: GenerateRequest,
        call: Call,
        record: GenerationRecord,
        write: Write,
    ) -> None:
        self.state = State.PREPARING
        self._context = context
        self._fleet = context.fleet
        self._request = request
        self._call = call
        self._record = record
        self._write = write
        self._prepared: PreparedRequest | None = None
        self._attempt: Attempt | None = None
        # Once the client has `start`, the model can no longer change.
        self._is_announced = False
        self._recovery = Recovery(context.clock)
        self._tried: set[Replica] = set()  # since the last token
        self._misses: Counter[str] = Counter()  # refusals, by the model's fingerprint
        self._setbacks = 0

    async def run(self) -> None:
        steps = {
            State.PREPARING: self._prepare,
            State.STARTING: self._start,
            State.STREAMING: self._stream,
            State.RECOVERING: self._recover,
        }
        try:
            with self._context.admission.tokenizing():
                self.state = await self._prepare()
            while self.state != State.FINISHED:
                self.state = await steps[self.state]()
        finally:
            await self._close_attempt()

    async def _prepare(self) -> State:
        avoided = [model for model, misses in self._misses.items() if misses >= _MISSES_OF_A_MODEL]
        fingerprint = self._fixed_model or routing.newest_model(
            self._fleet.replicas, avoided, self._eligible_models()
        )
        if fingerprint is None:
            return State.RECOVERING
        if self._prepared is None or self._prepared.start.model_fingerprint != fingerprint:
            self._prepared = await self._tokenize(fingerprint)
        if self._prepared.transcript.is_complete:
            # It was resumed after its stop string, so it needs no verifier.
            await self._announce(self._prepared)
            await self._respond(self._prepared)
            return State.FINISHED
        return State.STARTING

    async def _start(self) -> State:
        prepared = self._prepared
        assert prepared
        start = prepared.start
        key = prepared.conversation_key
        output_length = max(start.stopping.max_tokens - 1, len(prepared.transcript.output_ids))
        cache_needed = len(start.prompt_token_ids) + output_length
        replica = self._context.router.choose(
            self._fleet.replicas, start.model_fingerprint, key, self._tried, cache_needed
        )
        if replica is None:
            return State.RECOVERING
        self._attempt = Attempt(self._context, prepared, replica, self._record)
        # A proxy hashes this. It changes after a setback, or the proxy would choose as before.
        affinity = f"{key}-{self._setbacks}" if self._setbacks else key
        await self._attempt.start(self._call, affinity)
        if not self._attempt.was_accepted:
            return State.RECOVERING
        self._context.router.settle(key, replica)
        await self._announce(prepared)
        return State.STREAMING

    async def _stream(self) -> State:
        """Writes a response in each turn. All that was committed is written before a failure counts."""
        prepared = self._prepared
        attempt = self._attempt
        assert prepared
        assert attempt
        transcript = prepared.transcript
        prompt_logprobs = prepared.prompt_logprobs
        while True:
            if prompt_logprobs and prompt_logprobs.has_piece:
                self._note_progress()
                await self._write(Response(prompt_logprobs=prompt_logprobs.take()))
                # A write need not wait, and a long prompt's pieces must not hold up other replies.
                await asyncio.sleep(0)
                continue
            if transcript.is_complete:
                # A slow client's last write must not keep the generation in its verifier's load.
                await self._close_attempt()
                await self._respond(prepared)
                return State.FINISHED
            if transcript.undelivered_tokens:
                self._note_progress()
                await self._respond(prepared)
            elif attempt.has_ended:
                return State.RECOVERING
            await attempt.wait()

    def _note_progress(self) -> None:
        self._recovery.progressed()
        self._tried.clear()

    async def _recover(self) -> State:
        attempt = await self._close_attempt()
        if attempt is None:
            interruption = _NO_VERIFIER
            self._record.report.left_verifier(for_slow_client=False)
            self._recovery.failed()
        else:
            interruption = self._interruption_of(attempt)
            if interruption.cause in (Cause.SLOW_CLIENT, Cause.NO_BATCH_RPC):
                return State.PREPARING
            self._note_setback(attempt, interruption)
        self._raise_unless_retryable(interruption)
        await asyncio.sleep(self._recovery.backoff())
        return State.PREPARING

    def _check_speculation(self, fingerprint: str) -> None:
        request = self._request
        models = (replica.models.get(fingerprint) for replica in self._fleet.replicas)
        has_head = any(model and model.draft_head for model in models)
        needs_drafter = request.prediction or (
            request.speculation.max_draft_tokens > 0 and not has_head
        )
        if needs_drafter and self._context.drafter.drafter is None:
            field = "prediction" if request.prediction else "speculation.max_draft_tokens"
            raise InvalidFieldError(field, "this service has no draft model or lookup")

    @property
    def _fixed_model(self) -> str:
        """The fingerprint of the only model that may continue the reply, if there is one yet."""
        if self._is_announced and self._prepared:
            return self._prepared.start.model_fingerprint
        return self._request.resume.model_fingerprint

    def _eligible_models(self) -> set[str]:
        if fingerprint := self._fixed_model:
            return {fingerprint}
        return self._fleet.fingerprints_named(self._request.model)

    async def _tokenize(self, fingerprint: str) -> PreparedRequest:
        request = self._request
        target = self._fleet.target(fingerprint)
        if target is None or fingerprint not in self._fleet.fingerprints_named(request.model):
            raise RequestError(
                grpc.StatusCode.FAILED_PRECONDITION,
                "resume.model_fingerprint: no verifier of this service has that model",
            )
        self._check_speculation(fingerprint)
        began = time.monotonic()
        processed = await asyncio.to_thread(target.prepare, request)
        start = processed.start
        grammar = None
        if start.grammar:
            field = "structure" if request.HasField("structure") else "chat.tools"
            grammar = await target.grammars.compile(field, start.grammar)
            grammar.set_min_tokens(start.stopping.min_tokens, stop_ids(start.stopping, target.info))
        prompt_logprobs = PromptLogprobQueue.for_request(request, start, target)
        self._record.prepared(began, target.info, start)
        model_name = self._fleet.names_of(fingerprint)[0]
        self._record.report.prepared(model_name, len(start.prompt_token_ids))
        context = ProposalContext(
            target.info.vocabulary_size, start.cache_salt, grammar, processed.prediction
        )
        key = routing.conversation_key(request, start.prompt_token_ids)
        return PreparedRequest(target, start, processed.transcript, context, key, prompt_logprobs)

    async def _announce(self, prepared: PreparedRequest) -> None:
        """Writes the first response, unless an earlier attempt has."""
        if self._is_announced:
            return
        self._is_announced = True
        start = prepared.start
        opening = GenerationStart(
            seed=start.sampling.seed,
            prompt_token_ids=start.prompt_token_ids,
            sampling=start.sampling,
            model=self._request.model or self._fleet.names_of(start.model_fingerprint)[0],
            model_fingerprint=start.model_fingerprint,
            request_id=self._call.request_id,
            revision=REVISION,
        )
        await self._write(Response(start=opening))

    async def _respond(self, prepared: PreparedRequest) -> None:
        response = prepared.transcript.respond()
        self._record.responded(response)
        await self._write(response)

    async def _close_attempt(self) -> Attempt | None:
        attempt = self._attempt
        self._attempt = None
        if attempt:
            await attempt.close()
        return attempt

    def _interruption_of(self, attempt: Attempt) -> Interruption:
        """Returns why an attempt ended, or raises its error if no other attempt would do better."""
        failure = attempt.failure
        assert failure
        if isinstance(failure, Interruption):
            return failure
        is_invalid = (
            isinstance(failure, RequestError) and failure.code == grpc.StatusCode.INVALID_ARGUMENT
        )
        if is_invalid and self._is_announced and not attempt.was_accepted:
            # Another verifier took this request, so this one differs, as in the size of its cache.
            return Interruption(
                Cause.BUSY, "it refuses the request", grpc.StatusCode.INVALID_ARGUMENT
            )
        raise failure

    def _note_setback(self, attempt: Attempt, interruption: Interruption) -> None:
        assert self._prepared
        if self._call.is_overdue:
            raise RequestError(grpc.StatusCode.DEADLINE_EXCEEDED, "the deadline has passed")
        cause = interruption.cause
        self._recovery.failed(was_taken=attempt.was_accepted, warned=cause == Cause.HANDED_OVER)
        self._tried.add(attempt.replica)
        self._setbacks += 1
        if cause in (Cause.BUSY, Cause.OTHER_MODEL):
            self._misses[self._prepared.start.model_fingerprint] += 1
        else:
            attempt.replica.suspect = True
        if attempt.was_accepted and not self._recovery.is_harmful:
            logger.warning("Failing over from %s: %s", attempt.replica.name, interruption.message)
            self._record.failed_over(cause)

    def _raise_unless_retryable(self, interruption: Interruption) -> None:
        """Raises unless another attempt is worth making."""
        if self._recovery.is_harmful:
            raise RequestError(
                grpc.StatusCode.ABORTED,
                f"the request lost two verifiers with no token between, so it may be the cause "
                f"({interruption.message})",
            )
        if routing.has_untried(self._fleet.replicas, self._eligible_models(), self._tried):
            return
        if interruption.cause == Cause.BUSY and not self._is_announced:
            raise RequestError(interruption.code, interruption.message, RETRY_SECONDS)
        patience = self._context.config.failover_timeout
        if not self._is_announced:
            patience = min(patience, self._context.limits.new_request_patience)
        if self._recovery.seconds > patience:
            raise self._fleet.unavailable(
                f"no verifier took the request for {patience:g} s ({interruption.message})"
            )
