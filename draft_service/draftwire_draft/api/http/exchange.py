"""One HTTP request for completions, from its body to its last byte."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import grpc
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Send

from draftwire import GenerateRequest
from draftwire.errors import InvalidFieldError, RequestError
from draftwire.transport import MAX_MESSAGE_BYTES
from draftwire_draft.api.http import errors
from draftwire_draft.api.http.choices import Choices
from draftwire_draft.api.openai.replies import ReplyBuilder
from draftwire_draft.api.openai.schema import GenerationBody
from draftwire_draft.api.service import GenerationService
from draftwire_draft.text.records import Response
from draftwire_serving.tasks import run_together
from draftwire_serving.telemetry.calls import Call

# A client that sends its body slowly must not hold a connection for ever.
BODY_SECONDS = 30.0
# How long a stream's error event may wait for a client that has stopped reading.
_LAST_EVENT_SECONDS = 1.0


def _client_left() -> RequestError:
    return RequestError(grpc.StatusCode.CANCELLED, "the client has left")


class Exchange:
    """Reads one request's body, and sends its reply as JSON or as server-sent events.

    A stream's headers wait until every choice has started, so that a refusal gets its own status.
    """

    def __init__(self, request: Request, send: Send) -> None:
        self._request = request
        self._send = send
        self._streaming = False
        self.headers: dict[str, str] = {}

    async def read_body(self) -> bytearray:
        """Returns the body. Raises if it is too large or too slow, or if the client leaves."""
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in self._request.stream():
                    body += chunk
                    if len(body) > MAX_MESSAGE_BYTES:
                        raise InvalidFieldError("body", f"the limit is {MAX_MESSAGE_BYTES} bytes")
        except TimeoutError:
            raise InvalidFieldError("body", f"it must come within {BODY_SECONDS:g} s") from None
        except ClientDisconnect:
            raise _client_left() from None
        return body

    async def answer(
        self,
        service: GenerationService,
        call: Call,
        body: GenerationBody,
        requests: Sequence[GenerateRequest],
        replies: ReplyBuilder,
    ) -> None:
        """Generates all choices at once and sends the reply. A disconnect cancels them."""
        all_started = asyncio.Barrier(len(requests))
        opened = [asyncio.Event() for _ in requests]
        choices = Choices(service, call, requests, body.n)

        async def write(index: int, response: Response) -> None:
            chunk = replies.add(index, response)
            if body.stream and response.start:
                await all_started.wait()
                # OpenAI's client needs the choices to open in order.
                if index > 0:
                    await opened[index - 1].wait()
            if chunk:
                await self._send_event(chunk)
            opened[index].set()

        await run_together(choices.generate(write), self._until_disconnected())
        if not body.stream:
            await self._respond(JSONResponse(replies.finish(), headers=self.headers))
            return
        if body.stream_options.include_usage:
            await self._send_event(replies.finish())
        await self._send_event("[DONE]", is_last=True)

    async def fail(self, error: RequestError) -> None:
        """Sends an error: as the last event if the stream has begun, or else as the response."""
        if self._streaming:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_EVENT_SECONDS):
                    await self._send_event(errors.error_body(error), is_last=True)
        else:
            await self._respond(errors.error_response(error, self.headers))

    async def _respond(self, response: JSONResponse) -> None:
        await response(self._request.scope, self._request.receive, self._send)

    async def _until_disconnected(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        raise _client_left()

    async def _send_event(self, data: Any, is_last: bool = False) -> None:
        """Sends one server-sent event, after the headers if it is the first."""
        if not self._streaming:
            self._streaming = True
            headers = {
                **self.headers,
                "content-type": "text/event-stream",
                "cache-control": "no-cache",
            }
            raw = [(name.encode(), value.encode()) for name, value in headers.items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": raw})
        text = data if isinstance(data, str) else json.dumps(data, separators=(",", ":"))
        event = f"data: {text}\n\n".encode()
        await self._send({"type": "http.response.body", "body": event, "more_body": not is_last})
