"""`VerifierService`: describes the target, and admits streams."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import grpc

from draftwire.errors import RequestError
from draftwire.v1 import verifier_pb2 as pb
from draftwire_serving.limiter import StreamLimiter
from draftwire_serving.listener import VERIFIER_SERVICE, reports_errors
from draftwire_serving.telemetry.calls import Calls
from draftwire_verifier.api.metrics import VerifierMetrics
from draftwire_verifier.api.verify_stream import VerifyStream
from draftwire_verifier.core.engine import Engine
from draftwire_verifier.loading import LoadedTarget

_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Loaded:
    target: LoadedTarget
    engine: Engine
    metrics: VerifierMetrics


class VerifierService:
    """Handlers are coroutines, not generators: grpc.aio does not close a cancelled generator."""

    def __init__(self, limiter: StreamLimiter, calls: Calls, hang_timeout: float) -> None:
        self._limiter, self._calls, self._hang_timeout = limiter, calls, hang_timeout
        self.loaded: Loaded | None = None

    def _ready(self) -> Loaded:
        self._limiter.check_open()
        assert self.loaded
        if self.loaded.engine.watchdog.step_age > self._hang_timeout:
            raise RequestError(grpc.StatusCode.UNAVAILABLE, "the verifier's engine is hung", 0)
        return self.loaded

    @reports_errors
    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: Any
    ) -> pb.GetModelInfoResponse:
        loaded = self._ready()
        info = pb.GetModelInfoResponse(
            open_streams=len(self._limiter), progress=loaded.engine.progress()
        )
        info.MergeFrom(loaded.target.info)
        return info

    @reports_errors
    async def GetTokenizer(self, request: pb.GetTokenizerRequest, context: Any) -> None:
        target = self._ready().target
        for name, data in target.tokenizer_files.items():
            for start in range(0, max(len(data), 1), _CHUNK_BYTES):
                chunk = data[start : start + _CHUNK_BYTES]
                await context.write(
                    pb.GetTokenizerResponse(
                        name=name, data=chunk, fingerprint=target.info.fingerprint
                    )
                )

    @reports_errors
    async def Verify(self, requests: object, context: Any) -> None:
        with self._calls.rpc(f"{VERIFIER_SERVICE}/Verify", context) as call:
            loaded = self._ready()
            stream = VerifyStream(
                context, call, loaded.target, loaded.engine, loaded.metrics, self._limiter
            )
            await self._limiter.serve(stream.run)
