"""One HTTP request for completions, from its body to its last byte."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Send

from draftwire import GenerateRequest, GenerateResponse
from draftwire.errors import InvalidFieldError, RequestError
from draftwire.transport import MAX_MESSAGE_BYTES
from draftwire_draft.api.http import errors
from draftwire_draft.api.http.replies import Replies
from draftwire_draft.api.http.schema import Shared
from draftwire_draft.api.service import GenerationService
from draftwire_serving.tasks import in_background, run_together
from draftwire_serving.telemetry.calls import Call

BODY_SECONDS = 30.0
_LAST_EVENT_SECONDS = 1.0


def _gone() -> RequestError:
    return RequestError(grpc.StatusCode.CANCELLED, "the client has left")


class Exchange:
    """A stream's headers wait until every choice has started, so that a refusal has its own status."""

    def __init__(self, request: Request, send: Send) -> None:
        self._request, self._send = request, send
        self._streaming = False
        self.headers: dict[str, str] = {}

    async def read_body(self) -> bytes:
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
            raise _gone() from None
        return bytes(body)

    async def answer(
        self,
        service: GenerationService,
        call: Call,
        body: Shared,
        requests: Sequence[GenerateRequest],
        replies: Replies,
    ) -> None:
        started, opened = asyncio.Barrier(len(requests)), [asyncio.Event() for _ in requests]

        async def write(index: int, response: GenerateResponse) -> None:
            chunk = replies.add(index, response)
            if body.stream and response.HasField("start"):
                await started.wait()
                if index:  # OpenAI's client needs the choices to open in order
                    await opened[index - 1].wait()
            if chunk:
                await self._event(chunk)
            opened[index].set()

        async def generate_all() -> None:
            jobs = (
                service.generate(own, call, partial(write, n)) for n, own in enumerate(requests)
            )
            async with in_background(*jobs) as tasks:
                await asyncio.gather(*tasks)

        await run_together(generate_all(), self._until_disconnected())
        if not body.stream:
            await self.respond(JSONResponse(replies.last(), headers=self.headers))
            return
        if body.stream_options.include_usage:
            await self._event(replies.last())
        await self._event("[DONE]", is_last=True)

    async def fail(self, error: RequestError) -> None:
        if self._streaming:
            with suppress(TimeoutError):  # it may have stopped reading
                await asyncio.wait_for(
                    self._event(errors.describe(error), is_last=True), _LAST_EVENT_SECONDS
                )
        else:
            await self.respond(errors.error_response(error, self.headers))

    async def respond(self, response: JSONResponse) -> None:
        await response(self._request.scope, self._request.receive, self._send)

    async def _until_disconnected(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        raise _gone()

    async def _event(self, data: Any, is_last: bool = False) -> None:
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
