"""Refuses a request that no verifier has room for, before the work of parsing or tokenizing it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from draftwire.errors import RequestError
from draftwire_draft.fleet.fleet import Fleet

# The delay that a refused client is asked to wait before it tries again.
RETRY_SECONDS = 1.0


class Admission:
    """Counts the requests that are on their way to a verifier, and refuses those that cannot fit.

    In a burst, the verifiers fill only after the requests have been tokenized, so their own refusals
    would come late. A request counts only those at its own stage or past it, so that newcomers cannot
    take the place of one that has been parsed.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._num_parsing = 0
        self._num_tokenizing = 0

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Holds a place while an HTTP body is parsed, or raises RESOURCE_EXHAUSTED."""
        self._check_room(self._num_parsing + self._num_tokenizing)
        self._num_parsing += 1
        try:
            yield
        finally:
            self._num_parsing -= 1

    @contextmanager
    def tokenizing(self) -> Iterator[None]:
        """Holds a place while a new generation is prepared, or raises RESOURCE_EXHAUSTED."""
        self._check_room(self._num_tokenizing)
        self._num_tokenizing += 1
        try:
            yield
        finally:
            self._num_tokenizing -= 1

    def _check_room(self, num_ahead: int) -> None:
        if num_ahead >= self._fleet.room:
            message = "the verifiers have their limit of streams (--max-running, --max-queued)"
            raise RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, RETRY_SECONDS)
