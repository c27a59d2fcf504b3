"""Logs the phases of a service's start-up, so that a slow start explains itself."""

from __future__ import annotations

import gc
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)


@contextmanager
def phase(doing: str) -> Iterator[None]:
    """Logs that a phase has begun, and then how long it took. `doing` is like "Loading the draft"."""
    logger.info("%s ...", doing)
    started = time.monotonic()
    yield
    logger.info("%s took %.1f s.", doing, time.monotonic() - started)


@contextmanager
def importing(what: str) -> Iterator[None]:
    """A phase of large imports, with the garbage collector off.

    Importing torch and transformers makes a million objects that all stay. Searching them for garbage
    would take a quarter of the time.
    """
    gc.disable()
    try:
        with phase(f"Importing {what}"):
            yield
    finally:
        gc.freeze()
        gc.enable()
