"""The routes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import grpc
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from draftwire import GenerateRequest
from draftwire.errors import RequestError
from draftwire.tracing import REQUEST_ID
from draftwire_draft.api.http import errors
from draftwire_draft.api.http.exchange import Exchange
from draftwire_draft.api.http.replies import Replies
from draftwire_draft.api.http.requests import chat_requests, completion_requests
from draftwire_draft.api.http.schema import ChatBody, CompletionBody
from draftwire_draft.api.service import GenerationService
from draftwire_serving.access import TOKEN_NEEDED, Access
from draftwire_serving.telemetry.calls import Calls


@dataclass(frozen=True)
class Api:
    service: GenerationService
    access: Access
    calls: Calls

    def check_access(self, request: Request) -> None:
        if not self.access.allows(request.headers.get("authorization", "")):
            raise RequestError(grpc.StatusCode.UNAUTHENTICATED, TOKEN_NEEDED)

    def model_named(self, name: str) -> dict[str, Any]:
        """No name means the first."""
        served = self.service.models()
        if (name := name or next(iter(served))) not in served:
            raise RequestError(grpc.StatusCode.NOT_FOUND, f"the model is {' or '.join(served)}")
        info = served[name]
        created, length = info.ready_since.seconds, info.context_length
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "draftwire",
            "max_model_len": length,
        }

    async def models(self, request: Request) -> Response:
        self.check_access(request)
        if name := request.path_params.get("name"):
            return JSONResponse(self.model_named(name))
        return JSONResponse(
            {"object": "list", "data": list(map(self.model_named, self.service.models()))}
        )

    async def health(self, request: Request) -> Response:
        return Response(status_code=200 if self.service.is_ready else 503)


@dataclass(frozen=True)
class Completions:
    """A plain ASGI endpoint, so that one block holds the whole call: its span, and its cleaning up."""

    api: Api
    route: str
    body_type: type[ChatBody] | type[CompletionBody]
    translate: Callable[[Any], list[GenerateRequest]]

    def _parse(self, raw: bytes) -> tuple[ChatBody | CompletionBody, list[GenerateRequest]]:
        try:
            body = self.body_type.model_validate_json(raw)
        except ValidationError as error:
            raise errors.from_validation(error) from None
        return body, self.translate(body)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        api, request = self.api, Request(scope, receive)
        exchange = Exchange(request, send)
        try:
            with api.calls.http(self.route, request.headers) as call:
                exchange.headers[REQUEST_ID] = call.request_id
                api.check_access(request)
                body, requests = await asyncio.to_thread(self._parse, await exchange.read_body())
                replies = Replies(
                    body, requests, api.model_named(body.model)["id"], call.request_id
                )
                await exchange.answer(api.service, call, body, requests, replies)
        except RequestError as error:
            await exchange.fail(error)


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        return errors.error_response(error, {})
    assert isinstance(error, HTTPException)
    return JSONResponse(
        errors.error_json(error.status_code, error.detail), error.status_code, error.headers
    )


def build_app(api: Api) -> Starlette:
    endpoints = (
        Completions(api, "/v1/chat/completions", ChatBody, chat_requests),
        Completions(api, "/v1/completions", CompletionBody, completion_requests),
    )
    routes = [
        *(Route(own.route, own, methods=["POST"]) for own in endpoints),
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.models),
        Route("/health", api.health),
    ]
    return Starlette(
        routes=routes, exception_handlers={HTTPException: _refusal, RequestError: _refusal}
    )
