"""Runs uvicorn inside the draft service's event loop."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from typing import Any

import uvicorn

from draftwire.address import Address
from draftwire_draft.api.http.app import Api, build_app
from draftwire_engine.errors import StartupError

_FLUSH_SECONDS = 2  # the gate has drained the streams by then
_IDLE_SECONDS = 75  # longer than proxies keep a connection, or they would reuse one as it closes


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """They are the service's."""
        return nullcontext()


def _bind(address: str) -> socket.socket:
    try:
        parsed = Address.parse(address)
        family = socket.AF_INET6 if parsed.is_ipv6 else socket.AF_INET
        return socket.create_server((parsed.host, parsed.port), family=family)
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot serve HTTP on {address}: {error}") from error


@asynccontextmanager
async def serving(address: str, api: Api) -> AsyncIterator[tuple[str, asyncio.Task[None]]]:
    """Gives the address that it took, and the task that ends early only on an error."""
    config: Any = uvicorn.Config(
        build_app(api),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=_FLUSH_SECONDS,
    )
    config.load()
    config.ssl = api.access.ssl_context()
    with _bind(address) as listening:
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        bound = str(Address(Address.parse(address).host, listening.getsockname()[1]))
        api.access.warn_if_open(bound)
        server = _Server(config)
        task = asyncio.create_task(server.serve([listening]))
        try:
            yield bound, task
        finally:
            server.should_exit = True
            await task
