"""Formats log lines as text or JSON, with the ids of the call that wrote them."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from types import MappingProxyType

from opentelemetry.trace import Span

_IDS: ContextVar[Mapping[str, str]] = ContextVar("ids", default=MappingProxyType({}))


@contextmanager
def tagged(request_id: str, span: Span) -> Iterator[None]:
    """Adds the request's id and trace ids to every line that is logged inside the block."""
    ids = {"request_id": request_id}
    context = span.get_span_context()
    if context.is_valid:
        ids |= {"trace_id": f"{context.trace_id:032x}", "span_id": f"{context.span_id:016x}"}
    before = _IDS.set(ids)
    try:
        yield
    finally:
        _IDS.reset(before)


class TextFormatter(logging.Formatter):
    """Writes a line for people, with the call's ids as `key=value` at its end."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:
        ids = "".join(f" {key}={value}" for key, value in _IDS.get().items())
        return super().formatMessage(record) + ids


class JsonFormatter(logging.Formatter):
    """Writes each record as one JSON object."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **_IDS.get(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


FORMATTERS: dict[str, type[logging.Formatter]] = {"text": TextFormatter, "json": JsonFormatter}
