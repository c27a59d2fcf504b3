"""Runs the verifier service."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, cast

from draftwire.config import VerifierConfig
from draftwire.serving import VERIFIER_SERVICE, Listener
from draftwire.v1.verifier_pb2_grpc import add_VerifierServiceServicer_to_server
from draftwire_engine.blocks import BlockAllocator
from draftwire_engine.worker import Worker
from draftwire_verifier import costs
from draftwire_verifier.engine import Engine
from draftwire_verifier.scheduler import Scheduler
from draftwire_verifier.service import VerifierService
from draftwire_verifier.target import Target, load_target


@dataclass(frozen=True)
class RunningVerifier:
    address: str
    engine: Engine
    loop_ended: asyncio.Future[None]  # only an error ends it early


def build_engine(config: VerifierConfig) -> tuple[Target, Engine]:
    target = load_target(config)
    runner = target.runner
    scheduler = Scheduler(
        BlockAllocator(runner.cache.block_count),
        costs.measure(runner, config.max_batch_rows),
        config.max_running,
        config.max_batch_rows,
    )
    return target, Engine(runner, scheduler, target.info.vocabulary_size)


@asynccontextmanager
async def running(config: VerifierConfig) -> AsyncIterator[RunningVerifier]:
    """Listens at once, and enters when the service is ready."""
    listener, service = Listener(VERIFIER_SERVICE, config.listen), VerifierService()
    add_VerifierServiceServicer_to_server(cast(Any, service), listener.server)
    async with AsyncExitStack() as cleanup:
        worker = cleanup.enter_context(Worker("verifier"))
        await listener.start()
        cleanup.push_async_callback(listener.stop)
        target, engine = await worker.run(lambda: build_engine(config))
        loop_ended = await cleanup.enter_async_context(worker.looping(engine.run, engine.stop))
        cleanup.push_async_callback(listener.stop)  # first, so that running streams can finish
        service.open(target, engine)
        await listener.set_ready()
        yield RunningVerifier(listener.address, engine, loop_ended)
