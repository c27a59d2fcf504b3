"""`VerifierService`: carries messages between streams and the engine."""

from __future__ import annotations

import asyncio
from typing import Any

import grpc

from draftwire.errors import InvalidFieldError, RequestError
from draftwire.serving import from_any_thread, reports_errors, run_together
from draftwire.tree import Tree
from draftwire.v1 import verifier_pb2 as pb
from draftwire_verifier.admission import admit, check_window
from draftwire_verifier.engine import Engine
from draftwire_verifier.request import Hint, Request
from draftwire_verifier.target import Target

_CHUNK_BYTES = 1 << 20


class VerifierService:
    """Handlers are coroutines, not generators: grpc.aio does not close a cancelled generator."""

    def __init__(self) -> None:
        self._loaded: tuple[Target, Engine] | None = None

    def open(self, target: Target, engine: Engine) -> None:
        self._loaded = target, engine

    def _ready(self) -> tuple[Target, Engine]:
        if self._loaded is None:
            raise RequestError(grpc.StatusCode.UNAVAILABLE, "the verifier is loading its model")
        return self._loaded

    @reports_errors
    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: Any
    ) -> pb.GetModelInfoResponse:
        return self._ready()[0].info

    @reports_errors
    async def GetTokenizer(self, request: pb.GetTokenizerRequest, context: Any) -> None:
        target, _ = self._ready()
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
        target, engine = self._ready()
        first = await context.read()
        if first is grpc.aio.EOF or not first.HasField("start"):
            raise InvalidFieldError("start", "the first message must be a start message")
        # Holds at most a verdict for each token of the context, however slowly it is read.
        outbox: asyncio.Queue[pb.Verdict | RequestError] = asyncio.Queue()
        request = await asyncio.to_thread(admit, first.start, target, from_any_thread(outbox))
        try:
            if request.finish_reason:  # resumed with nothing left to do
                position = len(request.token_ids)
                outbox.put_nowait(
                    pb.Verdict(position=position, finish_reason=request.finish_reason)
                )
            else:
                engine.add(request)
            started = pb.VerifyStarted(
                sampling=first.start.sampling,
                max_length=request.max_length,
                outlook=engine.outlook(),
            )
            await run_together(
                _write_verdicts(context, started, outbox),
                _read_windows(context, request, target, engine),
            )
        finally:
            engine.cancel(request)


async def _read_windows(context: Any, request: Request, target: Target, engine: Engine) -> None:
    hint = Hint(0, Tree())
    while (message := await context.read()) is not grpc.aio.EOF:
        if not message.HasField("window"):
            raise InvalidFieldError("window", "every message after the first must be a window")
        hint = check_window(message.window, len(request.token_ids), target.info)
        engine.offer(request, hint)
    # Half-closed: the last window still counts, but no other will come.
    engine.offer(request, Hint(hint.position, hint.tree, 0.0, hint.id, hint.arrived))


async def _write_verdicts(
    context: Any, started: pb.VerifyStarted, outbox: asyncio.Queue[pb.Verdict | RequestError]
) -> None:
    await context.write(pb.VerifyResponse(started=started))
    while True:
        verdict = await outbox.get()
        if isinstance(verdict, RequestError):
            raise verdict
        await context.write(pb.VerifyResponse(verdict=verdict))
        if verdict.finish_reason:
            return
