"""`/metrics`: this service's `vllm:` series, with the state of its verifiers' caches."""

from __future__ import annotations

import asyncio
import os
from collections import defaultdict

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from draftwire.v1.verifier_pb2 import GetModelInfoResponse
from draftwire_draft.api.service import GenerationService
from draftwire_draft.fleet.fleet import Fleet
from draftwire_draft.generation.vllm_metrics import VllmMetrics
from draftwire_engine.cache.blocks import BLOCK_SLOTS
from draftwire_serving.telemetry import WORKERS_FOLDER_VARIABLE


class _Caches(Collector):
    """The KV caches of each model's verifiers taken together, as the last polls found them."""

    def __init__(self, fleet: Fleet) -> None:
        self.by_model: dict[str, list[GetModelInfoResponse]] = defaultdict(list)
        for replica in fleet.replicas:
            for fingerprint, info in replica.models.items():
                self.by_model[fleet.names_of(fingerprint)[0]].append(info)

    def collect(self) -> list[Metric]:
        usage = GaugeMetricFamily(
            "vllm:kv_cache_usage_perc",
            "The share of the verifiers' blocks that requests hold, from 0 to 1.",
            labels=["model_name"],
        )
        config = GaugeMetricFamily(
            "vllm:cache_config_info",
            "The size of the verifiers' caches.",
            labels=["model_name", "block_size", "num_gpu_blocks"],
        )
        for name, infos in self.by_model.items():
            tokens = sum(info.cache_tokens for info in infos)
            held = sum(info.cache_usage * info.cache_tokens for info in infos)
            usage.add_metric([name], held / tokens)
            config.add_metric([name, str(BLOCK_SLOTS), str(tokens // BLOCK_SLOTS)], 1)
        return [usage, config]


class MetricsPage:
    """Answers a scrape. With --workers, whichever worker gets it answers for all of them."""

    def __init__(self, service: GenerationService) -> None:
        self._service = service
        self._metrics = VllmMetrics()
        service.metrics.vllm = self._metrics

    async def get(self, request: Request) -> Response:
        metrics = self._metrics
        page = CollectorRegistry()
        if context := self._service.context:
            caches = _Caches(context.fleet)
            page.register(caches)
            for name in caches.by_model:
                metrics.of_model(name)
        metrics.flush()
        if os.environ.get(WORKERS_FOLDER_VARIABLE):
            MultiProcessCollector(page)  # type: ignore[no-untyped-call]
        else:
            page.register(metrics.registry)
        text = await asyncio.to_thread(generate_latest, page)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
