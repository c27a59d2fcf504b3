"""One generation as the verifier's gRPC side follows it, whichever RPC carries it."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Protocol

import grpc

from draftwire.errors import InvalidFieldError, RequestError
from draftwire.revisions import REVISION
from draftwire.v1.verifier_pb2 import PromptLogprobs as PromptLogprobsMessage
from draftwire.v1.verifier_pb2 import VerifyStart, VerifyStarted
from draftwire_serving import wire
from draftwire_serving.telemetry.calls import Call
from draftwire_speculation.pricing import Outlook
from draftwire_speculation.windows import Verdicts
from draftwire_verifier.api.admission import admit, finish_reason_on_arrival
from draftwire_verifier.api.metrics import GenerationRecord
from draftwire_verifier.core.records import Failure, FailureCause, NewRequest, PromptLogprobs

if TYPE_CHECKING:
    from draftwire_verifier.api.dispatcher import Dispatcher

# A longer prompt is checked on a thread, so that it does not hold up the other generations' verdicts.
_INLINE_TOKENS = 2048


class Carrier(Protocol):
    """The call that a generation's messages leave on."""

    async def send_started(self, generation: Generation, started: VerifyStarted) -> None:
        """Returns once the message is written."""

    def send_preempted(self, generation: Generation) -> None: ...

    def send_admitted(self, generation: Generation) -> None: ...

    def send_prompt_logprobs(
        self, generation: Generation, piece: PromptLogprobsMessage
    ) -> None: ...

    def send_verdicts(
        self, generations: Sequence[Generation], verdicts: Verdicts, outlook: Outlook
    ) -> None: ...

    async def wait_until_read(self) -> None:
        """Returns once all messages so far are written."""


