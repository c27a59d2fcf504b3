"""`VerifierService`: checks what arrives, and carries messages between streams and the engine."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.duration_pb2 import Duration

from draftwire import options
from draftwire.durations import to_seconds
from draftwire.errors import InvalidFieldError, RequestError
from draftwire.serving import from_any_thread, reports_errors, run_together
from draftwire.tree import Tree
from draftwire.v1 import verifier_pb2 as pb
from draftwire_engine.blocks import BlockTable
from draftwire_engine.settings import settings_for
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
        request = await asyncio.to_thread(_admit, first.start, target, from_any_thread(outbox))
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


def _wait_seconds(field: str, wait: Duration, info: pb.GetModelInfoResponse) -> float:
    if to_seconds(wait) < 0:
        raise InvalidFieldError(field, "must not be negative")
    return min(to_seconds(wait), to_seconds(info.max_wait))


def _admit(start: pb.VerifyStart, target: Target, deliver: Callable[..., Any]) -> Request:
    """Checks a start message, and resolves its sampling options in place."""
    info = target.info
    if start.model_fingerprint not in ("", info.fingerprint):
        raise RequestError(
            grpc.StatusCode.FAILED_PRECONDITION,
            f"model_fingerprint: this verifier serves another model, {info.model} ({info.fingerprint})",
        )
    if start.stopping.stop_strings:
        raise InvalidFieldError(
            "stopping.stop_strings", "the verifier has no text; match them and cancel"
        )
    start.sampling.CopyFrom(options.resolve_sampling(start.sampling, info))
    max_length = options.check_start(start, info)
    return Request(
        settings=settings_for(start, info, target.banned_ids),
        token_ids=[*start.prompt_token_ids, *start.output_token_ids],
        prompt_length=len(start.prompt_token_ids),
        max_length=max_length,
        ending_ids=options.ending_ids(start.stopping, info),
        deliver=deliver,
        node_limit=options.node_limit(start.speculation),
        top_logprobs=start.sampling.top_logprobs
        if start.sampling.HasField("top_logprobs")
        else None,
        max_wait=_wait_seconds("max_wait", start.max_wait, info),
        table=BlockTable(start.cache_salt),
        last_commit=time.monotonic(),
    )


def _check_window(window: pb.Window, committed: int, info: pb.GetModelInfoResponse) -> Hint:
    options.check_range("window.position", window.position, 0, committed)
    tree = Tree.from_window(window)
    options.check_token_ids("window.token_ids", tree.token_ids, info.vocabulary_size)
    has_wait = window.HasField("max_wait")
    max_wait = _wait_seconds("window.max_wait", window.max_wait, info) if has_wait else None
    return Hint(window.position, tree, max_wait, window.id, time.monotonic())


async def _read_windows(context: Any, request: Request, target: Target, engine: Engine) -> None:
    hint = Hint(0, Tree())
    while (message := await context.read()) is not grpc.aio.EOF:
        if not message.HasField("window"):
            raise InvalidFieldError("window", "every message after the first must be a window")
        hint = _check_window(message.window, len(request.token_ids), target.info)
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
