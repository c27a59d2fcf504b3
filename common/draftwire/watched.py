"""Values that are read from files, and may change while a service runs."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import Generic, TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Short enough for a rotated secret to apply at once, long enough to keep file reads off each call.
_REREAD_SECONDS = 1.0


class Watched(Generic[T]):
    """Caches what `read` returns, and reads it again once it is a second old.

    The first read may raise. If a later one fails, as when a file is half written, the last good
    value stays in use and a warning is logged once.
    """

    def __init__(self, read: Callable[[], T]) -> None:
        self._read = read
        self._value = read()
        self._read_at = time.monotonic()
        self._last_error = ""

    @property
    def value(self) -> T:
        if time.monotonic() - self._read_at >= _REREAD_SECONDS:
            self._read_at = time.monotonic()
            try:
                self._value = self._read()
                self._last_error = ""
            except (OSError, ValueError) as error:
                if str(error) != self._last_error:
                    logger.warning("%s. The last good value stays in use.", error)
                self._last_error = str(error)
        return self._value
