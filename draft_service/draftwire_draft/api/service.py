"""The gRPC `GenerationService`, through which the HTTP routes generate too."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from draftwire.errors import RequestError
from draftwire.v1.generation_pb2 import GenerateRequest, GenerateResponse, GenerationStart
from draftwire.v1.verifier_pb2 import GetModelInfoResponse
from draftwire_draft.api.grpc_request import parse_request
from draftwire_draft.generation.context import ServiceContext
from draftwire_draft.generation.generation import Generation, Write
from draftwire_draft.generation.metrics import DraftMetrics
from draftwire_draft.generation.record import GenerationRecord
from draftwire_draft.text.processor import RequestProcessor
from draftwire_draft.text.records import Logprob, Response
from draftwire_serving.limiter import StreamLimiter
from draftwire_serving.listener import GENERATION_SERVICE, reports_errors
from draftwire_serving.telemetry.calls import Call, Calls

_NO_VERIFIER = "no verifier answers"


def to_message(response: Response) -> GenerateResponse:
    message = GenerateResponse(
        start=response.start,
        text=response.text,
        reasoning=response.reasoning,
        token_ids=response.token_ids,
        tool_calls=response.tool_calls,
        passes=response.passes,
        drafted_tokens=response.drafted_tokens,
        accepted_tokens=response.accepted_tokens,
        accepted_text_bytes=response.accepted_text_bytes,
        finish=response.finish,
    )
    for token in response.logprobs:
        _add_logprob(message.logprobs, token)
    for token in response.prompt_logprobs:
        _add_logprob(message.prompt_logprobs, token)
    return message


def _add_logprob(entries: Any, token: Logprob) -> None:
    entry = entries.add(
        token_id=token.token_id, logprob=token.logprob, text=token.text, rank=token.rank
    )
    for other in token.top:
        entry.top.add(token_id=other.token_id, logprob=other.logprob, text=other.text)


class GenerationService:
    """Admits each request, runs it as a `Generation`, and records how it ended."""

    def __init__(self, limiter: StreamLimiter, calls: Calls, metrics: DraftMetrics) -> None:
        self._limiter = limiter
        self._calls = calls
        self.metrics = metrics
        self.context: ServiceContext | None = None  # set before the limiter opens

    def unready_reason(self) -> str | None:
        """Returns why the service cannot generate now, or None if it can."""
        try:
            return None if self._open_context().fleet.is_available else _NO_VERIFIER
        except RequestError as error:
            return str(error)

    def models(self) -> dict[str, GetModelInfoResponse]:
        """Returns the models that are available, by name. The default comes first."""
        fleet = self._open_context().fleet
        if models := fleet.available_models():
            return models
        raise fleet.unavailable(_NO_VERIFIER)

    def model(self, name: str) -> GetModelInfoResponse:
        """Returns a model by name. Raises NOT_FOUND if it is unknown, and UNAVAILABLE if it is down."""
        fleet = self._open_context().fleet
        fleet.fingerprints_named(name)
        if info := self.models().get(name):
            return info
        raise fleet.unavailable(f"no verifier of {name} answers")

    def processor(self, name: str) -> RequestProcessor:
        """Returns the tokenizer and template of a model. It raises as `model` does."""
        target = self._open_context().fleet.target(self.model(name).fingerprint)
        assert target
        return target

    def prompt_text(self, start: GenerationStart) -> str:
        """Returns the text of a generation's prompt, from its ids."""
        assert self.context
        target = self.context.fleet.targets[start.model_fingerprint]
        token_ids = list(start.prompt_token_ids)
        target.check_text_size("prompt", token_ids)
        return str(target.tokenizer.decode(token_ids, skip_special_tokens=False))

    def admit_body(self, call: Call, place: ExitStack) -> None:
        """Holds a place in `place` for an HTTP body that is about to be parsed, or refuses it.

        A refusal is recorded as a generation's would be.
        """
        context = self._open_context()
        try:
            self._limiter.check_room()
            place.enter_context(context.admission.parsing())
        except RequestError as error:
            GenerationRecord(call, self.metrics, GenerateRequest()).close(error.code)
            raise

    def _open_context(self) -> ServiceContext:
        self._limiter.check_open()
        assert self.context
        return self.context

    @reports_errors
    async def Generate(self, request: bytes, context: Any) -> None:
        """Handles the RPC. It is a coroutine, since grpc.aio never closes a cancelled generator."""
        with self._calls.rpc(f"{GENERATION_SERVICE}/Generate", context) as call:
            parsed = await parse_request(request)
            await self.generate(parsed, call, lambda response: context.write(to_message(response)))

    async def generate(self, request: GenerateRequest, call: Call, write: Write) -> None:
        """Runs one generation to its end, and passes each response to `write`."""
        record = GenerationRecord(call, self.metrics, request)

        async def run() -> None:
            assert self.context
            await Generation(self.context, request, call, record, write).run()

        try:
            await self._limiter.serve(run)
        except BaseException as error:
            record.close(call.code_for(error))
            raise
        record.close(call.code_for(None))
