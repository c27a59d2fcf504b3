"""A gRPC server with health and reflection, as both services run it."""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, Self, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from draftwire import transport
from draftwire.address import Address
from draftwire.errors import RequestError
from draftwire_engine.errors import StartupError
from draftwire_serving.access import Access, TokenCheck
from draftwire_serving.config import ServiceConfig
from draftwire_serving.limiter import StreamLimiter
from draftwire_serving.tasks import drop_tracebacks, in_background

logger = logging.getLogger(__name__)

GENERATION_SERVICE = "draftwire.v1.GenerationService"
VERIFIER_SERVICE = "draftwire.v1.VerifierService"
# The name under which gRPC health reports liveness.
LIVENESS = ""
# Time for the last calls' statuses to be sent before the server stops.
_FLUSH_SECONDS = 1.0
# Time for load balancers' health checks to see NOT_SERVING before the port closes.
_NOTICE_SECONDS = 2.0
# How often liveness and readiness are evaluated.
_WATCH_SECONDS = 0.2
# A service that takes longer to answer a health check counts as not answering.
_HEALTH_TIMEOUT_SECONDS = 2

T = TypeVar("T")
Handler = Callable[[Any, Any, Any], Coroutine[Any, Any, T]]


def _bind(
    server: grpc.aio.Server, address: str, credentials: grpc.ServerCredentials | None = None
) -> str:
    """Binds a port, and returns the address with the port that was chosen if it asked for 0."""
    try:
        if credentials:
            port = server.add_secure_port(address, credentials)
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(f"cannot listen on {address}: it is in use or invalid") from None
    return (
        address if address.startswith("unix:") else str(Address(Address.parse(address).host, port))
    )


class Listener:
    """A service's gRPC server, with health checks and reflection.

    It binds its port when it is created, so that a port in use is reported before any model loads.
    gRPC health reports liveness under the empty name, and readiness under the service's name.
    """

    def __init__(
        self, service: str, config: ServiceConfig, access: Access, reuse_port: bool = False
    ) -> None:
        self._service = service
        self._grace = config.grace_period
        options = dict(transport.SERVER_OPTIONS) | {"grpc.so_reuseport": int(reuse_port)}
        self.server = grpc.aio.server(
            interceptors=[TokenCheck(access)], options=list(options.items())
        )
        services = [service, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, self.server)
        self.address = _bind(self.server, config.listen, access.server_credentials())
        access.warn_if_open(self.address)
        self._servers = [self.server]
        if config.health_listen:
            # Kubernetes' gRPC probes do not speak TLS, so they get a server of their own.
            self._servers.append(grpc.aio.server(options=transport.SERVER_OPTIONS))
            _bind(self._servers[-1], config.health_listen)
        self._health: Any = health.aio.HealthServicer()
        for server in self._servers:
            health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        self._states = {LIVENESS: True}
        self._stopping: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        await self._report(self._service, False)
        for server in self._servers:
            await server.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._health.enter_graceful_shutdown()
        for server in self._servers:
            await server.stop(_FLUSH_SECONDS)
        if self._stopping:
            await self._stopping

    async def _report(self, name: str, is_good: bool) -> bool:
        """Sets a health status, and returns whether it changed."""
        if self._states.get(name) == is_good:
            return False
        self._states[name] = is_good
        status = health_pb2.HealthCheckResponse
        await self._health.set(name, status.SERVING if is_good else status.NOT_SERVING)
        return True

    @asynccontextmanager
    async def serving(
        self, limiter: StreamLimiter, is_alive: Callable[[], bool], can_serve: Callable[[], bool]
    ) -> AsyncIterator[None]:
        """Admits streams and keeps health current. When the block ends, it drains the streams."""

        async def update() -> None:
            alive = is_alive()
            if await self._report(LIVENESS, alive) and not alive:
                logger.error(
                    "Liveness fails: the model's thread has died, or one step has taken longer "
                    "than --hang-timeout."
                )
            ready = limiter.is_open and can_serve()
            if await self._report(self._service, ready):
                state = "ready" if ready else "not ready"
                logger.info("%s is %s on %s", self._service, state, self.address)

        async def watch() -> None:
            while True:
                await asyncio.sleep(_WATCH_SECONDS)
                await update()

        async def go_away() -> None:
            """Closes the port and sends GOAWAY, so that callers take their new calls elsewhere."""
            await asyncio.sleep(_NOTICE_SECONDS)
            self._stopping = asyncio.create_task(self.server.stop(self._grace + _FLUSH_SECONDS))

        limiter.open()
        await update()
        async with in_background(watch()):
            try:
                yield
            finally:
                await self._report(self._service, False)
                async with in_background(go_away()):
                    await limiter.drain(self._grace, is_alive)


def reports_errors(handler: Handler[T]) -> Handler[T]:
    """Wraps a gRPC handler so that a `RequestError` ends the call with that error's status."""

    @functools.wraps(handler)
    async def reporting(service: Any, request: Any, context: Any) -> T:
        try:
            return await handler(service, request, context)
        except RequestError as error:
            drop_tracebacks(error)
            # gRPC keeps this frame in a cycle of its own.
            del request
            await context.abort(error.code, str(error), error.trailers())
            raise

    return reporting


def health_of(channel: grpc.Channel, service: str) -> bool | None:
    """Returns whether `service` reports SERVING, or None if the server does not answer."""
    request = health_pb2.HealthCheckRequest(service=service)
    stub: Any = health_pb2_grpc.HealthStub(channel)
    try:
        response = stub.Check(request, timeout=_HEALTH_TIMEOUT_SECONDS)
    except grpc.RpcError:
        return None
    return bool(response.status == health_pb2.HealthCheckResponse.SERVING)
