"""Runs uvicorn inside the draft service's event loop."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from typing import Any

import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from draftwire.address import Address
from draftwire.transport import HANDSHAKE_SECONDS
from draftwire_draft.api.http.app import build_app
from draftwire_draft.api.http.endpoints import Api
from draftwire_engine.errors import StartupError

# The streams have drained before the server stops, so only their last bytes are left to send.
_FLUSH_SECONDS = 2
# This is longer than proxies keep an idle connection, or they would reuse one as it closes.
_IDLE_SECONDS = 75
# How long a request's headers may take, from their first byte or from when the connection opened.
HEADER_SECONDS = HANDSHAKE_SECONDS


class _Connection(AutoHTTPProtocol):  # type: ignore[misc,valid-type]
    """An HTTP connection that is closed when a request's headers do not arrive in time.

    uvicorn's own timer runs only after a response, and any byte stops it.
    """

    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        self._start_header_timer()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle and not self.cycle.response_complete:
            self._stop_header_timer()
        else:
            self._start_header_timer()

    def connection_lost(self, error: Exception | None) -> None:
        self._stop_header_timer()
        super().connection_lost(error)

    def _start_header_timer(self) -> None:
        if self._header_timer is None:
            self._header_timer = self.loop.call_later(HEADER_SECONDS, self.transport.close)

    def _stop_header_timer(self) -> None:
        if self._header_timer is not None:
            self._header_timer.cancel()
            self._header_timer = None


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Installs no handlers, since the service handles signals itself."""
        return nullcontext()


def _bind(address: str, reuse_port: bool) -> socket.socket:
    """Returns a listening socket. As with gRPC, `[::]` means every family that the machine has."""
    try:
        parsed = Address.parse(address)
        if parsed.is_ipv6 and parsed.ip and parsed.ip.is_unspecified:
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            return socket.create_server(
                ("", parsed.port), family=family, dualstack_ipv6=both, reuse_port=reuse_port
            )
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
        http=_Connection,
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
        # Connections inherit this option.
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bound = str(Address(Address.parse(address).host, listening.getsockname()[1]))
        api.access.warn_if_open(bound)
        server = _Server(config)
        task = asyncio.create_task(server.serve([listening]))
        try:
            yield bound, task
        finally:
            server.should_exit = True
            await task
