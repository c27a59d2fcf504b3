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

# The streams have drained before the server stops, so only their last bytes are left to send.
_FLUSH_SECONDS = 2
# This is longer than proxies keep an idle connection, or they would reuse one as it closes.
_IDLE_SECONDS = 75


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Installs no handlers, since the service handles signals itself."""
        return nullcontext()


def _bind(address: str, reuse_port: bool) -> socket.socket:
    try:
        parsed = Address.parse(address)
        family = socket.AF_INET6 if parsed.is_ipv6 else socket.AF_INET
        return socket.create_server(
            (parsed.host, parsed.port), family=family, reuse_port=reuse_port
        )
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot serve HTTP on {address}: {error}") from error


@asynccontextmanager
async def serving(
    address: str, api: Api, reuse_port: bool = False
) -> AsyncIterator[tuple[str, asyncio.Task[None]]]:
    """Serves HTTP within the block.

    Yields the address that it bound, and the server's task, which ends early only on an error.
    """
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
    with _bind(address, reuse_port) as listening:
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
