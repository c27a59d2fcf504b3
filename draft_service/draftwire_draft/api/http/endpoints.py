"""The handlers of the routes that take a body. They share access control, limits and telemetry."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Generic, TypeVar

import grpc
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from draftwire import GenerateRequest
from draftwire.errors import InvalidFieldError, RequestError
from draftwire.tracing import REQUEST_ID
from draftwire_draft.api.http.choices import Choices
from draftwire_draft.api.http.exchange import Exchange, Replies
from draftwire_draft.api.json_models import JsonObject, Parsing
from draftwire_draft.api.openai.bodies import parse_body
from draftwire_draft.api.openai.errors import Parameters, as_sent
from draftwire_draft.api.openai.schema import GenerationBody, ModelBody, SamplingBody
from draftwire_draft.api.service import GenerationService
from draftwire_draft.text.processor import RequestProcessor
from draftwire_serving.access import TOKEN_NEEDED, Access
from draftwire_serving.options import max_model_len
from draftwire_serving.tasks import drop_tracebacks
from draftwire_serving.telemetry.calls import Call, Calls

Body = TypeVar("Body", bound=ModelBody)
GeneratingBody = TypeVar("GeneratingBody", bound=SamplingBody)

# Anthropic's clients read the request's id under this name.
_ANTHROPIC_REQUEST_ID = "request-id"
# The tokenizer's routes read texts of any length whole, which takes much memory. So few run at once.
_TOKENIZER_THREADS = ThreadPoolExecutor(2, "tokenizer")


@dataclass(frozen=True)
class Api:
    """What the routes share."""

    service: GenerationService
    access: Access
    calls: Calls
    parsing: Parsing

    def check_access(self, request: Request) -> None:
        """Raises unless the request has a valid token, as a bearer token or as Anthropic's API key."""
        headers = request.headers
        api_key = headers.get("x-api-key", "")
        if not self.access.allows(headers.get("authorization", ""), f"Bearer {api_key}"):
            raise RequestError(grpc.StatusCode.UNAUTHENTICATED, TOKEN_NEEDED)

    def model_name(self, name: str) -> str:
        """Returns the name that a request gave, or the default model's if it gave none."""
        return name or next(iter(self.service.models()))


@dataclass(frozen=True)
class Endpoint(ABC, Generic[Body]):
    """Handles a route: it admits and parses the body, has it answered, and reports any error.

    It is a plain ASGI application, so that one `with` block covers the call to its last byte.
    """

    api: Api
    route: str
    body_type: type[Body]
    parameters: Parameters

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        api = self.api
        request = Request(scope, receive)
        exchange = Exchange(request, send)
        try:
            with api.calls.http(self.route, scope["scheme"], request.headers) as call:
                exchange.headers[REQUEST_ID] = call.request_id
                exchange.headers[_ANTHROPIC_REQUEST_ID] = call.request_id
                api.check_access(request)
                await self._parse_and_answer(exchange, call)
        except RequestError as error:
            drop_tracebacks(error)
            await exchange.fail(error)

    async def _parse_and_answer(self, exchange: Exchange, call: Call) -> None:
        service = self.api.service
        raw = await exchange.read_body()
        with ExitStack() as place:
            service.admit_body(call, place)
            context_length = max(info.context_length for info in service.models().values())
            body = await asyncio.to_thread(
                parse_body, self.body_type, raw, context_length, self.api.parsing
            )
            # It can have 16 MiB, and the reply can take minutes.
            del raw
            try:
                await self._answer(exchange, call, body, place)
            except InvalidFieldError as error:
                raise as_sent(error, body, self.parameters) from None

    @abstractmethod
    async def _answer(self, exchange: Exchange, call: Call, body: Body, place: ExitStack) -> None:
        """Sends the reply. Until `place` is closed, the request counts as one that is being parsed."""


@dataclass(frozen=True)
class GenerationEndpoint(Endpoint[GeneratingBody]):
    """Handles a route that generates. The APIs differ only in the two translations."""

    # Takes the body and the model's longest request.
    to_requests: Callable[[GeneratingBody, int], list[GenerateRequest]]
    # Takes the body, its requests, the model's name and the request's id.
    new_replies: Callable[[GeneratingBody, Sequence[GenerateRequest], str, str], Replies]

    async def _answer(
        self, exchange: Exchange, call: Call, body: GeneratingBody, place: ExitStack
    ) -> None:
        service = self.api.service
        model = self.api.model_name(body.model)
        requests = await asyncio.to_thread(
            self.to_requests, body, max_model_len(service.model(model))
        )
        for choice in requests:
            choice.model = model
        replies = self.new_replies(body, requests, model, call.request_id)
        # From here on, each choice holds a place of its own.
        place.close()
        choices = Choices(
            service, call, requests, body.n if isinstance(body, GenerationBody) else 1
        )
        await exchange.answer(choices, replies, body.stream)


@dataclass(frozen=True)
class TokenizerEndpoint(Endpoint[Body]):
    """Handles a route that needs only the model's tokenizer."""

    answer: Callable[[Body, RequestProcessor], JsonObject]

    async def _answer(self, exchange: Exchange, call: Call, body: Body, place: ExitStack) -> None:
        target = self.api.service.processor(self.api.model_name(body.model))

        def respond() -> JSONResponse:
            return JSONResponse(self.answer(body, target), headers=exchange.headers)

        response = await asyncio.get_running_loop().run_in_executor(_TOKENIZER_THREADS, respond)
        place.close()
        await exchange.respond(response)
