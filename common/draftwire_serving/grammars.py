"""Compiles requests' grammars off the event loop, within a time limit."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import grpc

from draftwire.errors import InvalidFieldError, RequestError
from draftwire_engine.grammar import MAX_COMPILES, Grammar, GrammarCompiler, GrammarError

COMPILE_SECONDS = 5.0
# Grammars have threads of their own, so that no other request queues behind a slow compile.
_THREADS = ThreadPoolExecutor(MAX_COMPILES, "grammar")


class GrammarPool:
    """Runs a `GrammarCompiler` on worker threads. llguidance releases the GIL while it compiles.

    Requests that bring the same grammar at the same time, as a reply's choices do, share one compile.
    """

    def __init__(self, compiler: GrammarCompiler, timeout: float = COMPILE_SECONDS) -> None:
        self.compiler = compiler
        self.timeout = timeout
        self._compiling: dict[str, Future[Grammar]] = {}

    async def compile(self, field: str, lark: str, output: Sequence[int] = ()) -> Grammar:
        """Returns the grammar's state after `output`. An error names `field`."""
        job = self._job_for(lark)
        result = asyncio.wrap_future(job)
        # The outcome counts as read even if this request gives up, or asyncio would log it.
        result.add_done_callback(lambda future: future.cancelled() or future.exception())
        await asyncio.wait([result], timeout=self.timeout)
        if job.cancel():
            message = "too many grammars are compiling"
            raise RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, retry_after=1)
        if not job.done():
            raise InvalidFieldError(field, f"it did not compile within {self.timeout:g} s")
        try:
            grammar = await asyncio.to_thread(job.result().after, output)
        except GrammarError as error:
            raise InvalidFieldError(field, str(error)) from None
        if grammar.error:
            raise InvalidFieldError(field, "the resumed output does not follow it")
        return grammar

    def _job_for(self, lark: str) -> Future[Grammar]:
        job = self._compiling.get(lark)
        if job is None:
            job = _THREADS.submit(self.compiler.compile, lark)
            self._compiling[lark] = job
            job.add_done_callback(lambda _: self._compiling.pop(lark, None))
        return job
