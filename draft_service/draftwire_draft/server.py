"""Runs the draft service."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from opentelemetry.metrics import Meter

from draftwire.v1.generation_pb2_grpc import add_GenerationServiceServicer_to_server
from draftwire_draft.api.http import server as openai_server
from draftwire_draft.api.http.app import Api
from draftwire_draft.api.service import GenerationService
from draftwire_draft.drafting.drafter import Drafter
from draftwire_draft.drafting.loading import LoadedDraft, load_draft
from draftwire_draft.fleet.fleet import Fleet
from draftwire_draft.fleet.routing import Router
from draftwire_draft.generation.draft_session import Drafting, Switch
from draftwire_draft.generation.generation import ServiceContext
from draftwire_draft.generation.metrics import DraftMetrics
from draftwire_draft.text.chat.template import ChatSettings
from draftwire_draft.text.processor import RequestProcessor
from draftwire_engine.errors import StartupError
from draftwire_serving.access import Access
from draftwire_serving.config import DraftConfig
from draftwire_serving.limiter import StreamLimiter
from draftwire_serving.listener import GENERATION_SERVICE, Listener
from draftwire_serving.tasks import in_background
from draftwire_serving.telemetry import Telemetry, export
from draftwire_serving.telemetry.calls import Calls
from draftwire_serving.telemetry.instruments import gauge, gauges
from draftwire_serving.worker import Worker
from draftwire_speculation.proposers.draft_model import DraftModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunningDraft:
    address: str
    http_address: str | None
    drafter: Drafter | None
    fleet: Fleet
    vital: list[asyncio.Future[None]]  # only an error ends one of these early


def _chat_settings(config: DraftConfig) -> ChatSettings:
    try:
        template = (
            Path(config.chat_template).read_text("utf-8-sig") if config.chat_template else None
        )
    except (OSError, ValueError) as error:
        raise StartupError(f"--chat-template: {error}") from error
    if template == "":
        raise StartupError("--chat-template: the file is empty")
    return ChatSettings(template, config.chat_template_kwargs, config.tool_format)


def _build_drafter(
    config: DraftConfig, draft: LoadedDraft | None, metrics: DraftMetrics
) -> Drafter | None:
    if not (draft or config.lookup):
        return None
    model = DraftModel(draft.runner) if draft else None
    return Drafter(config, model, on_round_trip=metrics.network_time.record)


def _verifier_states(fleet: Fleet) -> dict[str, float]:
    replicas = list(fleet.replicas)
    up = sum(bool(replica.models) and not replica.suspect for replica in replicas)
    return {"up": up, "down": len(replicas) - up}


def _watch(meter: Meter, backing: ServiceContext, limiter: StreamLimiter) -> None:
    drafter, switch = backing.drafting.drafter, backing.drafting.switch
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
            lambda: 1 - model.allocator.available / model.allocator.block_count,
        )
        if (device := model.runner.model.device).type == "cuda":
            reserved = partial(torch.cuda.memory_reserved, device)
            gauge(
                meter, "draftwire.device.memory", "Bytes that the draft holds on its GPU.", reserved
            )
        description = "1 if in use, and 0 if it was turned off."
        gauges(meter, "draftwire.fast_path", description, "path", lambda: model.runner.fast_paths)


@asynccontextmanager
async def running(
    config: DraftConfig, telemetry: Telemetry | None = None
) -> AsyncIterator[RunningDraft]:
    """Listens at once, and enters when the service is ready."""
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        if telemetry is None:
            telemetry = stack.enter_context(
                export.exporting("draftwire-draft", config.metrics_listen)
            )
        fleet, switch = Fleet(config), Switch(config.speculation_file)
        limiter = StreamLimiter("draft service", config.max_streams, "--max-streams")
        metrics = DraftMetrics(telemetry.meter)
        calls, access, chat = (
            Calls(telemetry),
            Access(config, telemetry.meter),
            _chat_settings(config),
        )
        service = GenerationService(limiter, calls, metrics)
        listener = Listener(GENERATION_SERVICE, config, access)
        add_GenerationServiceServicer_to_server(cast(Any, service), listener.server)
        worker = stack.enter_context(Worker("drafter"))
        text_thread = stack.enter_context(ThreadPoolExecutor(1, "text"))
        await enter(listener)
        vital: list[asyncio.Future[None]] = []
        http_address = None
        if config.http:
            http_address, serving = await enter(
                openai_server.serving(config.http, Api(service, access, calls))
            )
            vital.append(serving)
            logger.info("The OpenAI API is on %s", http_address)

        draft = await worker.run(lambda: load_draft(config))
        logger.info("Waiting for a verifier at %s", config.verifier_address)
        states = partial(_verifier_states, fleet)
        gauges(telemetry.meter, "draftwire.verifiers", "The verifiers' addresses.", "state", states)
        describe = partial(
            RequestProcessor.build, draft=draft.vocabulary if draft else None, chat=chat
        )
        vital += await enter(in_background(fleet.run(describe)))
        either: list[asyncio.Future[Any]] = [fleet.first_target, *vital]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        for ended in filter(asyncio.Future.done, vital):
            ended.result()
        fleet.first_target.result()
        await fleet.check_draft()
        # The draft is timed now that the verifier has warmed up, in case they share cores.
        drafter = await worker.run(lambda: _build_drafter(config, draft, metrics))
        if drafter:
            vital.append(await enter(worker.looping(drafter.run, drafter.stop)))
        service.backing = ServiceContext(
            config, fleet, Router(), Drafting(drafter, switch), text_thread
        )
        _watch(telemetry.meter, service.backing, limiter)

        def is_alive() -> bool:
            return not (drafter and drafter.watchdog.step_age > config.hang_timeout)

        await enter(listener.serving(limiter, is_alive, lambda: fleet.is_available))
        yield RunningDraft(listener.address, http_address, drafter, fleet, vital)
