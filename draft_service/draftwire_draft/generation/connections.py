"""Keeps one call to each verifier, and finds the call for each generation."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self, TypeVar

from draftwire.v1.verifier_pb2 import BatchStart
from draftwire_draft.fleet.replica import Replica
from draftwire_draft.generation.verify_call import (
    BatchCall,
    CallSettings,
    ReportVerdicts,
    SingleCall,
    VerifyCall,
)

CallType = TypeVar("CallType", bound=VerifyCall)

# An address that refused VerifyBatch is asked again after this long, since it may have been upgraded.
_RETRY_BATCH_SECONDS = 30.0


class Connections:
    """The open calls to all verifiers. Leaving its `async with` block ends them.

    A proxy balances calls, and cannot see the generations inside one. So behind a proxy each
    generation opens a call of its own, with its affinity key, to learn which verifier the proxy
    chooses. If that verifier already has a call, the generation joins it. Its own call then carries
    nothing, and stays open only so that the proxy counts the generation in that verifier's load.
    """

    def __init__(self, settings: CallSettings, report: ReportVerdicts) -> None:
        self._settings = settings
        self._report = report
        self._tasks: dict[VerifyCall, asyncio.Task[None]] = {}
        # The call that new generations join, by address and, behind a proxy, by verifier id.
        self._shared: dict[tuple[Replica, str], BatchCall] = {}

    @property
    def calls(self) -> list[VerifyCall]:
        return list(self._tasks)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    @asynccontextmanager
    async def call_for(
        self, replica: Replica, affinity: str, start: BatchStart
    ) -> AsyncIterator[VerifyCall]:
        """Yields the call on which to start a generation. The block lasts while it runs there."""
        arguments = (replica, affinity, self._settings, self._report)
        refused_at = replica.refused_batch_at
        if refused_at is not None and self._settings.clock() - refused_at < _RETRY_BATCH_SECONDS:
            yield self._run(SingleCall(*arguments, start))
        elif not replica.is_balanced:
            yield self._find(replica, "") or self._share(self._run(BatchCall(*arguments)), "")
        else:
            call = self._run(BatchCall(*arguments))
            call.is_held = True
            try:
                await call.answered.wait()
                shared = self._find(replica, call.verifier_id)
                yield shared or self._share(call, call.verifier_id)
            finally:
                call.is_held = False
                if self._shared.get((replica, call.verifier_id)) is not call:
                    call.retire()

    def _find(self, replica: Replica, verifier_id: str) -> BatchCall | None:
        call = self._shared.get((replica, verifier_id))
        return None if call is None or call.is_retired else call

    def _share(self, call: BatchCall, verifier_id: str) -> BatchCall:
        self._shared = {key: other for key, other in self._shared.items() if not other.is_retired}
        self._shared[call.replica, verifier_id] = call
        return call

    def _run(self, call: CallType) -> CallType:
        # The call outlives the request that opens it, so it must not keep that request's log tags.
        task = asyncio.create_task(call.run(), context=contextvars.Context())
        self._tasks[call] = task
        task.add_done_callback(lambda _: self._tasks.pop(call))
        return call
