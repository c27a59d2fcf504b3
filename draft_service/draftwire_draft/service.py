"""`GenerationService`: the public API."""

from __future__ import annotations

from typing import Any

from draftwire.gate import Gate
from draftwire.serving import GENERATION_SERVICE, reports_errors
from draftwire.telemetry.calls import Call, Calls
from draftwire.v1.generation_pb2 import GenerateRequest
from draftwire_draft.generation import Backing, Generation, Write
from draftwire_draft.metrics import DraftMetrics
from draftwire_draft.record import GenerationRecord


class GenerationService:
    """The handler is a coroutine, not a generator: grpc.aio does not close a cancelled generator."""

    def __init__(self, gate: Gate, calls: Calls, metrics: DraftMetrics) -> None:
        self._gate, self._calls, self._metrics = gate, calls, metrics
        self.backing: Backing | None = None  # set before the gate opens

    @reports_errors
    async def Generate(self, request: GenerateRequest, context: Any) -> None:
        with self._calls.rpc(f"{GENERATION_SERVICE}/Generate", context) as call:
            await self.generate(request, call, context.write)

    async def generate(self, request: GenerateRequest, call: Call, write: Write) -> None:
        record = GenerationRecord(call, self._metrics, request)

        async def run() -> None:
            assert self.backing
            await Generation(self.backing, request, call, record).run(write)

        try:
            await self._gate.serve(run)
        except BaseException as error:
            record.close(call.code_for(error))
            raise
        record.close(call.code_for(None))
