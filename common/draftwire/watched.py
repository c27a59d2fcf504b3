"""Settings that live in files, and change while a service runs."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import Generic, TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")

_REREAD_SECONDS = 1.0


class Watched(Generic[T]):
    """The first read may raise. After it, a file that is gone or half written changes nothing."""

    def __init__(self, read: Callable[[], T]) -> None:
        self._read, self._value, self._read_at = read, read(), time.monotonic()
        self._complaint = ""

    @property
    def value(self) -> T:
        if time.monotonic() - self._read_at >= _REREAD_SECONDS:
            self._read_at = time.monotonic()
            try:
                self._value, self._complaint = self._read(), ""
            except (OSError, ValueError) as error:
                if str(error) != self._complaint:
                    logger.warning("%s. The last good value stays in use.", error)
                self._complaint = str(error)
        return self._value
