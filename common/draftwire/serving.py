"""A gRPC server with health and reflection, as both services run it."""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from draftwire import transport
from draftwire.errors import RequestError, StartupError

logger = logging.getLogger(__name__)

GENERATION_SERVICE = "draftwire.v1.GenerationService"
VERIFIER_SERVICE = "draftwire.v1.VerifierService"
SHUTDOWN_GRACE_SECONDS = 5.0
_MAX_DETAILS = 500

T = TypeVar("T")
Handler = Callable[[Any, Any, Any], Coroutine[Any, Any, T]]


class Listener:
    """Binds at once, so that a taken port is reported before any model loads.

    Health reports SERVING for "" while the process is alive, and for the service's own name while
    it is ready.
    """

    def __init__(self, service: str, address: str) -> None:
        self.server = grpc.aio.server(options=transport.SERVER_OPTIONS)
        self._service = service
        self._health: Any = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        services = [service, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, self.server)
        try:
            port = self.server.add_insecure_port(address)
        except RuntimeError:
            raise StartupError(f"cannot listen on {address}: it is in use or invalid") from None
        is_socket_file = address.startswith("unix:")
        self.address = address if is_socket_file else f"{address.rpartition(':')[0]}:{port}"

    async def start(self) -> None:
        await self._health.set(self._service, health_pb2.HealthCheckResponse.NOT_SERVING)
        await self.server.start()

    async def set_ready(self) -> None:
        await self._health.set(self._service, health_pb2.HealthCheckResponse.SERVING)
        logger.info("%s is ready on %s", self._service, self.address)

    async def stop(self, grace: float = SHUTDOWN_GRACE_SECONDS) -> None:
        await self._health.enter_graceful_shutdown()
        await self.server.stop(grace)


def reports_errors(handler: Handler[T]) -> Handler[T]:
    """Ends the call with the status of a `RequestError`."""

    @functools.wraps(handler)
    async def reporting(service: Any, request: Any, context: Any) -> T:
        try:
            return await handler(service, request, context)
        except RequestError as error:
            # Longer details would overflow the trailers, and the caller would see another status.
            await context.abort(error.code, str(error)[:_MAX_DETAILS])
            raise

    return reporting


def is_ready(channel: grpc.Channel, service: str) -> bool:
    """Asks health once."""
    request = health_pb2.HealthCheckRequest(service=service)
    stub: Any = health_pb2_grpc.HealthStub(channel)
    try:
        response = stub.Check(request, timeout=2)
    except grpc.RpcError:
        return False
    return bool(response.status == health_pb2.HealthCheckResponse.SERVING)


def from_any_thread(queue: asyncio.Queue[T]) -> Callable[[T], None]:
    """A function that puts an item into the running loop's `queue`."""
    loop = asyncio.get_running_loop()

    def put(item: T) -> None:
        loop.call_soon_threadsafe(queue.put_nowait, item)

    return put


async def run_together(
    main: Coroutine[Any, Any, None], *helpers: Coroutine[Any, Any, None]
) -> None:
    """Runs `main` to its end. A helper may finish early; its error ends `main`. No task is left."""
    tasks = [asyncio.create_task(coroutine) for coroutine in (main, *helpers)]
    try:
        pending = set(tasks)
        while tasks[0] in pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
