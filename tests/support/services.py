"""Both services in this process, talking over real sockets."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from draftwire import AsyncClient, transport
from draftwire.v1.verifier_pb2_grpc import VerifierServiceStub
from draftwire_cli.flags import fields_of
from draftwire_draft import server as draft_server
from draftwire_serving.config import DraftConfig, VerifierConfig
from draftwire_verifier import server as verifier_server
from draftwire_verifier.core.engine import Engine
from draftwire_verifier.process.launch import start_engine_thread

ANY_PORT = "127.0.0.1:0"


def verifier_config(target, **settings):
    defaults = {
        "target_model": target,
        "listen": ANY_PORT,
        "device": "cpu",
        "threads": 1,
        "max_batch_rows": 300,
        "max_wait": 20,
        "grace_period": 0,
    }
    return VerifierConfig(**defaults | fields_of(VerifierConfig, settings))


def draft_config(draft, **settings):
    model = {"draft_model": draft, "draft_device": "cpu", "draft_threads": 1} if draft else {}
    defaults = {"listen": ANY_PORT, "grace_period": 0, **model}
    return DraftConfig(**defaults | fields_of(DraftConfig, settings))


@dataclass(frozen=True)
class LocalVerifier(verifier_server.RunningVerifier):
    engine: Engine


@asynccontextmanager
async def running_verifier(config, telemetry=None):
    """A verifier whose engine runs on a thread, so that tests can look into it."""
    launched = start_engine_thread(config)
    async with verifier_server.running(config, launched, telemetry) as verifier:
        yield LocalVerifier(**vars(verifier), engine=launched.local())


@dataclass
class Services:
    verifier: LocalVerifier
    draft: draft_server.RunningDraft
    client: AsyncClient
    verifier_stub: Any


@asynccontextmanager
async def serve(target, draft=None, telemetry=None, **settings):
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        verifier = await enter(running_verifier(verifier_config(target, **settings), telemetry))
        drafting = await enter(
            draft_server.running(
                draft_config(draft, verifier_address=verifier.address, **settings), telemetry
            )
        )
        stub = VerifierServiceStub(await enter(transport.async_channel(verifier.address)))
        yield Services(verifier, drafting, await enter(AsyncClient(drafting.address)), stub)


async def health(address, service):
    async with transport.async_channel(address) as channel:
        request = HealthCheckRequest(service=service)
        return (await HealthStub(channel).Check(request, timeout=10, wait_for_ready=True)).status


async def eventually(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not condition():  # noqa: ASYNC110  the state belongs to other threads
            await asyncio.sleep(0.01)
