"""Opens gRPC channels, and holds the options of every channel and server.

The options are kept in one place because gRPC silently ignores a misspelt key.
"""

from __future__ import annotations

import logging
from contextlib import suppress
from typing import Any, cast

import grpc
from google.protobuf.message import Message

from draftwire.credentials import Credentials
from draftwire.proxies import proxy_notice

logger = logging.getLogger(__name__)

DRAFT_ADDRESS = "127.0.0.1:50051"
VERIFIER_ADDRESS = "127.0.0.1:50052"
MAX_MESSAGE_BYTES = 16 << 20
STALL_SECONDS = 30.0
# A server closes a connection that has not sent its opening bytes in this time.
HANDSHAKE_SECONDS = 10


def _common_options(stall_timeout: float) -> list[tuple[str, int | str]]:
    """Returns the options with which a peer that answers no ping is dropped in `stall_timeout`."""
    half_ms = round(500 * stall_timeout)
    return [
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.keepalive_time_ms", half_ms),
        ("grpc.keepalive_timeout_ms", half_ms),
        ("grpc.http2.ping_timeout_ms", half_ms),
        # Keep pinging without limit, because a queued stream can be silent for a long time.
        ("grpc.http2.max_pings_without_data", 0),
    ]


SERVER_OPTIONS = (
    *_common_options(STALL_SECONDS),
    # Otherwise a second server could bind the same port, and would take half of the requests.
    ("grpc.so_reuseport", 0),
    ("grpc.server_handshake_timeout_ms", 1000 * HANDSHAKE_SECONDS),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
)


def split_addresses(addresses: str) -> list[str]:
    """Splits a list with commas, and drops repeats. gRPC's `ipv4:A,B` form stays one address."""
    if addresses.startswith(("ipv4:", "ipv6:")):
        return [addresses]
    return list(dict.fromkeys(address.strip() for address in addresses.split(",")))


def _open(
    api: Any,
    address: str,
    credentials: Credentials | None,
    stall_timeout: float,
    authority: str | None,
) -> Any:
    """Opens a channel through `api`, which is `grpc` or `grpc.aio`."""
    options = [
        *_common_options(stall_timeout),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1_000),
        # Despite its name, this option is the timeout for connecting.
        ("grpc.min_reconnect_backoff_ms", round(500 * stall_timeout)),
        # Spread calls over all the addresses that a DNS name has.
        ("grpc.lb_policy_name", "round_robin"),
        ("grpc.dns_min_time_between_resolutions_ms", 1_000),
        # Otherwise a new channel would reuse another's connection, even one that has stalled.
        ("grpc.use_local_subchannel_pool", 1),
    ]
    if notice := proxy_notice(address, authority):
        logger.info("%s", notice)
    else:
        options.append(("grpc.enable_http_proxy", 0))
    if credentials and credentials.tls_name:
        authority = credentials.tls_name
    if authority:
        options.append(("grpc.default_authority", authority))
    tls = credentials.for_channel() if credentials else None
    if tls:
        return api.secure_channel(address, tls, options)
    return api.insecure_channel(address, options)


def channel(
    address: str, credentials: Credentials | None = None, stall_timeout: float = STALL_SECONDS
) -> grpc.Channel:
    """Opens a blocking channel with Draftwire's keepalive and reconnection settings."""
    return cast("grpc.Channel", _open(grpc, address, credentials, stall_timeout, None))


def async_channel(
    address: str,
    credentials: Credentials | None = None,
    stall_timeout: float = STALL_SECONDS,
    authority: str | None = None,
) -> grpc.aio.Channel:
    """Opens an asyncio channel with Draftwire's keepalive and reconnection settings.

    `authority` is the name that `address` was resolved from, which proxies and certificates need.
    """
    return cast("grpc.aio.Channel", _open(grpc.aio, address, credentials, stall_timeout, authority))


async def send(call: Any, message: Message) -> None:
    """Writes to a bidirectional call, and leaves it to the reader to learn why a write failed.

    When `call.write` races with the end of the stream, grpc.aio overwrites the server's status with
    INTERNAL. The layer below it does not. Read with `async for`: `call.read` drops the messages
    that are still buffered once the status has arrived.
    """
    with suppress(grpc.aio.InternalError, grpc.aio.AioRpcError):
        await call.wait_for_connection()
        if not call.done():
            await call._cython_call.send_serialized_message(message.SerializeToString())


async def half_close(call: Any) -> None:
    """Tells the server that no more messages will come. Does nothing if the call has ended."""
    # As in `send`, this error means that the stream has ended.
    with suppress(grpc.aio.InternalError):
        await call.done_writing()
