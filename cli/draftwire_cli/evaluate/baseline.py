"""Any OpenAI-compatible server as a side, timed as our own sides are."""

from __future__ import annotations

import http.client
import json
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import urlsplit

from draftwire import GenerateResponse
from draftwire_cli.evaluate.measure import Timing, token_seconds

_TIMEOUT = 600
_NEUTRAL = {
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1,
}  # not OpenAI's, but servers default them


class BaselineError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Server:
    def __init__(self, url: str, token: str | None = None) -> None:
        self._url = urlsplit(url)
        if (
            self._url.scheme not in ("http", "https")
            or not self._url.hostname
            or self._url.username
        ):
            raise BaselineError("it must be an http:// or https:// URL, with no password in it")
        self._headers = {"content-type": "application/json"}
        if token:
            self._headers["authorization"] = f"Bearer {token}"

    @contextmanager
    def open(
        self, route: str, body: Mapping[str, Any] | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """What goes wrong in the block, a reply of the wrong shape included, is a `BaselineError`."""
        url = self._url
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        try:
            with closing(kind(url.netloc, timeout=_TIMEOUT)) as connection:
                path = url.path.rstrip("/").removesuffix("/v1") + route
                connection.request(
                    "POST" if body else "GET",
                    path,
                    json.dumps(body) if body else None,
                    self._headers,
                )
                if (response := connection.getresponse()).status != 200:
                    raise BaselineError(
                        f"{route}: status {response.status}, {response.read(300).decode(errors='replace')}",
                        response.status,
                    )
                yield response
        except (
            AttributeError,
            LookupError,
            OSError,
            TypeError,
            ValueError,
            http.client.HTTPException,
        ) as error:
            raise BaselineError(f"{route}: {type(error).__name__}: {error}") from error


def events(response: http.client.HTTPResponse) -> Iterator[tuple[float, Any]]:
    """Each server-sent event, with the time that it came."""
    for line in response:
        if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
            yield time.perf_counter(), json.loads(line[5:])


def _tokens_so_far(event: Mapping[str, Any], delta: Mapping[str, Any]) -> int:
    """At a reply's first chunk. A server holds back the tokens that open a call."""
    if count := (event.get("usage") or {}).get("completion_tokens"):
        return int(count)
    if delta.get("tool_calls"):
        raise BaselineError(
            "it does not say how many tokens began its tool call, so it has no rate"
        )
    return 1


class Baseline:
    def __init__(self, server: Server, model: str | None) -> None:
        self._server = server
        if model is None:
            with server.open("/v1/models") as response:
                names = [own["id"] for own in json.load(response)["data"]]
            if len(names) != 1:
                raise BaselineError(
                    f"it serves {len(names)} models; name one with --baseline-model"
                )
        self.model: str = model or names[0]
        self.is_neutral, self._has_answered = True, False

    def generate(self, body: Mapping[str, Any]) -> Timing:
        try:
            timing = self._generate({**body, **_NEUTRAL} if self.is_neutral else body)
        except BaselineError as error:
            if self._has_answered or error.status not in (400, 422):
                raise
            self.is_neutral = False
            timing = self._generate(body)
        self._has_answered = True
        return timing

    def _generate(self, body: Mapping[str, Any]) -> Timing:
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        usage = {"include_usage": True} | (
            {"continuous_usage_stats": True} if self.is_neutral else {}
        )
        streamed = {"model": self.model, "stream": True, "stream_options": usage}
        first_tokens = 1
        times, texts, last, sent = list[float](), [], dict[str, Any](), time.perf_counter()
        with self._server.open(route, {**body, **streamed}) as response:
            for at, event in events(response):
                if "error" in event:
                    raise BaselineError(f"{route}: {event['error']}")
                last |= {key: value for key, value in event.items() if value}
                for choice in event.get("choices") or ():
                    delta = choice.get("delta") or {"content": choice.get("text")}
                    calls = (own.get("function") or {} for own in delta.get("tool_calls") or ())
                    texts += [
                        delta.get("reasoning") or delta.get("reasoning_content"),
                        delta.get("content"),
                    ]
                    texts += [call.get(part) for call in calls for part in ("name", "arguments")]
                    # EOS is counted in the usage and has no text, so its time comes with the finish.
                    if (
                        any(delta[key] for key in delta if key != "role")
                        or choice.get("finish_reason") == "stop"
                    ):
                        first_tokens = first_tokens if times else _tokens_so_far(event, delta)
                        times.append(at)
            if not (times and "usage" in last):
                raise BaselineError(f"{route}: its stream had no tokens or no usage")
            later, own_ms = (
                last["usage"]["completion_tokens"] - first_tokens,
                last.get("timings", {}).get("predicted_ms"),
            )
            prompt_tokens = last["usage"]["prompt_tokens"]
        # The API does not say how many tokens a chunk has, so each gets the mean.
        seconds = [
            wait * (len(times) - 1) / later
            for wait in token_seconds((at, 1) for at in times)
            if later > 0
        ]
        reply = [GenerateResponse(text="".join(filter(None, texts)))]
        return Timing(
            prompt_tokens,
            [],
            sent,
            times[0],
            times[-1],
            later,
            [],
            seconds,
            reply,
            own_ms and own_ms / 1e3,
        )
