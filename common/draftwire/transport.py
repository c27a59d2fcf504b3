"""The gRPC settings of every channel and server, in one place: gRPC ignores unknown keys silently."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import Message

DRAFT_ADDRESS = "127.0.0.1:50051"
VERIFIER_ADDRESS = "127.0.0.1:50052"
MAX_MESSAGE_BYTES = 16 << 20

_SHARED = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),  # a queued stream is silent for long
)
CHANNEL_OPTIONS = (
    *_SHARED,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
)
SERVER_OPTIONS = (
    *_SHARED,
    ("grpc.so_reuseport", 0),  # or a second server would share the port, and half the requests
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
)


def channel(address: str) -> grpc.Channel:
    return grpc.insecure_channel(address, CHANNEL_OPTIONS)


def async_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)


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
