"""Times any OpenAI-compatible server from the client's side, as our own services are timed."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from draftwire import GenerateResponse
from draftwire_cli.evaluate.http import http_client
from draftwire_cli.evaluate.measure import Timing, token_seconds

# A loaded server on a CPU can take minutes over a long prompt.
_TIMEOUT_SECONDS = 600
_QUOTED_ERROR_BYTES = 300
# These fields are vLLM's and not OpenAI's, so a strict server refuses them.
_EXTENSIONS = ("top_k", "min_p", "repetition_penalty", "cache_salt")
# vLLM's counters of speculation, by our names for them.
_COUNTERS = {
    "vllm:spec_decode_num_draft_tokens_total": "drafted",
    "vllm:spec_decode_num_accepted_tokens_total": "accepted",
}
# Reading a reply of an unexpected shape raises one of these.
_SHAPE_ERRORS = (AttributeError, LookupError, TypeError, ValueError)


class BaselineError(Exception):
    """The baseline cannot be measured. `status` is the HTTP status, if it refused a request."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Splits at newlines alone. `iter_lines` also splits at U+2028, which JSON strings may hold."""
    unfinished = b""
    for chunk in chunks:
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        yield from lines
    yield unfinished


class Server:
    """An HTTP server's base URL and API key."""

    def __init__(self, url: str, token: str | None = None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise BaselineError("it must be an http:// or https:// URL, with no password in it")
        prefix = parts.path.rstrip("/").removesuffix("/v1")
        self._base_url = f"{parts.scheme}://{parts.netloc}{prefix}"
        self._headers = {"authorization": f"Bearer {token}"} if token else {}
        self._client = http_client()

    @contextmanager
    def open(self, route: str, body: Mapping[str, Any] | None = None) -> Iterator[Iterator[bytes]]:
        """Sends a POST with `body`, or else a GET, and yields the reply's lines as they arrive.

        Whatever goes wrong in the block, including a reply of the wrong shape, is a `BaselineError`.
        """
        try:
            with self._client.stream(
                "POST" if body else "GET",
                self._base_url + route,
                json=body,
                headers=self._headers,
                timeout=_TIMEOUT_SECONDS,
            ) as response:
                status = response.status_code
                if status != 200:
                    start = next(response.iter_bytes(_QUOTED_ERROR_BYTES), b"")
                    quoted = start.decode(errors="replace")
                    raise BaselineError(f"{route}: status {status}, {quoted}", status)
                yield _lines(response.iter_bytes())
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, *_SHAPE_ERRORS) as error:
            raise BaselineError(f"{route}: {type(error).__name__}: {error}") from error


def events(lines: Iterable[bytes]) -> Iterator[tuple[float, Any]]:
    """Yields the arrival time and the JSON of each server-sent event."""
    for line in lines:
        name, _, data = line.partition(b":")
        if name == b"data" and data.strip() != b"[DONE]":
            yield time.perf_counter(), json.loads(data)


def _tokens_in_first_chunk(event: Mapping[str, Any], delta: Mapping[str, Any]) -> int:
    """Returns how many tokens a reply began with. Servers hold back those that open a tool call."""
    if count := (event.get("usage") or {}).get("completion_tokens"):
        return int(count)
    if delta.get("tool_calls"):
        raise BaselineError(
            "it does not say how many tokens began its tool call, so it has no rate"
        )
    return 1


def _text_of(delta: Mapping[str, Any]) -> str:
    """Returns all that a chunk says: its reasoning, its content and its calls."""
    parts = [delta.get("reasoning") or delta.get("reasoning_content"), delta.get("content")]
    for call in delta.get("tool_calls") or ():
        function = call.get("function") or {}
        parts += [function.get("name"), function.get("arguments")]
    return "".join(filter(None, parts))


