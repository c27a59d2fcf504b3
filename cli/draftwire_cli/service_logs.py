"""Reads the log of a service that runs as a child process with `--log-format json`."""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass


@dataclass(frozen=True)
class LogEntry:
    """One line of a service's standard error."""

    level: int
    message: str

    @classmethod
    def parse(cls, line: str) -> LogEntry:
        """Parses a line. One that is not a log record, such as native code writes, is a warning."""
        try:
            record = json.loads(line)
            level = logging.getLevelNamesMapping()[record["level"]]
            message = record["message"]
        except (KeyError, TypeError, ValueError):
            return cls(logging.WARNING, line)
        if "exception" in record:
            message += f"\n{record['exception']}"
        return cls(level, message)

    @property
    def is_progress(self) -> bool:
        """Whether it only says what the service is doing, and reports no problem."""
        return self.level < logging.WARNING
