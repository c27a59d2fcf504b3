"""The HTTP routes and their handlers."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import grpc
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from draftwire import GenerateRequest
from draftwire.errors import InvalidFieldError, RequestError
from draftwire.tracing import REQUEST_ID
from draftwire_draft.api.http import errors
from draftwire_draft.api.http.exchange import Exchange
from draftwire_draft.api.http.metrics import MetricsPage
from draftwire_draft.api.openai.bodies import parse_body
from draftwire_draft.api.openai.errors import as_sent
from draftwire_draft.api.openai.replies import ReplyBuilder
from draftwire_draft.api.openai.requests import chat_requests, completion_requests
from draftwire_draft.api.openai.schema import ChatBody, CompletionBody
from draftwire_draft.api.service import GenerationService
from draftwire_serving.access import TOKEN_NEEDED, Access
from draftwire_serving.tasks import drop_tracebacks
from draftwire_serving.telemetry.calls import Call, Calls


@dataclass(frozen=True)
class Api:
    """What the routes share, and the handlers of the routes that generate nothing."""

    service: GenerationService
    access: Access
    calls: Calls

    def check_access(self, request: Request) -> None:
        if not self.access.allows(request.headers.get("authorization", "")):
            raise RequestError(grpc.StatusCode.UNAUTHENTICATED, TOKEN_NEEDED)

    def model_card(self, name: str) -> dict[str, Any]:
        """Returns a model's entry in `/v1/models`. An empty name means the first model."""
        name = name or next(iter(self.service.models()))
        info = self.service.model(name)
        return {
            "id": name,
            "object": "model",
            "created": info.ready_since.seconds,
            "owned_by": "draftwire",
            # A request must fit in the cache as well as in the context.
            "max_model_len": min(info.context_length, info.cache_tokens),
        }

    async def models(self, request: Request) -> Response:
        self.check_access(request)
        if name := request.path_params.get("name"):
            return JSONResponse(self.model_card(name))
        cards = [self.model_card(name) for name in self.service.models()]
        return JSONResponse({"object": "list", "data": cards})

    async def health(self, request: Request) -> Response:
        return Response(status_code=200 if self.service.is_ready else 503)


@dataclass(frozen=True)
class CompletionEndpoint:
    """Handles a route that generates: it parses the body, runs every choice and sends the reply.

    It is a plain ASGI application, so that one `with` block covers the call to its last byte.
    """

    api: Api
    route: str
    body_type: type[ChatBody] | type[CompletionBody]
    to_requests: Callable[[Any, int], list[GenerateRequest]]

    async def _answer(self, exchange: Exchange, call: Call) -> None:
        service = self.api.service
        raw = await exchange.read_body()
        with ExitStack() as place:
            service.admit_body(call, place)
            context_length = max(info.context_length for info in service.models().values())
            body = await asyncio.to_thread(parse_body, self.body_type, raw, context_length)
            # It can have 16 MiB, and the reply can take minutes.
            del raw
            try:
                card = self.api.model_card(body.model)
                requests = await asyncio.to_thread(self.to_requests, body, card["max_model_len"])
                for choice in requests:
                    choice.model = card["id"]
                replies = ReplyBuilder(
                    body, requests, card["id"], call.request_id, service.prompt_text
                )
                # From here on, each choice holds a place of its own.
                place.close()
                await exchange.answer(service, call, body, requests, replies)
            except InvalidFieldError as error:
                raise as_sent(error, body) from None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        api = self.api
        request = Request(scope, receive)
        exchange = Exchange(request, send)
        try:
            with api.calls.http(self.route, scope["scheme"], request.headers) as call:
                exchange.headers[REQUEST_ID] = call.request_id
                api.check_access(request)
                await self._answer(exchange, call)
        except RequestError as error:
            drop_tracebacks(error)
            await exchange.fail(error)


async def _handle_error(request: Request, error: Exception) -> Response:
    """Answers with an error in OpenAI's shape, also for an unknown route or method."""
    if isinstance(error, RequestError):
        return errors.error_response(error, {})
    assert isinstance(error, HTTPException)
    return JSONResponse(
        errors.error_json(error.status_code, error.detail), error.status_code, error.headers
    )


def build_app(api: Api) -> Starlette:
    endpoints = (
        CompletionEndpoint(api, "/v1/chat/completions", ChatBody, chat_requests),
        CompletionEndpoint(api, "/v1/completions", CompletionBody, completion_requests),
    )
    routes = [
        *(Route(endpoint.route, endpoint, methods=["POST"]) for endpoint in endpoints),
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.models),
        Route("/health", api.health),
        Route("/metrics", MetricsPage(api.service).get),
    ]
    return Starlette(
        routes=routes,
        exception_handlers={HTTPException: _handle_error, RequestError: _handle_error},
    )
