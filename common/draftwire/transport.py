"""The gRPC settings of every channel and server, in one place: gRPC ignores unknown keys silently."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, cast

import grpc
from google.protobuf.message import Message

from draftwire.credentials import Credentials

DRAFT_ADDRESS = "127.0.0.1:50051"
VERIFIER_ADDRESS = "127.0.0.1:50052"
MAX_MESSAGE_BYTES = 16 << 20
STALL_SECONDS = 30.0


def _shared(stall_timeout: float) -> list[tuple[str, int | str]]:
    """A peer that answers no ping is given up within `stall_timeout`."""
    half = round(500 * stall_timeout)
    return [
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.keepalive_time_ms", half),
        ("grpc.keepalive_timeout_ms", half),
        ("grpc.http2.ping_timeout_ms", half),
        ("grpc.http2.max_pings_without_data", 0),  # a queued stream is silent for long
    ]


SERVER_OPTIONS = (
    *_shared(STALL_SECONDS),
    ("grpc.so_reuseport", 0),  # or a second server would share the port, and half the requests
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
)


def split_addresses(addresses: str) -> list[str]:
    """A list with commas. gRPC's own `ipv4:A,B` form is one address."""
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
    options = [
        *_shared(stall_timeout),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1_000),
        (
            "grpc.min_reconnect_backoff_ms",
            round(500 * stall_timeout),
        ),  # the connect timeout, in fact
        ("grpc.lb_policy_name", "round_robin"),  # over all of a name's addresses
        ("grpc.dns_min_time_between_resolutions_ms", 1_000),
        # Or a new channel would take over another's connection, stalled or backing off.
        ("grpc.use_local_subchannel_pool", 1),
    ]
    if authority := (credentials and credentials.tls_name) or authority:
        options.append(("grpc.default_authority", authority))
    if secure := credentials and credentials.for_channel():
        return api.secure_channel(address, secure, options)
    return api.insecure_channel(address, options)


def channel(
    address: str, credentials: Credentials | None = None, stall_timeout: float = STALL_SECONDS
) -> grpc.Channel:
    return cast("grpc.Channel", _open(grpc, address, credentials, stall_timeout, None))


def async_channel(
    address: str,
    credentials: Credentials | None = None,
    stall_timeout: float = STALL_SECONDS,
    authority: str | None = None,
) -> grpc.aio.Channel:
    """`authority` is the name that `address` was resolved from, for proxies and certificates."""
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
    with suppress(grpc.aio.InternalError):  # the stream has ended, as in `send`
        await call.done_writing()