class Generation:
    """Lives from a start message to the last verdict.

    While its caller does not read, it leaves the engine and frees its cache. It then returns under a
    new request id, as any resumed request would.
    """

    record: GenerationRecord  # set by `run`

    def __init__(
        self, dispatcher: Dispatcher, carrier: Carrier, start: VerifyStart, wire_id: int = 0
    ) -> None:
        self.carrier = carrier
        self.wire_id = wire_id
        self.request_id = 0  # 0 while the engine does not have it
        self.output: list[int] = []  # what this verifier has committed
        self.max_wait: float | None = None  # once a window has replaced the start's
        self.is_queued = True
        self.has_ended = False
        self._dispatcher = dispatcher
        self._start = start
        self._start_length = len(start.prompt_token_ids) + len(start.output_token_ids)
        self._prompt_logprobs_from = max(start.prompt_logprobs_from, 1)
        self._error: RequestError | None = None
        self._left_engine = asyncio.Event()

    @property
    def token_ids(self) -> list[int]:
        """The prompt, then all committed output."""
        return [*self._start.prompt_token_ids, *self._start.output_token_ids, *self.output]

    @property
    def length(self) -> int:
        """The length of `token_ids`, without building them."""
        return self._start_length + len(self.output)

    async def run(self, call: Call, separate_hardware: bool = False) -> None:
        """Returns when the last verdict has been queued, or raises why the generation failed."""
        request = replace(await self._admit(), separate_hardware=separate_hardware)
        self.record = GenerationRecord(call, self._dispatcher.metrics, request)
        try:
            await self._stay_in_engine(request, is_first_stay=True)
            while not self.has_ended:
                await self.carrier.wait_until_read()
                await self._stay_in_engine(self._resumed(request), is_first_stay=False)
            if self._error:
                raise self._error
        finally:
            # The error's traceback refers to this object, and that cycle would keep it alive.
            self._error = None
            self.record.close()

    async def _admit(self) -> NewRequest:
        dispatcher = self._dispatcher
        request_id = dispatcher.new_request_id()
        check = partial(admit, request_id, self._start, dispatcher.info, dispatcher.banned_ids)
        return check() if self.length <= _INLINE_TOKENS else await asyncio.to_thread(check)

    def _resumed(self, request: NewRequest) -> NewRequest:
        return replace(
            request,
            request_id=self._dispatcher.new_request_id(),
            token_ids=self.token_ids,
            prompt_logprobs_from=self._prompt_logprobs_from,
        )

    async def _stay_in_engine(self, request: NewRequest, is_first_stay: bool) -> None:
        """Returns when the generation has ended or been paused."""
        dispatcher = self._dispatcher
        try:
            if lark := self._start.grammar:
                output = request.token_ids[request.prompt_length :]
                await dispatcher.engine.compile_grammar(request.request_id, lark, output)
            dispatcher.register(request.request_id, self)
            if is_first_stay:
                # Before the engine sees it: if it kills this process, its drafter must know why.
                await self.carrier.send_started(self, self._started_message(request))
            if not self.has_ended:
                await self._decode(request)
        finally:
            self.request_id = 0
            dispatcher.unregister(request.request_id)
            dispatcher.engine.cancel(request.request_id)

    def _started_message(self, request: NewRequest) -> VerifyStarted:
        return VerifyStarted(
            sampling=self._start.sampling,
            max_length=request.max_length,
            outlook=wire.outlook_message(self._dispatcher.outlook()),
            progress=self._dispatcher.progress(),
            revision=REVISION,
        )

    async def _decode(self, request: NewRequest) -> None:
        if reason := finish_reason_on_arrival(request):
            self.finish()
            verdicts = Verdicts.without_tokens(self.length, reason)
            self.carrier.send_verdicts([self], verdicts, self._dispatcher.outlook())
            return
        if self.max_wait is not None:
            request = replace(request, max_wait=self.max_wait)
        self._dispatcher.engine.add(request)
        self.request_id = request.request_id
        self._left_engine.clear()
        await self._left_engine.wait()

    def send_prompt_logprobs(self, piece: PromptLogprobs) -> None:
        self._prompt_logprobs_from = piece.position + len(piece.ranks)
        message = PromptLogprobsMessage(
            id=self.wire_id,
            position=piece.position,
            ranks=piece.ranks.tolist(),
            token_ids=piece.token_ids.ravel().tolist(),
            logprobs=piece.values.ravel().tolist(),
        )
        self.carrier.send_prompt_logprobs(self, message)

    def stop_waiting(self) -> None:
        """Its drafter has half-closed the call. The last window still counts, but no other will come."""
        self.max_wait = 0.0
        self._dispatcher.engine.stop_waiting(self.request_id)

    def finish(self) -> None:
        self.has_ended = True
        self.leave_engine()

    def fail(self, error: RequestError) -> None:
        if not self.has_ended:
            self._error = error
            self.finish()

    def leave_engine(self) -> None:
        """Takes no more verdicts. Unless it has ended, it returns once its caller has caught up."""
        self._dispatcher.unregister(self.request_id)
        self.request_id = 0
        self._left_engine.set()


def error_for(failure: Failure) -> RequestError:
    match failure.cause:
        case FailureCause.PASS_FAILED:
            return RequestError(grpc.StatusCode.INTERNAL, "the target's pass failed")
        case FailureCause.LOGITS_NOT_FINITE:
            return RequestError(grpc.StatusCode.INTERNAL, "the target's logits are NaN or infinite")
        case FailureCause.NO_TOKEN_ALLOWED:
            problem = "together with min_tokens, they leave no token to choose"
            return InvalidFieldError("stopping.stop_token_ids", problem)
        case FailureCause.ONLY_BAD_WORDS_ALLOWED:
            return InvalidFieldError("bad_words", "they leave no token to choose")
        case FailureCause.GRAMMAR_TOO_COMPLEX:
            return InvalidFieldError("structure", f"the grammar is too complex: {failure.detail}")
        case FailureCause.GRAMMAR_ENDS_EARLY:
            return InvalidFieldError("stopping.min_tokens", "the grammar ends sooner")
