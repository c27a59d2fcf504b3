"""Divides a reply into parts: runs of reasoning, runs of text, and tool calls.

The Responses API calls them output items, and Anthropic's calls them content blocks. Both stream one
part at a time, with events that open, extend and close it.
"""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from draftwire import FINISH_REASON_STOP
from draftwire.errors import RequestError
from draftwire.messages import join_calls
from draftwire.v1.generation_pb2 import GenerationFinish, GenerationStart
from draftwire_draft.api.openai.replies import Json, joined
from draftwire_draft.text.records import Response

Events = Iterator[Json]


class Kind(enum.Enum):
    REASONING = enum.auto()
    TEXT = enum.auto()
    CALL = enum.auto()


@dataclass
class Part:
    """One part of a reply. A call's text is its arguments."""

    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class PartsBuilder(ABC):
    """Builds the events of a reply with one choice, and from them the whole reply.

    A reply that is not streamed is read as one large response, so that its parts do not depend on how
    passes grouped its tokens.
    """

    streams_overflow = False
    is_large = False

    def __init__(self, is_streamed: bool) -> None:
        self._is_streamed = is_streamed
        self._unread: list[Response] = []
        self._part: Part | None = None

    def add(self, index: int, response: Response) -> list[Json]:
        """Takes the next response, and returns the events to stream for it."""
        if self._is_streamed:
            return list(self._read(response))
        self._unread.append(response)
        return []

    def last_events(self) -> list[Json]:
        """Returns nothing, since the last response has ended the stream."""
        return []

    def finish(self) -> Json:
        """Returns a reply that was not streamed."""
        for _ in self._read(joined(self._unread)):
            pass
        return self._whole()

    @abstractmethod
    def error_events(self, error: RequestError) -> list[Json]:
        """Returns the events that end a stream which has failed."""

    @abstractmethod
    def _started(self, start: GenerationStart) -> Events: ...

    @abstractmethod
    def _opened(self, part: Part) -> Events: ...

    @abstractmethod
    def _extended(self, part: Part, piece: str) -> Events: ...

    @abstractmethod
    def _closed(self, part: Part) -> Events: ...

    @abstractmethod
    def _finished(self, finish: GenerationFinish) -> Events: ...

    @abstractmethod
    def _whole(self) -> Json:
        """Returns the reply as far as its events have described it."""

    def _read(self, response: Response) -> Events:
        if response.start:
            yield from self._started(response.start)
        calls = join_calls(response.tool_calls)
        # A call with no name began in an earlier response, so it goes before all else.
        if calls and not calls[0].name:
            yield from self._extend(calls.pop(0).arguments)
        for kind, text in ((Kind.REASONING, response.reasoning), (Kind.TEXT, response.text)):
            if text and not (self._part and self._part.kind == kind):
                yield from self._begin(kind)
            yield from self._extend(text)
        for call in calls:
            yield from self._begin(Kind.CALL, call.id, call.name)
            yield from self._extend(call.arguments)
        if finish := response.finish:
            if part := self._part:
                is_half_a_call = part.kind == Kind.CALL and not finish.tool_calls
                part.is_cut_short = finish.reason != FINISH_REASON_STOP or is_half_a_call
                yield from self._closed(part)
            yield from self._finished(finish)

    def _begin(self, kind: Kind, call_id: str = "", name: str = "") -> Events:
        if self._part:
            yield from self._closed(self._part)
        self._part = Part(kind, self._part.index + 1 if self._part else 0, call_id, name)
        yield from self._opened(self._part)

    def _extend(self, piece: str) -> Events:
        if piece:
            assert self._part
            self._part.pieces.append(piece)
            yield from self._extended(self._part, piece)