@dataclass
class _StreamedReply:
    """Collects the text and the arrival times of one reply's events."""

    sent: float
    text: str = ""
    arrivals: list[float] = field(default_factory=list)
    first_tokens: int = 1
    # The latest value of each of the events' fields, such as "usage".
    latest: dict[str, Any] = field(default_factory=dict)

    def add(self, arrival: float, event: Mapping[str, Any]) -> None:
        self.latest |= {key: value for key, value in event.items() if value}
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {"content": choice.get("text")}
            self.text += _text_of(delta)
            has_content = any(value for key, value in delta.items() if key != "role")
            # EOS is counted in the usage and has no text, so its time comes with the finish.
            if has_content or choice.get("finish_reason") == "stop":
                if not self.arrivals:
                    self.first_tokens = _tokens_in_first_chunk(event, delta)
                self.arrivals.append(arrival)

    def timing(self) -> Timing:
        usage = self.latest["usage"]
        later_tokens = usage["completion_tokens"] - self.first_tokens
        seconds = []
        if later_tokens > 0:
            # The API does not say how many tokens a chunk has, so each gets the mean.
            chunks_per_token = (len(self.arrivals) - 1) / later_tokens
            waits = token_seconds((arrival, 1) for arrival in self.arrivals)
            seconds = [wait * chunks_per_token for wait in waits]
        # llama.cpp's server reports its own decoding time.
        reported_ms = self.latest.get("timings", {}).get("predicted_ms")
        return Timing(
            prompt_tokens=usage["prompt_tokens"],
            outputs=[],
            sent=self.sent,
            first_token=self.arrivals[0],
            last_token=self.arrivals[-1],
            later_tokens=later_tokens,
            token_seconds=seconds,
            responses=[GenerateResponse(text=self.text)],
            reported_seconds=reported_ms and reported_ms / 1e3,
        )


class Baseline:
    """One model behind an OpenAI API. `takes_extensions` is False if it refuses vLLM's fields."""

    def __init__(self, server: Server, model: str | None) -> None:
        self._server = server
        self.model = self._only_model() if model is None else model
        self.takes_extensions = True
        self._has_answered = False

    def _only_model(self) -> str:
        with self._server.open("/v1/models") as lines:
            names: list[str] = [card["id"] for card in json.loads(b"".join(lines))["data"]]
        if len(names) != 1:
            raise BaselineError(f"it serves {len(names)} models; name one with --baseline-model")
        return names[0]

    def speculation_counts(self) -> Counter[str] | None:
        """Returns the server's totals of drafted and accepted tokens, if it has metrics."""
        counts: Counter[str] = Counter()
        try:
            with self._server.open("/metrics") as lines:
                for family in text_string_to_metric_families(b"\n".join(lines).decode()):
                    for sample in family.samples:
                        if sample.name in _COUNTERS:
                            counts[_COUNTERS[sample.name]] += int(sample.value)
        except BaselineError:
            return None
        return counts

    def generate(
        self, body: Mapping[str, Any], on_event: Callable[[object], None] | None = None
    ) -> Timing:
        """Times one request. If the very first is refused, it is tried with OpenAI's fields alone."""
        try:
            timing = self._generate(body, on_event)
        except BaselineError as error:
            if self._has_answered or error.status not in (400, 422):
                raise
            self.takes_extensions = False
            timing = self._generate(body, on_event)
        self._has_answered = True
        return timing

    def _streaming(self, body: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the body to send, which asks for a stream with its usage."""
        stream_options = {"include_usage": True}
        sent = {**body, "model": self.model, "stream": True, "stream_options": stream_options}
        if not self.takes_extensions:
            return {name: value for name, value in sent.items() if name not in _EXTENSIONS}
        stream_options["continuous_usage_stats"] = True
        # Every server takes -1 for no limit, while older ones refuse 0.
        return sent | {"top_k": sent.get("top_k") or -1}

    def _generate(
        self, body: Mapping[str, Any], on_event: Callable[[object], None] | None
    ) -> Timing:
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        reply = _StreamedReply(sent=time.perf_counter())
        with self._server.open(route, self._streaming(body)) as lines:
            for arrival, event in events(lines):
                if "error" in event:
                    raise BaselineError(f"{route}: {event['error']}")
                reply.add(arrival, event)
                if on_event:
                    on_event(event)
            if not (reply.arrivals and "usage" in reply.latest):
                raise BaselineError(f"{route}: its stream had no tokens or no usage")
            return reply.timing()
