"""Several services in this process, each behind a network of its own, started and stopped at will."""

import asyncio
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
import pytest

from benchmarks.proxy import Proxy
from draftwire import AsyncClient, Reply
from draftwire_cli.evaluate.sides import scrape
from draftwire_cli.pair import free_address
from draftwire_draft import server as draft_server
from tests.support.passes import delay_passes
from tests.support.services import draft_config, eventually, running_verifier, verifier_config


@dataclass
class Node:
    running: Any
    config: Any
    network: Proxy
    stack: AsyncExitStack

    def __getattr__(self, name):
        return getattr(self.running, name)

    async def stop(self):
        await self.stack.aclose()

    async def metrics(self):
        return await asyncio.to_thread(scrape, self.config.metrics_listen)

    @property
    def busy(self):
        return len(self.engine.scheduler.running) > 0


class Cluster(AsyncExitStack):
    def __init__(self, target):
        super().__init__()
        self._target = target

    async def _node(self, start, config):
        stack = await self.enter_async_context(AsyncExitStack())
        running = await stack.enter_async_context(start(config))
        return Node(running, config, self.enter_context(Proxy(running.address)), stack)

    async def verifier(self, target=None, pass_seconds=0.005, **settings):
        """Its passes are slow enough for a fault to land in the middle of a reply."""
        node = await self._node(
            running_verifier, verifier_config(target or self._target, **settings)
        )
        delay_passes(node.engine.runner, pass_seconds)
        return node

    async def draft(self, *verifiers, model=None, metrics=False, limits=None, **settings):
        settings.setdefault("verifier_address", ",".join(v.network.address for v in verifiers))
        config = draft_config(model, metrics_listen=free_address() if metrics else None, **settings)
        node = await self._node(partial(draft_server.running, limits=limits), config)
        await eventually(lambda: sum(bool(r.models) for r in node.fleet.replicas) >= len(verifiers))
        return node

    async def client(self, *drafts, **settings):
        addresses = ",".join(draft.network.address for draft in drafts)
        return await self.enter_async_context(AsyncClient(addresses, **settings))


def watch_generations(verifier):
    """Returns a list that gets each generation which the verifier gives its engine from now on."""
    dispatcher = verifier.dispatcher
    generations = []

    def register(request_id, generation):
        generations.append(generation)
        type(dispatcher).register(dispatcher, request_id, generation)

    dispatcher.register = register
    return generations


async def disturbed(responses, fault, after=10):
    """The reply, with `fault` awaited once so many tokens have come."""
    seen = []
    async with aclosing(responses):
        async for response in responses:
            seen.append(response)
            if fault and sum(len(piece.token_ids) for piece in seen) >= after:
                await fault()
                fault = None
    assert not fault, "the reply ended before the fault"
    assert [piece.HasField("start") for piece in seen] == [True] + [False] * (len(seen) - 1)
    return Reply.join(seen)


def essence(reply):
    finish = reply.finish
    return reply.token_ids, reply.text, reply.logprobs, finish.reason, finish.output_tokens


async def failure_of(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return caught.value
