"""The gRPC `GenerationService`, through which the HTTP routes generate too."""

from __future__ import annotations

from typing import Any

import grpc

from draftwire.errors import RequestError
from draftwire.v1.generation_pb2 import GenerateRequest
from draftwire.v1.verifier_pb2 import GetModelInfoResponse
from draftwire_draft.api.grpc_request import parse_request
from draftwire_draft.generation.generation import Generation, ServiceContext, Write
from draftwire_draft.generation.metrics import DraftMetrics
from draftwire_draft.generation.record import GenerationRecord
from draftwire_serving.limiter import StreamLimiter
from draftwire_serving.listener import GENERATION_SERVICE, reports_errors
from draftwire_serving.telemetry.calls import Call, Calls


class GenerationService:
    """Admits each request, runs it as a `Generation`, and records how it ended."""

    def __init__(self, limiter: StreamLimiter, calls: Calls, metrics: DraftMetrics) -> None:
        self._limiter = limiter
        self._calls = calls
        self._metrics = metrics
        self.backing: ServiceContext | None = None  # set before the limiter opens

    @property
    def is_ready(self) -> bool:
        return self._limiter.is_open and bool(self.backing and self.backing.fleet.is_available)

    def models(self) -> dict[str, GetModelInfoResponse]:
        """Returns the models by the names that the OpenAI API takes, the newest first."""
        self._limiter.check_open()
        assert self.backing
        infos = [target.info for target in self.backing.fleet.targets.values()][::-1]
        if not infos:
            raise RequestError(grpc.StatusCode.UNAVAILABLE, "no verifier answers", retry_after=1)
        if names := self.backing.config.served_model_name:
            return {name.strip(): infos[0] for name in names.split(",")}
        return {info.model: info for info in infos}

    @reports_errors
    async def Generate(self, request: bytes, context: Any) -> None:
        """Handles the RPC. It is a coroutine, since grpc.aio never closes a cancelled generator."""
        with self._calls.rpc(f"{GENERATION_SERVICE}/Generate", context) as call:
            await self.generate(await parse_request(request), call, context.write)

    async def generate(self, request: GenerateRequest, call: Call, write: Write) -> None:
        """Runs one generation to its end, and passes each response to `write`."""
        record = GenerationRecord(call, self._metrics, request)

        async def run() -> None:
            assert self.backing
            await Generation(self.backing, request, call, record).run(write)

        try:
            await self._limiter.serve(run)
        except BaseException as error:
            record.close(call.code_for(error))
            raise
        record.close(call.code_for(None))
