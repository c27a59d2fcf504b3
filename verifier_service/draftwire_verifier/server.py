"""Runs the verifier service."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from draftwire.v1.verifier_pb2_grpc import add_VerifierServiceServicer_to_server
from draftwire_engine.cache.blocks import BlockAllocator
from draftwire_engine.distributed import Followers, RankError
from draftwire_engine.errors import StartupError
from draftwire_serving.config import VerifierConfig
from draftwire_serving.host import ServiceHost
from draftwire_serving.limiter import StreamLimiter
from draftwire_serving.listener import VERIFIER_SERVICE
from draftwire_serving.tasks import from_any_thread
from draftwire_serving.telemetry import Telemetry
from draftwire_verifier import rank
from draftwire_verifier.api.metrics import VerifierMetrics
from draftwire_verifier.api.service import Loaded, VerifierService
from draftwire_verifier.core import cost_model
from draftwire_verifier.core.engine import Engine
from draftwire_verifier.core.scheduler import Scheduler
from draftwire_verifier.loading import LoadedTarget, load_target


@dataclass(frozen=True)
class RunningVerifier:
    """A verifier service that is ready. Only an error ends one of its `vital` futures early."""

    address: str
    engine: Engine
    vital: list[asyncio.Future[None]]


def build_engine(
    config: VerifierConfig, followers: Followers | None = None
) -> tuple[LoadedTarget, Engine]:
    """Loads the target and builds the engine around it. Call it on the model's thread."""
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
    config: VerifierConfig, host: ServiceHost, stack: AsyncExitStack
) -> Followers | None:
    """Starts the tensor-parallel ranks above 0, if any. The service fails when one of them exits."""
    if config.tensor_parallel == 1:
        return None
    rank_exited: asyncio.Future[None] = asyncio.Future()
    host.vital.append(rank_exited)

    def fail(error: RankError) -> None:
        if not rank_exited.done():
            rank_exited.set_exception(error)

    followers = Followers(rank.__name__, config.tensor_parallel - 1, from_any_thread(fail))
    return stack.enter_context(followers)


@asynccontextmanager
async def running(
    config: VerifierConfig, telemetry: Telemetry | None = None
) -> AsyncIterator[RunningVerifier]:
    """Runs the verifier service. It listens at once, and the block begins when it is ready."""
    async with AsyncExitStack() as stack:
        max_streams = config.max_running + config.max_queued
        limiter = StreamLimiter("verifier", max_streams, "--max-running, --max-queued")
        host = ServiceHost(stack, "verifier", config, limiter, telemetry)
        service = VerifierService(limiter, host.calls, config.hang_timeout)
        address = await host.listen(
            VERIFIER_SERVICE, service, add_VerifierServiceServicer_to_server
        )

        followers = _start_followers(config, host, stack)
        loading = host.worker.run(lambda: build_engine(config, followers))
        try:
            target, engine = await host.wait_for(loading)
        except RankError as error:
            raise StartupError(str(error)) from error
        await host.run_model(engine.run, engine.stop, lambda: engine.watchdog.step_age)
        target.info.ready_since.GetCurrentTime()
        service.loaded = Loaded(target, engine, VerifierMetrics(host.telemetry.meter, engine))

        def is_alive() -> bool:
            return not (host.has_failed() or host.is_hung())

        await host.open(is_alive, is_ready=is_alive)
        yield RunningVerifier(address, engine, host.vital)
