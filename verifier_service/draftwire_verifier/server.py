"""Runs the verifier service."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from draftwire_serving.config import VerifierConfig
from draftwire_serving.host import ServiceHost
from draftwire_serving.limiter import StreamLimiter
from draftwire_serving.listener import VERIFIER_SERVICE
from draftwire_serving.tasks import in_background
from draftwire_serving.telemetry import Telemetry
from draftwire_verifier.api.dispatcher import Dispatcher
from draftwire_verifier.api.service import VerifierService, add_to_server
from draftwire_verifier.api.verify_stream import CallLimits
from draftwire_verifier.process.client import connected
from draftwire_verifier.process.launch import LaunchedEngine


@dataclass(frozen=True)
class RunningVerifier:
    """A verifier service that is ready. Only an error ends one of its `vital` futures early."""

    address: str
    dispatcher: Dispatcher
    limits: CallLimits
    vital: list[asyncio.Future[None]]


@asynccontextmanager
async def running(
    config: VerifierConfig, engine: LaunchedEngine, telemetry: Telemetry | None = None
) -> AsyncIterator[RunningVerifier]:
    """Serves `engine`. It listens at once, and the block begins when the target is loaded."""
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(connected(engine))
        limiter = StreamLimiter("verifier", 0, "--max-running, --max-queued")
        host = ServiceHost(stack, "verifier", config, limiter, telemetry)
        service = VerifierService(limiter, host.calls, host.access, config.hang_timeout)
        address = await host.listen(VERIFIER_SERVICE, service, add_to_server)

        dispatcher = Dispatcher(client, await client.ready(), host.telemetry.meter)
        host.vital += await stack.enter_async_context(
            in_background(client.run(dispatcher.dispatch))
        )
        host.watch_steps(client.watchdog)
        service.dispatcher = dispatcher
        # The engine may have chosen max_running from the device's memory.
        limiter.limit = dispatcher.info.max_running + config.max_queued

        if config.status_interval:
            status_log = dispatcher.metrics.status.run(config.status_interval, service.verifier_id)
            await stack.enter_async_context(in_background(status_log))

        def is_alive() -> bool:
            return not (host.has_failed() or host.is_hung())

        await host.open(is_alive, is_ready=is_alive)
        yield RunningVerifier(address, dispatcher, service.limits, host.vital)
