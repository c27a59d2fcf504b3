"""Python clients for `GenerationService`. Failures arrive as `grpc.RpcError`."""

from __future__ import annotations

import asyncio
import itertools
import random
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from contextlib import aclosing, closing
from typing import Any, Generic, Self, TypeVar, Unpack

import grpc

from draftwire import transport
from draftwire.credentials import Credentials
from draftwire.errors import RequestError
from draftwire.messages import Options, Prompt, Reply, build_request
from draftwire.proxies import proxy_notice
from draftwire.resumption import Resumption
from draftwire.v1 import generation_pb2 as pb
from draftwire.v1.generation_pb2_grpc import GenerationServiceStub

Channel = TypeVar("Channel", grpc.Channel, grpc.aio.Channel)

RESUME_SECONDS = 60.0
# A channel pings twice in each stall timeout, and the services refuse pings that come too often.
_MIN_STALL_SECONDS = 2


class _ServicePool(Generic[Channel]):
    """The draft services that a client spreads its requests over, in round-robin order."""

    def __init__(
        self,
        target: str | Channel,
        connect: Callable[[str, Credentials | None, float], Channel],
        credentials: Credentials | None,
        resume_timeout: float,
        stall_timeout: float,
    ) -> None:
        channels = _open_channels(target, connect, credentials, stall_timeout)
        self.channels: Sequence[Channel] = channels
        self.closed = False
        addresses = transport.split_addresses(target) if isinstance(target, str) else []
        self._proxy_notices = list(filter(None, map(proxy_notice, addresses)))
        self._stubs: list[Any] = [GenerationServiceStub(channel) for channel in channels]
        self._credentials = credentials or Credentials()
        self._resume_timeout = resume_timeout
        self._round_robin = itertools.count(random.randrange(len(channels)))

    def attempts(self, resumption: Resumption) -> Iterator[Any]:
        """Yields a new `Generate` call for each attempt, each on the next service."""
        first = next(self._round_robin)
        for attempt in itertools.count(first):
            yield self._stubs[attempt % len(self._stubs)].Generate(
                resumption.request,
                timeout=resumption.timeout,
                metadata=(*resumption.metadata, *self._credentials.metadata()),
            )

    def track(
        self, request: pb.GenerateRequest, timeout: float | None, request_id: str | None
    ) -> closing[Resumption]:
        """Starts to record a generation, so that it can resume after a failure."""
        return closing(
            Resumption(request, timeout, request_id, self._resume_timeout, len(self._stubs))
        )

    def backoff(self, resumption: Resumption, failure: grpc.RpcError) -> float:
        """Returns the seconds to wait before the next attempt, or raises `failure` if it is final."""
        delay = None if self.closed else resumption.backoff(failure)
        if delay is not None:
            return delay
        # If no service answered, a proxy that the caller has forgotten may be the cause.
        if RequestError.from_rpc(failure) is None:
            for notice in self._proxy_notices:
                failure.add_note(notice)
        raise failure


def _open_channels(
    target: str | Channel,
    connect: Callable[[str, Credentials | None, float], Channel],
    credentials: Credentials | None,
    stall_timeout: float,
) -> list[Channel]:
    """Returns a channel for each address in `target`, or the caller's channel if it is one."""
    if stall_timeout < _MIN_STALL_SECONDS:
        raise ValueError(f"stall_timeout must be at least {_MIN_STALL_SECONDS} seconds")
    if isinstance(target, str):
        addresses = transport.split_addresses(target)
        return [connect(address, credentials, stall_timeout) for address in addresses]
    if stall_timeout != transport.STALL_SECONDS or (credentials and credentials.for_channel()):
        raise ValueError("TLS and stall_timeout belong to the channel; set them on yours")
    return [target]


class Client:
    """A blocking client for the draft service. Threads may share one.

    `target` is a gRPC channel, or one or more addresses with commas between them. When a draft
    service dies, or answers no ping for `stall_timeout` seconds, its generations resume on the next
    address. They keep trying for `resume_timeout` seconds, and 0 turns resuming off.
    """

    def __init__(
        self,
        target: str | grpc.Channel = transport.DRAFT_ADDRESS,
        credentials: Credentials | None = None,
        *,
        resume_timeout: float = RESUME_SECONDS,
        stall_timeout: float = transport.STALL_SECONDS,
    ) -> None:
        self._pool = _ServicePool(
            target, transport.channel, credentials, resume_timeout, stall_timeout
        )

    def stream(
        self,
        prompt: Prompt,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
        **options: Unpack[Options],
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Yields the reply as it arrives. Closing the generator cancels the generation."""
        pool = self._pool
        with pool.track(build_request(prompt, **options), timeout, request_id) as resumption:
            for call in pool.attempts(resumption):
                try:
                    yield from filter(resumption.observe, call)
                    return
                except grpc.RpcError as failure:
                    if resumption.finished:
                        return
                    time.sleep(pool.backoff(resumption, failure))
                finally:
                    call.cancel()

    def generate(
        self,
        prompt: Prompt,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """Returns the whole reply once it has finished."""
        return Reply.join(self.stream(prompt, timeout=timeout, request_id=request_id, **options))

    def close(self) -> None:
        """Closes the channels, which ends any generation that is still running."""
        self._pool.closed = True
        for channel in self._pool.channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """The asyncio version of `Client`. Create it inside the event loop that will use it."""

    def __init__(
        self,
        target: str | grpc.aio.Channel = transport.DRAFT_ADDRESS,
        credentials: Credentials | None = None,
        *,
        resume_timeout: float = RESUME_SECONDS,
        stall_timeout: float = transport.STALL_SECONDS,
    ) -> None:
        self._pool = _ServicePool(
            target, transport.async_channel, credentials, resume_timeout, stall_timeout
        )

    async def stream(
        self,
        prompt: Prompt,
        *,
        # This is a gRPC deadline, which the server sees, and so not asyncio's timeout.
        timeout: float | None = None,  # noqa: ASYNC109
        request_id: str | None = None,
        **options: Unpack[Options],
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        """Yields the reply as it arrives. Closing the generator cancels the generation."""
        pool = self._pool
        with pool.track(build_request(prompt, **options), timeout, request_id) as resumption:
            for call in pool.attempts(resumption):
                try:
                    async for response in call:
                        if resumption.observe(response):
                            yield response
                    return
                except grpc.RpcError as failure:
                    if resumption.finished:
                        return
                    await asyncio.sleep(pool.backoff(resumption, failure))
                finally:
                    call.cancel()

    async def generate(
        self,
        prompt: Prompt,
        *,
        timeout: float | None = None,  # noqa: ASYNC109
        request_id: str | None = None,
        **options: Unpack[Options],
    ) -> Reply:
        """Returns the whole reply once it has finished."""
        responses = self.stream(prompt, timeout=timeout, request_id=request_id, **options)
        async with aclosing(responses):
            return Reply.join([response async for response in responses])

    async def close(self) -> None:
        """Closes the channels, which ends any generation that is still running."""
        self._pool.closed = True
        for channel in self._pool.channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
