"""Runs the draft service."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial

import torch
from opentelemetry.metrics import Meter

from draftwire_draft.api import grpc_request
from draftwire_draft.api.http import server as http_server
from draftwire_draft.api.http.endpoints import Api
from draftwire_draft.api.json_models import Parsing
from draftwire_draft.api.service import GenerationService
from draftwire_draft.drafting.drafter import Drafter
from draftwire_draft.drafting.loading import LoadedDraft, load_draft
from draftwire_draft.fleet.clock import LoopClock
from draftwire_draft.fleet.fleet import Fleet
from draftwire_draft.fleet.routing import Router
from draftwire_draft.generation.admission import Admission
from draftwire_draft.generation.connections import Connections
from draftwire_draft.generation.context import Limits, ServiceContext
from draftwire_draft.generation.draft_session import DrafterHandle
from draftwire_draft.generation.metrics import DraftMetrics
from draftwire_draft.generation.pacing import ResponsePacer
from draftwire_draft.generation.switch import Switch
from draftwire_draft.generation.verify_call import CallSettings
from draftwire_draft.text.chat.template import ChatSettings
from draftwire_draft.text.processor import RequestProcessor
from draftwire_engine.errors import StartupError
from draftwire_serving.config import DraftConfig
from draftwire_serving.host import ServiceHost
from draftwire_serving.limiter import StreamLimiter
from draftwire_serving.listener import GENERATION_SERVICE
from draftwire_serving.phases import phase
from draftwire_serving.tasks import from_any_thread, in_background
from draftwire_serving.telemetry import Telemetry
from draftwire_serving.telemetry.instruments import gauge, gauges
from draftwire_serving.worker import Worker
from draftwire_speculation.jit import compile_kernels

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunningDraft:
    """A draft service that is ready. Only an error ends one of its `vital` futures early."""

    address: str
    http_address: str | None
    drafter: Drafter | None
    fleet: Fleet
    connections: Connections
    vital: list[asyncio.Future[None]]


async def _start_drafter(
    config: DraftConfig,
    draft: LoadedDraft | None,
    handle: DrafterHandle,
    worker: Worker,
    host: ServiceHost,
    stack: AsyncExitStack,
) -> None:
    """Runs the drafter on the worker's thread, unless there is nothing to guess with."""
    if not config.has_proposer:
        return
    runner = draft.runner if draft else None
    publish = from_any_thread(handle.deliver)
    drafter = await worker.run(lambda: Drafter(config, runner, publish))
    handle.attach(drafter)
    host.watch_steps(drafter.watchdog)
    host.vital.append(await stack.enter_async_context(worker.looping(drafter.run, drafter.stop)))


def _verifier_states(fleet: Fleet) -> dict[str, float]:
    replicas = list(fleet.replicas)
    up = sum(bool(replica.models) and not replica.suspect for replica in replicas)
    return {"up": up, "down": len(replicas) - up}


def _register_gauges(meter: Meter, context: ServiceContext, limiter: StreamLimiter) -> None:
    drafter = context.drafter.drafter
    switch = context.drafter.switch
    gauge(meter, "draftwire.streams", "Open generations.", lambda: len(limiter))
    gauge(
        meter,
        "draftwire.speculation.enabled",
        "0 if it is switched off, or there is no drafter.",
        lambda: bool(drafter) and switch.is_on,
    )
    if drafter and (model := drafter.model):
        gauge(
            meter,
            "draftwire.draft_model.resting",
            "1 while the draft model does not pay.",
            lambda: not drafter.model_pays,
        )
        gauge(
            meter,
            "draftwire.draft_cache.usage",
            "The share of the draft's blocks that streams hold.",
            lambda: model.tables.usage,
        )
        if (device := model.runner.model.device).type == "cuda":
            reserved = partial(torch.cuda.memory_reserved, device)
            gauge(
                meter, "draftwire.device.memory", "Bytes that the draft holds on its GPU.", reserved
            )
        description = "1 if in use, and 0 if it was turned off."
        gauges(meter, "draftwire.fast_path", description, "path", lambda: model.runner.fast_paths)


async def _serve_http(
    config: DraftConfig, service: GenerationService, host: ServiceHost, stack: AsyncExitStack
) -> str | None:
    """Starts the HTTP APIs if --http asks for them, and returns their address."""
    if not config.http:
        return None
    api = Api(service, host.access, host.calls, Parsing(config.ignore_unknown_fields))
    address, task = await stack.enter_async_context(
        http_server.serving(config.http, api, config.reuse_port)
    )
    host.vital.append(task)
    logger.info("The OpenAI and Anthropic APIs are on %s", address)
    return address


@asynccontextmanager
async def running(
    config: DraftConfig, telemetry: Telemetry | None = None, limits: Limits | None = None
) -> AsyncIterator[RunningDraft]:
    """Runs the draft service. It listens at once, and the block begins when it is ready."""
    if config.workers > 1:
        raise StartupError("--workers needs processes, which only the draftwire command starts")
    async with AsyncExitStack() as stack:
        limiter = StreamLimiter("draft service", config.max_streams, "--max-streams")
        host = ServiceHost(stack, "draft", config, limiter, telemetry)
        meter = host.telemetry.meter
        metrics = DraftMetrics(meter)
        limits = limits or Limits()
        clock = stack.enter_context(LoopClock())
        fleet = Fleet(config, clock.now, limits.remembered_seconds)
        pacer = ResponsePacer(limits.responses_per_second, limits.max_response_delay)
        switch = Switch(config.speculation_file)
        handle = DrafterHandle(switch, pacer, metrics, limits.draft_stall_seconds)
        chat = ChatSettings.of(config)
        worker = stack.enter_context(Worker("draft"))
        service = GenerationService(limiter, host.calls, metrics)
        address = await host.listen(
            GENERATION_SERVICE, service, grpc_request.add_to_server, config.reuse_port
        )
        http_address = await _serve_http(config, service, host, stack)

        draft = None
        if config.draft_model:
            with phase("Loading and checking the draft"):
                draft = await worker.run(lambda: load_draft(config))
        if config.has_proposer:
            # The first start on a machine compiles them, which is done while the verifier loads.
            with phase("Compiling the drafter's loops"):
                await worker.run(compile_kernels)
        logger.info("Waiting for a verifier at %s", config.verifier_address)
        states = partial(_verifier_states, fleet)
        gauges(meter, "draftwire.verifiers", "The verifiers' addresses.", "state", states)
        vocabulary = draft.vocabulary if draft else None
        build_processor = partial(RequestProcessor.build, draft=vocabulary, chat=chat)
        host.vital += await stack.enter_async_context(in_background(fleet.run(build_processor)))
        limiter.explain_wait("it is waiting for a verifier, and its log says why")
        await host.wait_for(fleet.first_target)
        limiter.explain_wait("it has found a verifier, and is warming up")
        await fleet.check_draft()

        # The draft model is timed only now that the verifier has warmed up, in case they share cores.
        await _start_drafter(config, draft, handle, worker, host, stack)
        settings = CallSettings(config.stall_timeout, limits.idle_call_seconds, clock.now)
        connections = await stack.enter_async_context(Connections(settings, handle.report))
        service.context = ServiceContext(
            config, limits, clock.now, fleet, Admission(fleet), Router(), connections, handle, pacer
        )
        _register_gauges(meter, service.context, limiter)

        await host.open(is_alive=lambda: not host.is_hung(), is_ready=lambda: fleet.is_available)
        yield RunningDraft(address, http_address, handle.drafter, fleet, connections, host.vital)
