"""One generation as the verifier's gRPC side follows it, whichever RPC carries it."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

import grpc

from draftwire.errors import InvalidFieldError, RequestError
from draftwire.v1.verifier_pb2 import VerifyStart, VerifyStarted
from draftwire_serving import wire
from draftwire_serving.telemetry.calls import Call
from draftwire_speculation.pricing import Outlook
from draftwire_speculation.windows import Verdicts
from draftwire_verifier.api.admission import admit, finish_reason_on_arrival
from draftwire_verifier.api.metrics import GenerationRecord
from draftwire_verifier.core.records import Failure, FailureCause, NewRequest

if TYPE_CHECKING:
    from draftwire_verifier.api.dispatcher import Dispatcher

# A longer prompt is checked on a thread, so that it does not hold up the other generations' verdicts.
_INLINE_TOKENS = 2048


class Carrier(Protocol):
    """The call that a generation's messages leave on."""

    async def send_started(self, generation: Generation, started: VerifyStarted) -> None:
        """Returns once the message is written."""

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

    def __init__(
        self, dispatcher: Dispatcher, carrier: Carrier, call: Call, wire_id: int = 0
    ) -> None:
        self.carrier = carrier
        self.wire_id = wire_id
        self.record = GenerationRecord(call, dispatcher.metrics)
        self.request_id = 0  # 0 while the engine does not have it
        self.token_ids: list[int] = []  # the prompt, then the committed output
        self.max_wait = 0.0
        self.is_queued = True
        self._dispatcher = dispatcher
        # It ends the generation's stay in the engine, and says whether the generation has finished.
        self._outcome: asyncio.Future[bool] = asyncio.Future()

    async def run(self, start: VerifyStart, separate_hardware: bool = False) -> None:
        """Returns when the last verdict has been queued, or raises why the generation failed."""
        request = replace(await self._admit(start), separate_hardware=separate_hardware)
        self.token_ids = list(request.token_ids)
        self.max_wait = request.max_wait
        self.record.is_plain = request.max_draft_tokens == 0
        self.record.prompt_length = request.prompt_length
        started: VerifyStarted | None = VerifyStarted(
            sampling=start.sampling, max_length=request.max_length
        )
        try:
            while not await self._stay_in_engine(request, start.grammar, started):
                await self.carrier.wait_until_read()
                started = None
                self._outcome = asyncio.Future()
                request = replace(
                    request,
                    request_id=self._dispatcher.new_request_id(),
                    token_ids=list(self.token_ids),
                    max_wait=self.max_wait,
                )
        finally:
            self.record.close()

    async def _admit(self, start: VerifyStart) -> NewRequest:
        dispatcher = self._dispatcher
        arguments = (dispatcher.new_request_id(), start, dispatcher.info, dispatcher.banned_ids)
        if len(start.prompt_token_ids) + len(start.output_token_ids) <= _INLINE_TOKENS:
            return admit(*arguments)
        return await asyncio.to_thread(admit, *arguments)

    async def _stay_in_engine(
        self, request: NewRequest, lark: str, started: VerifyStarted | None
    ) -> bool:
        """Returns True when the generation has finished, and False when it has been paused."""
        dispatcher = self._dispatcher
        try:
            if lark:
                output = request.token_ids[request.prompt_length :]
                await dispatcher.engine.compile_grammar(request.request_id, lark, output)
            dispatcher.register(request.request_id, self)
            if started:
                started.outlook.CopyFrom(wire.outlook_message(dispatcher.outlook()))
                started.progress.CopyFrom(dispatcher.progress())
                # Before the engine sees it: if it kills this process, its drafter must know why.
                await self.carrier.send_started(self, started)
            if reason := finish_reason_on_arrival(request):
                verdicts = Verdicts.without_tokens(len(request.token_ids), reason)
                self.carrier.send_verdicts([self], verdicts, dispatcher.outlook())
                return True
            dispatcher.engine.add(replace(request, max_wait=self.max_wait))
            self.request_id = request.request_id
            return await self._outcome
        finally:
            self.request_id = 0
            dispatcher.withdraw(request.request_id)

    def finish(self) -> None:
        self._settle(has_finished=True)

    def pause(self) -> None:
        self._settle(has_finished=False)

    def _settle(self, has_finished: bool) -> None:
        if self.request_id and not self._outcome.done():
            self._dispatcher.withdraw(self.request_id)
            self._outcome.set_result(has_finished)

    def fail(self, error: RequestError) -> None:
        if not self._outcome.done():
            self._outcome.set_exception(error)


def error_for(failure: Failure) -> RequestError:
    match failure.cause:
        case FailureCause.PASS_FAILED:
            return RequestError(grpc.StatusCode.INTERNAL, "the target's pass failed")
        case FailureCause.LOGITS_NOT_FINITE:
            return RequestError(grpc.StatusCode.INTERNAL, "the target's logits are NaN or infinite")
        case FailureCause.NO_TOKEN_ALLOWED:
            problem = "together with min_tokens, they leave no token to choose"
            return InvalidFieldError("stopping.stop_token_ids", problem)
        case FailureCause.GRAMMAR_TOO_COMPLEX:
            return InvalidFieldError("structure", f"the grammar is too complex: {failure.detail}")
        case FailureCause.GRAMMAR_ENDS_EARLY:
            return InvalidFieldError("stopping.min_tokens", "the grammar ends sooner")
