"""Formats log lines as text or JSON, and writes them without ever blocking a service."""

from __future__ import annotations

import json
import logging
import os
import re
import select
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from types import MappingProxyType

from opentelemetry.metrics import Meter, Observation
from opentelemetry.trace import Span

# How many bytes of lines may wait for a slow reader: about 20 s at a thousand requests a second.
_BACKLOG_BYTES = 4 << 20
# How long a flush waits. A reader that takes longer is not waited for again until it has caught up.
_FLUSH_SECONDS = 0.25
# How long the process's exit waits for the last lines.
_CLOSE_SECONDS = 2.0

Fields = Mapping[str, str | float]
"""A line's values by name. Log them with `extra={"fields": ...}`, or as `json_fields` if the
message already has them in words."""

_PLAIN_VALUE = re.compile(r"[\w.,:/@+\[\]-]+")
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


def _quoted(value: str | float) -> str:
    """Quotes a value unless it is one plain word, so that it cannot pass for other fields or lines."""
    return str(value) if _PLAIN_VALUE.fullmatch(str(value)) else json.dumps(value)


class TextFormatter(logging.Formatter):
    """Writes a line for people, with its fields and the call's ids as `key=value` at its end."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:
        ids = "".join(f" {key}={value}" for key, value in _IDS.get().items())
        fields: Fields = getattr(record, "fields", {})
        values = "".join(f" {key}={_quoted(value)}" for key, value in fields.items())
        return super().formatMessage(record) + values + ids


class JsonFormatter(logging.Formatter):
    """Writes each record as one JSON object."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "json_fields", {}),
            **getattr(record, "fields", {}),
            **_IDS.get(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


FORMATTERS: dict[str, type[logging.Formatter]] = {"text": TextFormatter, "json": JsonFormatter}


class NonBlockingHandler(logging.Handler):
    """Writes lines to a file descriptor from a thread of its own, so a full pipe blocks only that.

    Lines that overflow the backlog, or that cannot be written, are dropped and counted. When writing
    works again, a line says how many were lost. A `descriptor` of None stands for a closed one.
    """

    def __init__(self, descriptor: int | None, backlog_bytes: int = _BACKLOG_BYTES) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._max_backlog_bytes = backlog_bytes
        self._reset()
        # A forked child has no writer thread, and must not repeat its parent's lines.
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.dropped = 0
        self._reported = 0
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._is_stuck = False
        self._changed = threading.Condition()
        self._writer: threading.Thread | None = None

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._encode(record)
        except Exception:  # A message's arguments can raise anything.
            self.handleError(record)
            return
        with self._changed:
            if self._backlog_bytes > self._max_backlog_bytes:
                self.dropped += 1
                return
            self._backlog.append(line)
            self._backlog_bytes += len(line)
            self._changed.notify_all()
            if self._writer is None:
                self._writer = threading.Thread(target=self._write_lines, name="log", daemon=True)
                self._writer.start()
        # An error is often the last thing that a process logs.
        if record.levelno >= logging.ERROR:
            self.flush()

    def flush(self) -> None:
        """Waits briefly for the backlog to be written."""
        with self._changed:
            if not self._is_stuck:
                is_written = self._changed.wait_for(lambda: not self._backlog, _FLUSH_SECONDS)
                self._is_stuck = not is_written

    def close(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, _CLOSE_SECONDS)
        super().close()

    def _encode(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(errors="backslashreplace")

    def _write_lines(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                line = self._backlog[0]
            is_written = self._write(line)
            if is_written and len(self._backlog) == 1:
                self._report_drops()
            with self._changed:
                self._backlog.popleft()
                self._backlog_bytes -= len(line)
                if not is_written:
                    self.dropped += 1
                if not self._backlog:
                    self._is_stuck = False
                    self._changed.notify_all()

    def _report_drops(self) -> None:
        if count := self.dropped - self._reported:
            message = f"{count} log lines were dropped, because standard error did not take them."
            record = logging.LogRecord(__name__, logging.WARNING, __file__, 0, message, None, None)
            if self._write(self._encode(record)):
                self._reported += count

    def _write(self, line: bytes) -> bool:
        """Writes a whole line, however long that takes. Returns False if that is impossible."""
        if self._descriptor is None:
            return False
        while line:
            try:
                line = line[os.write(self._descriptor, line) :]
            except BlockingIOError:
                # Another process that shares the descriptor has made it non-blocking.
                select.select([], [self._descriptor], [])
            except OSError:
                return False
        return True


def dropped_lines() -> int:
    """Returns how many log lines this process has dropped."""
    handlers = logging.getLogger().handlers
    return sum(handler.dropped for handler in handlers if isinstance(handler, NonBlockingHandler))


def export_dropped_lines(meter: Meter) -> None:
    """Reports `dropped_lines` as a metric, since the log itself may never be able to."""
    meter.create_observable_counter(
        "draftwire.logs.dropped",
        [lambda _: [Observation(dropped_lines())]],
        "{line}",
        "Log lines that standard error did not take.",
    )
