"""`VerifierService`: describes the target, and admits generations."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Coroutine
from typing import Any

import grpc

from draftwire.durations import to_seconds
from draftwire.errors import RequestError
from draftwire.v1 import verifier_pb2 as pb
from draftwire_serving.access import TOKEN_NEEDED, Access
from draftwire_serving.limiter import StreamLimiter
from draftwire_serving.listener import VERIFIER_SERVICE, reports_errors
from draftwire_serving.telemetry.calls import Call, Calls
from draftwire_verifier.api.dispatcher import Dispatcher
from draftwire_verifier.api.verify_batch import VerifyBatch
from draftwire_verifier.api.verify_stream import CallLimits, VerifyStream

# A generation has this name in traces, logs and metrics, whichever RPC carries it.
_VERIFY = f"{VERIFIER_SERVICE}/Verify"
_TOKENIZER_CHUNK_BYTES = 1 << 20
# A verifier's id is in log lines, so it is short. It need only be unique within a fleet.
_ID_BYTES = 6


class VerifierService:
    """The gRPC servicer. Its handlers are coroutines, since grpc.aio does not close a generator."""

    def __init__(
        self, limiter: StreamLimiter, calls: Calls, access: Access, hang_timeout: float
    ) -> None:
        self.dispatcher: Dispatcher | None = None  # set before the limiter opens
        self.limits = CallLimits()
        self._limiter = limiter
        self._calls = calls
        self._access = access
        self._hang_timeout = hang_timeout
        self.verifier_id = secrets.token_hex(_ID_BYTES)

    def _ready_dispatcher(self) -> Dispatcher:
        self._limiter.check_open()
        assert self.dispatcher
        if self.dispatcher.engine.watchdog.step_age > self._hang_timeout:
            message = "the verifier's engine is hung"
            raise RequestError(grpc.StatusCode.UNAVAILABLE, message, retry_after=0)
        return self.dispatcher

    @reports_errors
    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: Any
    ) -> pb.GetModelInfoResponse:
        dispatcher = self._ready_dispatcher()
        info = pb.GetModelInfoResponse(
            open_streams=len(self._limiter),
            max_open_streams=self._limiter.limit,
            progress=dispatcher.progress(),
            cache_usage=dispatcher.cache_usage,
        )
        info.MergeFrom(dispatcher.info)
        return info

    @reports_errors
    async def GetTokenizer(self, request: pb.GetTokenizerRequest, context: Any) -> None:
        dispatcher = self._ready_dispatcher()
        fingerprint = dispatcher.info.fingerprint
        for name, data in dispatcher.tokenizer_files.items():
            for start in range(0, max(len(data), 1), _TOKENIZER_CHUNK_BYTES):
                chunk = data[start : start + _TOKENIZER_CHUNK_BYTES]
                await context.write(
                    pb.GetTokenizerResponse(name=name, data=chunk, fingerprint=fingerprint)
                )

    @reports_errors
    async def Verify(self, requests: object, context: Any) -> None:
        with self._calls.rpc(_VERIFY, context) as call:
            stream = VerifyStream(
                context, call, self._ready_dispatcher(), self._limiter, self.limits
            )
            await self._limiter.serve(stream.run)

    @reports_errors
    async def VerifyBatch(self, requests: object, context: Any) -> None:
        batch = VerifyBatch(
            context, self._ready_dispatcher(), self._limiter, self.limits, self._serve_generation
        )
        await batch.run(self.verifier_id)

    async def _serve_generation(
        self, start: pb.BatchStart, generate: Callable[[Call], Coroutine[Any, Any, None]]
    ) -> None:
        # A call can outlive its token, so each generation shows one.
        if not self._access.allows(start.metadata.get("authorization", "")):
            raise RequestError(grpc.StatusCode.UNAUTHENTICATED, TOKEN_NEEDED)
        timeout = to_seconds(start.timeout) if start.HasField("timeout") else None
        with self._calls.carried(_VERIFY, dict(start.metadata), timeout) as call:
            self._ready_dispatcher()
            await self._limiter.serve(lambda: generate(call))


def add_to_server(service: VerifierService, server: grpc.aio.Server) -> None:
    """Registers the service, as the generated code does but with no deserializer for the streams.

    Their handlers get bytes, and check a message's counts before they parse it.
    """
    handlers: dict[str, Any] = {
        "GetModelInfo": grpc.unary_unary_rpc_method_handler(
            service.GetModelInfo,
            pb.GetModelInfoRequest.FromString,
            pb.GetModelInfoResponse.SerializeToString,
        ),
        "GetTokenizer": grpc.unary_stream_rpc_method_handler(
            service.GetTokenizer,
            pb.GetTokenizerRequest.FromString,
            pb.GetTokenizerResponse.SerializeToString,
        ),
        "Verify": grpc.stream_stream_rpc_method_handler(
            service.Verify, response_serializer=pb.VerifyResponse.SerializeToString
        ),
        "VerifyBatch": grpc.stream_stream_rpc_method_handler(
            service.VerifyBatch, response_serializer=pb.VerifyBatchResponse.SerializeToString
        ),
    }
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(VERIFIER_SERVICE, handlers)]
    )
