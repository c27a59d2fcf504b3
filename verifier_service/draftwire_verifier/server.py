"""Runs the verifier service."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, cast

from draftwire.v1.verifier_pb2_grpc import add_VerifierServiceServicer_to_server
from draftwire_engine.cache.blocks import BlockAllocator
from draftwire_engine.distributed import Followers, RankError
from draftwire_engine.errors import StartupError
from draftwire_serving.access import Access
from draftwire_serving.config import VerifierConfig
from draftwire_serving.limiter import StreamLimiter
from draftwire_serving.listener import VERIFIER_SERVICE, Listener
from draftwire_serving.tasks import from_any_thread
from draftwire_serving.telemetry import Telemetry, export
from draftwire_serving.telemetry.calls import Calls
from draftwire_serving.worker import Worker
from draftwire_verifier import rank
from draftwire_verifier.api.metrics import VerifierMetrics
from draftwire_verifier.api.service import Loaded, VerifierService
from draftwire_verifier.core import cost_model
from draftwire_verifier.core.engine import Engine
from draftwire_verifier.core.scheduler import Scheduler
from draftwire_verifier.loading import Target, load_target


@dataclass(frozen=True)
class RunningVerifier:
    address: str
    engine: Engine
    vital: list[asyncio.Future[None]]  # only an error ends one of these early


def build_engine(
    config: VerifierConfig, followers: Followers | None = None
) -> tuple[Target, Engine]:
    target = load_target(config, followers)
    runner = target.runner
    scheduler = Scheduler(
        BlockAllocator(runner.cache.block_count),
        cost_model.measure(runner, config.max_batch_rows),
        config.max_running,
        config.max_batch_rows,
    )
    return target, Engine(runner, scheduler, target.info.vocabulary_size)


def _start_followers(
    config: VerifierConfig, stack: AsyncExitStack
) -> tuple[Followers | None, asyncio.Future[None]]:
    """The future fails when one of them exits."""
    ended: asyncio.Future[None] = asyncio.Future()

    def fail(error: RankError) -> None:
        if not ended.done():
            ended.set_exception(error)

    if config.tensor_parallel == 1:
        return None, ended
    followers = Followers(rank.__name__, config.tensor_parallel - 1, from_any_thread(fail))
    return stack.enter_context(followers), ended


@asynccontextmanager
async def running(
    config: VerifierConfig, telemetry: Telemetry | None = None
) -> AsyncIterator[RunningVerifier]:
    """Listens at once, and enters when the service is ready."""
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        if telemetry is None:
            telemetry = stack.enter_context(
                export.exporting("draftwire-verifier", config.metrics_listen)
            )
        limiter = StreamLimiter(
            "verifier", config.max_running + config.max_queued, "--max-running, --max-queued"
        )
        service = VerifierService(limiter, Calls(telemetry), config.hang_timeout)
        listener = Listener(VERIFIER_SERVICE, config, Access(config, telemetry.meter))
        add_VerifierServiceServicer_to_server(cast(Any, service), listener.server)
        worker = stack.enter_context(Worker("verifier"))
        await enter(listener)

        followers, ranks_ended = _start_followers(config, stack)
        loading = worker.run(lambda: build_engine(config, followers))
        either: list[asyncio.Future[Any]] = [loading, ranks_ended]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not loading.done():
            raise StartupError(str(ranks_ended.exception()))
        target, engine = loading.result()
        vital = [ranks_ended, await enter(worker.looping(engine.run, engine.stop))]
        target.info.ready_since.GetCurrentTime()
        service.loaded = Loaded(target, engine, VerifierMetrics(telemetry.meter, engine))

        def is_alive() -> bool:
            return (
                not any(own.done() for own in vital)
                and engine.watchdog.step_age <= config.hang_timeout
            )

        await enter(listener.serving(limiter, is_alive, is_alive))
        yield RunningVerifier(listener.address, engine, vital)
