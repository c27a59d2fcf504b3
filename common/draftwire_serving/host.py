"""The start-up, liveness and shutdown that the two services have in common."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any, TypeVar

from draftwire_engine.watchdog import StepWatchdog
from draftwire_serving.access import Access
from draftwire_serving.config import ServiceConfig
from draftwire_serving.limiter import StreamLimiter
from draftwire_serving.listener import Listener
from draftwire_serving.telemetry import Telemetry, export, logs
from draftwire_serving.telemetry.calls import Calls

T = TypeVar("T")


class ServiceHost:
    """Hosts one service: its telemetry, access control and gRPC listener.

    A service starts in four steps:

    1. `listen`, so that health checks are answered while the model loads.
    2. Load the model and start its loop, away from the event loop.
    3. `watch_steps`, with that loop's watchdog.
    4. `open`, which admits streams and reports the service ready.

    Closing `stack` undoes them in reverse, so streams drain while the model still runs.
    """

    def __init__(
        self,
        stack: AsyncExitStack,
        name: str,
        config: ServiceConfig,
        limiter: StreamLimiter,
        telemetry: Telemetry | None = None,
    ) -> None:
        """Without `telemetry`, it is built from the OTEL_* variables and --metrics-listen."""
        self._stack = stack
        self._config = config
        self._limiter = limiter
        self._watchdog = StepWatchdog()
        self.telemetry = telemetry or stack.enter_context(
            export.exporting(f"draftwire-{name}", config.metrics_listen)
        )
        logs.export_dropped_lines(self.telemetry.meter)
        self.calls = Calls(self.telemetry)
        self.access = Access(config, self.telemetry.meter)
        # Background work that the service cannot do without. Only an error ends it early.
        self.vital: list[asyncio.Future[None]] = []

    async def listen(
        self,
        service_name: str,
        servicer: object,
        register: Callable[[Any, Any], None],
        reuse_port: bool = False,
    ) -> str:
        """Starts the gRPC server and returns its address. Streams are refused until `open`.

        `register` is the stubs' `add_..._to_server` function.
        """
        self._listener = Listener(service_name, self._config, self.access, reuse_port)
        register(servicer, self._listener.server)
        await self._stack.enter_async_context(self._listener)
        return self._listener.address

    async def wait_for(self, step: asyncio.Future[T]) -> T:
        """Returns the result of a start-up step, or raises the error of vital work that ends first."""
        futures: list[asyncio.Future[Any]] = [step, *self.vital]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if not step.done():
            for work in self.vital:
                if work.done():
                    work.result()
        return step.result()

    def watch_steps(self, watchdog: StepWatchdog) -> None:
        """Makes liveness depend on the model's loop."""
        self._watchdog = watchdog

    def is_hung(self) -> bool:
        """Returns whether the model's current step has taken longer than --hang-timeout."""
        return self._watchdog.step_age > self._config.hang_timeout

    def has_failed(self) -> bool:
        """Returns whether any vital work has ended."""
        return any(work.done() for work in self.vital)

    async def open(self, is_alive: Callable[[], bool], is_ready: Callable[[], bool]) -> None:
        """Admits streams, and reports the two conditions as gRPC liveness and readiness."""
        serving = self._listener.serving(self._limiter, is_alive, is_ready)
        await self._stack.enter_async_context(serving)
