"""One HTTP request, from its body to its last byte."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

import grpc
from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Send

from draftwire.errors import InvalidFieldError, Reason, RequestError
from draftwire.transport import MAX_MESSAGE_BYTES
from draftwire_draft.api.http import errors
from draftwire_draft.api.http.choices import Choices
from draftwire_draft.text.records import Response
from draftwire_serving.tasks import run_together

# A client that sends its body slowly must not hold a connection for ever.
BODY_SECONDS = 30.0
# How long a stream's error event may wait for a client that has stopped reading.
_LAST_EVENT_SECONDS = 1.0

Event = dict[str, Any] | str
"""The data of a server-sent event. If it is an object with a `type`, that names the event too."""


class Replies(Protocol):
    """Turns the responses of one HTTP request's generations into an API's events, or its whole reply."""

    # Whether a prompt that is too long is reported in a stream, and not with a status.
    streams_overflow: bool
    # Whether `finish` takes too long to run on the event loop.
    is_large: bool

    def add(self, index: int, response: Response) -> Sequence[Event]:
        """Takes a response of choice `index`, and returns the events to stream for it."""

    def last_events(self) -> Sequence[Event]:
        """Returns the events that end a stream whose choices have all finished."""

    def error_events(self, error: RequestError) -> Sequence[Event]:
        """Returns the events that end a stream which has failed."""

    def finish(self) -> dict[str, Any]:
        """Returns a reply that was not streamed."""


def _encoded(event: Event) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event, separators=(',', ':'))}\n\n"


def _client_left() -> RequestError:
    return RequestError(grpc.StatusCode.CANCELLED, "the client has left")


class _WholeReply(JSONResponse):
    """A reply that is written straight to UTF-8, in less time and memory than through a string."""

    def render(self, content: Any) -> bytes:
        return to_json(content, inf_nan_mode="null")


class Exchange:
    """Reads one request's body, and sends its reply as JSON or as server-sent events.

    A stream's headers wait until every choice has started, so that a refusal gets its own status.
    """

    def __init__(self, request: Request, send: Send) -> None:
        self._request = request
        self._send = send
        self._streaming = False
        self._replies: Replies | None = None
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

    async def answer(self, choices: Choices, replies: Replies, is_streamed: bool) -> None:
        """Generates all choices at once and sends the reply. A disconnect cancels them."""
        self._replies = replies
        all_started = asyncio.Barrier(len(choices))
        opened = [asyncio.Event() for _ in range(len(choices))]

        async def write(index: int, response: Response) -> None:
            events = replies.add(index, response)
            if is_streamed and response.start:
                await all_started.wait()
                # OpenAI's client needs the choices to open in order.
                if index > 0:
                    await opened[index - 1].wait()
            if events:
                await self._send_events(events)
            opened[index].set()

        await run_together(choices.generate(write), self._until_disconnected())
        if is_streamed:
            await self._send_events(replies.last_events(), are_last=True)
        elif replies.is_large:
            await self.respond(await asyncio.to_thread(self._whole, replies))
        else:
            await self.respond(self._whole(replies))

    def _whole(self, replies: Replies) -> JSONResponse:
        return _WholeReply(replies.finish(), headers=self.headers)

    async def fail(self, error: RequestError) -> None:
        """Sends an error: as the last events if the stream has begun, or else as the response."""
        replies = self._replies
        is_overflow = error.reason == Reason.CONTEXT_LENGTH_EXCEEDED
        if replies and (self._streaming or (is_overflow and replies.streams_overflow)):
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_EVENT_SECONDS):
                    await self._send_events(replies.error_events(error), are_last=True)
        else:
            await self.respond(
                errors.error_response(error, self.headers, self._request.scope["path"])
            )

    async def respond(self, response: JSONResponse) -> None:
        await response(self._request.scope, self._request.receive, self._send)

    async def _until_disconnected(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        raise _client_left()

    async def _send_events(self, events: Sequence[Event], are_last: bool = False) -> None:
        """Sends server-sent events in one write, after the headers if they are the first."""
        if not self._streaming:
            self._streaming = True
            headers = {
                **self.headers,
                "content-type": "text/event-stream",
                "cache-control": "no-cache",
            }
            raw = [(name.encode(), value.encode()) for name, value in headers.items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": raw})
        body = "".join(map(_encoded, events)).encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": not are_last})
