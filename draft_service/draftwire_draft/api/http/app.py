"""The HTTP routes, and the handlers of those that take no body."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from draftwire.errors import RequestError
from draftwire_draft.api import tokenizer
from draftwire_draft.api.anthropic import requests as anthropic
from draftwire_draft.api.anthropic.replies import MessageBuilder
from draftwire_draft.api.anthropic.schema import CountTokensBody, MessagesBody
from draftwire_draft.api.http import errors
from draftwire_draft.api.http.endpoints import Api, Endpoint, GenerationEndpoint, TokenizerEndpoint
from draftwire_draft.api.http.metrics import MetricsPage
from draftwire_draft.api.openai.errors import PARAMETERS
from draftwire_draft.api.openai.replies import ReplyBuilder
from draftwire_draft.api.openai.requests import chat_requests, completion_requests
from draftwire_draft.api.openai.schema import ChatBody, CompletionBody
from draftwire_draft.api.responses import requests as responses
from draftwire_draft.api.responses.replies import ResponseBuilder
from draftwire_draft.api.responses.schema import ResponsesBody
from draftwire_serving.options import max_model_len

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pages:
    """The handlers of the routes that take no body."""

    api: Api

    async def models(self, request: Request) -> Response:
        self.api.check_access(request)
        if name := request.path_params.get("name"):
            return JSONResponse(self._model_card(name))
        cards = [self._model_card(name) for name in self.api.service.models()]
        return JSONResponse({"object": "list", "data": cards})

    async def tokenizer_info(self, request: Request) -> Response:
        self.api.check_access(request)
        name = self.api.model_name(request.query_params.get("model", ""))
        return JSONResponse(self.api.service.processor(name).prompts.description)

    async def version(self, request: Request) -> Response:
        self.api.check_access(request)
        return JSONResponse({"version": metadata.version("draftwire")})

    async def health(self, request: Request) -> Response:
        """Answers a probe, which sends no token."""
        if reason := self.api.service.unready_reason():
            return JSONResponse(errors.status_json(request.scope["path"], 503, reason), 503)
        return Response()

    def _model_card(self, name: str) -> dict[str, Any]:
        info = self.api.service.model(name)
        return {
            "id": name,
            "object": "model",
            "created": info.ready_since.seconds,
            "owned_by": "draftwire",
            "max_model_len": max_model_len(info),
        }


async def _handle_error(request: Request, error: Exception) -> Response:
    """Answers with an error in the shape of the path's API, also for an unknown route or method."""
    path = request.scope["path"]
    if isinstance(error, RequestError):
        return errors.error_response(error, {}, path)
    assert isinstance(error, HTTPException)
    # The path is the caller's text, so it is quoted and cut. The query may hold a key, and is left out.
    logger.warning("No route for %.16s %.200r (%d).", request.method, path, error.status_code)
    body = errors.status_json(path, error.status_code, error.detail)
    return JSONResponse(body, error.status_code, error.headers)


def _endpoints(api: Api) -> list[Endpoint[Any]]:
    new_replies = partial(ReplyBuilder, prompt_text=api.service.prompt_text)
    return [
        GenerationEndpoint(
            api, "/v1/chat/completions", ChatBody, PARAMETERS, chat_requests, new_replies
        ),
        GenerationEndpoint(
            api, "/v1/completions", CompletionBody, PARAMETERS, completion_requests, new_replies
        ),
        GenerationEndpoint(
            api,
            "/v1/responses",
            ResponsesBody,
            responses.PARAMETERS,
            responses.responses_requests,
            ResponseBuilder,
        ),
        GenerationEndpoint(
            api,
            "/v1/messages",
            MessagesBody,
            anthropic.PARAMETERS,
            anthropic.messages_requests,
            partial(MessageBuilder, model_info=api.service.model),
        ),
        TokenizerEndpoint(
            api,
            "/v1/messages/count_tokens",
            CountTokensBody,
            anthropic.PARAMETERS,
            tokenizer.count_tokens,
        ),
        TokenizerEndpoint(api, "/tokenize", tokenizer.TokenizeBody, PARAMETERS, tokenizer.tokenize),
        TokenizerEndpoint(api, "/detokenize", tokenizer.DetokenizeBody, {}, tokenizer.detokenize),
    ]


def build_app(api: Api) -> Starlette:
    pages = Pages(api)
    routes = [
        *(Route(endpoint.route, endpoint, methods=["POST"]) for endpoint in _endpoints(api)),
        Route("/v1/models", pages.models),
        Route("/v1/models/{name:path}", pages.models),
        Route("/tokenizer_info", pages.tokenizer_info),
        Route("/version", pages.version),
        Route("/health", pages.health),
        Route("/ping", pages.health, methods=["GET", "POST"]),
        Route("/metrics", MetricsPage(api.service).get),
    ]
    return Starlette(
        routes=routes,
        exception_handlers={HTTPException: _handle_error, RequestError: _handle_error},
    )
