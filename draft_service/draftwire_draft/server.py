"""Runs the draft service."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, cast

from draftwire import transport
from draftwire.config import DraftConfig
from draftwire.serving import GENERATION_SERVICE, Listener
from draftwire.tree import MAX_NODES
from draftwire.v1.generation_pb2_grpc import add_GenerationServiceServicer_to_server
from draftwire.v1.verifier_pb2 import GetModelInfoResponse
from draftwire.v1.verifier_pb2_grpc import VerifierServiceStub
from draftwire_draft import handshake
from draftwire_draft.drafter import Drafter
from draftwire_draft.model import DraftModel
from draftwire_draft.prompts import PromptEncoder
from draftwire_draft.service import Backing, GenerationService
from draftwire_engine import hardware
from draftwire_engine.blocks import blocks_for
from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.loading import load_model
from draftwire_engine.runner import Runner
from draftwire_engine.worker import Worker

_MOST_STREAMS = 64  # only caps a tiny model's cache, which would otherwise fill its whole budget


@dataclass(frozen=True)
class RunningDraft:
    address: str
    drafter: Drafter | None
    loop_ended: asyncio.Future[None]  # only an error ends it early


@dataclass(frozen=True)
class LoadedDraft:
    name: str
    runner: Runner
    vocabulary: dict[str, int]


def load_draft(config: DraftConfig) -> LoadedDraft | None:
    if config.draft_model is None:
        return None
    device = hardware.choose_device(config.draft_device)
    hardware.claim(device, config.draft_threads)
    checkpoint = Checkpoint.find(config.draft_model)
    vocabulary = checkpoint.tokenizer().get_vocab()
    model = load_model(checkpoint, device, quantise=config.draft_quantization == "auto")
    most_blocks = _MOST_STREAMS * blocks_for(model.context_length + MAX_NODES)
    runner = Runner(model, config.draft_cache_size, most_blocks)
    runner.log_summary(config.draft_model)
    return LoadedDraft(config.draft_model, runner, vocabulary)


def _pair(
    config: DraftConfig,
    draft: LoadedDraft | None,
    target: GetModelInfoResponse,
    files: dict[str, bytes],
) -> Backing:
    tokenizer, model = handshake.load_tokenizer(files), None
    if draft:
        handshake.check_vocabularies(tokenizer.get_vocab(), draft.vocabulary, draft.name)
        model = DraftModel(draft.runner, target.vocabulary_size)
    drafter = Drafter(config, target, model) if model or config.lookup else None
    return Backing(
        target,
        tokenizer.backend_tokenizer,
        PromptEncoder(tokenizer, target.context_length),
        drafter,
    )


@asynccontextmanager
async def running(config: DraftConfig) -> AsyncIterator[RunningDraft]:
    """Listens at once, and enters when the service is ready."""
    listener = Listener(GENERATION_SERVICE, config.listen)
    async with AsyncExitStack() as cleanup:
        worker = cleanup.enter_context(Worker("drafter"))
        text_thread = cleanup.enter_context(ThreadPoolExecutor(1, "text"))
        channel = await cleanup.enter_async_context(
            transport.async_channel(config.verifier_address)
        )
        verifier = VerifierServiceStub(channel)
        service = GenerationService(verifier, text_thread)
        add_GenerationServiceServicer_to_server(cast(Any, service), listener.server)
        await listener.start()
        cleanup.push_async_callback(listener.stop)

        draft = await worker.run(lambda: load_draft(config))
        target, files = await handshake.fetch_target(verifier, config.verifier_address)
        backing = await worker.run(lambda: _pair(config, draft, target, files))
        loop_ended: asyncio.Future[None] = asyncio.Future()
        if drafter := backing.drafter:
            loop_ended = await cleanup.enter_async_context(
                worker.looping(drafter.run, drafter.stop)
            )
            cleanup.push_async_callback(listener.stop)  # first, so that running streams can finish
        service.backing = backing
        await listener.set_ready()
        yield RunningDraft(listener.address, drafter, loop_ended)
