"""`VerifierService`: describes the target, and admits streams."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import grpc

from draftwire.errors import RequestError
from draftwire.gate import Gate
from draftwire.serving import VERIFIER_SERVICE, reports_errors
from draftwire.telemetry.calls import Calls
from draftwire.v1 import verifier_pb2 as pb
from draftwire_verifier.engine import Engine
from draftwire_verifier.metrics import VerifierMetrics
from draftwire_verifier.stream import VerifyStream
from draftwire_verifier.target import Target

_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Loaded:
    target: Target
    engine: Engine
    metrics: VerifierMetrics


class VerifierService:
    """Handlers are coroutines, not generators: grpc.aio does not close a cancelled generator."""

    def __init__(self, gate: Gate, calls: Calls, hang_timeout: float) -> None:
        self._gate, self._calls, self._hang_timeout = gate, calls, hang_timeout
        self.loaded: Loaded | None = None

    def _ready(self) -> Loaded:
        self._gate.check_open()
        assert self.loaded
        if self.loaded.engine.pulse.age > self._hang_timeout:
            raise RequestError(grpc.StatusCode.UNAVAILABLE, "the verifier's engine is hung", 0)
        return self.loaded

    @reports_errors
    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: Any
    ) -> pb.GetModelInfoResponse:
        loaded = self._ready()
        info = pb.GetModelInfoResponse(
            open_streams=len(self._gate), progress=loaded.engine.progress()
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
                context, call, loaded.target, loaded.engine, loaded.metrics, self._gate
            )
            await self._gate.serve(stream.run)
