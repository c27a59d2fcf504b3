"""Runs a draft service as several processes that share its ports, for --workers."""

from __future__ import annotations

import logging
import os
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from draftwire import transport
from draftwire.address import Address
from draftwire_cli.pair import Service, check_ports, free_address
from draftwire_engine.errors import StartupError
from draftwire_serving.config import DraftConfig
from draftwire_serving.listener import GENERATION_SERVICE, LIVENESS, health_of
from draftwire_serving.telemetry import WORKERS_FOLDER_VARIABLE

logger = logging.getLogger(__name__)

# How often the workers are checked.
_WATCH_SECONDS = 0.2
_SCRAPE_SECONDS = 5.0


def worker_configs(config: DraftConfig) -> list[DraftConfig]:
    """Returns each worker's settings. Health and metrics get private ports, for the parent to read."""
    share, remainder = divmod(config.max_streams, config.workers)
    return [
        replace(
            config,
            workers=1,
            reuse_port=True,
            max_streams=share + (index < remainder),
            draft_threads=(config.draft_threads or 1) if config.draft_model else None,
            health_listen=free_address(),
            metrics_listen=free_address() if config.metrics_listen else None,
        )
        for index in range(config.workers)
    ]


def run_workers(config: DraftConfig, **log_settings: Any) -> None:
    """Runs the workers until a signal. Raises `StartupError` when one exits or fails liveness."""
    # The workers would join another service's port without noticing.
    check_ports(config)
    configs = worker_configs(config)
    workers = [Service(worker, **log_settings) for worker in configs]
    logger.info(
        "Starting %d workers. Each holds up to %d streams, and its own tokenizer%s.",
        len(workers),
        configs[0].max_streams,
        ", draft model and draft cache" if config.draft_model else "",
    )
    with ExitStack() as stack:
        statuses = stack.enter_context(_health_server(config.health_listen))
        if config.metrics_listen:
            stack.enter_context(_metrics_server(config.metrics_listen, workers))
        if config.http:
            # The workers inherit this, so that any of them can answer `/metrics` for all.
            os.environ[WORKERS_FOLDER_VARIABLE] = stack.enter_context(tempfile.TemporaryDirectory())
        for worker in workers:
            stack.enter_context(worker)
        try:
            _watch(workers, statuses)
        finally:
            statuses.set(GENERATION_SERVICE, health_pb2.HealthCheckResponse.NOT_SERVING)
            # They drain side by side, so stopping takes one grace period.
            for worker in workers:
                worker.process.terminate()


def _watch(workers: Sequence[Service], statuses: health.HealthServicer) -> None:
    """Reports the service ready while all workers are, and raises when one is lost."""
    status = health_pb2.HealthCheckResponse
    with ExitStack() as stack:
        addresses = [str(worker.config.health_listen) for worker in workers]
        channels = [stack.enter_context(transport.channel(address)) for address in addresses]
        while True:
            for worker, channel in zip(workers, channels, strict=True):
                worker.check()
                if health_of(channel, LIVENESS) is False:
                    raise StartupError("a worker is no longer alive")
            is_ready = all(health_of(channel, GENERATION_SERVICE) for channel in channels)
            statuses.set(GENERATION_SERVICE, status.SERVING if is_ready else status.NOT_SERVING)
            time.sleep(_WATCH_SECONDS)


@contextmanager
def _health_server(address: str | None) -> Iterator[health.HealthServicer]:
    """Yields the statuses of the whole service, and serves them at `address` if there is one."""
    statuses = health.HealthServicer()
    statuses.set(GENERATION_SERVICE, health_pb2.HealthCheckResponse.NOT_SERVING)
    if address is None:
        yield statuses
        return
    server = grpc.server(ThreadPoolExecutor(2), options=transport.SERVER_OPTIONS)
    health_pb2_grpc.add_HealthServicer_to_server(statuses, server)
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(f"cannot listen on {address}: it is in use or invalid") from None
    server.start()
    try:
        yield statuses
    finally:
        server.stop(None)


class _WorkerMetrics(Collector):
    """Reads every worker's metrics at each scrape, and adds the label `worker` to them."""

    def __init__(self, workers: Sequence[Service]) -> None:
        self._urls = [f"http://{worker.config.metrics_listen}/metrics" for worker in workers]
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def collect(self) -> list[Metric]:
        families: dict[str, Metric] = {}
        for index, url in enumerate(self._urls):
            for family in text_string_to_metric_families(self._read(url)):
                for sample in family.samples:
                    sample.labels["worker"] = str(index)
                if family.name in families:
                    families[family.name].samples += family.samples
                else:
                    families[family.name] = family
        return list(families.values())

    def _read(self, url: str) -> str:
        try:
            with self._opener.open(url, timeout=_SCRAPE_SECONDS) as response:
                return str(response.read().decode())
        except OSError:
            # The worker is starting or has stopped, so it has no series.
            return ""


@contextmanager
def _metrics_server(address: str, workers: Sequence[Service]) -> Iterator[None]:
    registry = CollectorRegistry()
    registry.register(_WorkerMetrics(workers))
    try:
        parsed = Address.parse(address)
        server, _ = start_http_server(parsed.port, parsed.host, registry)
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot serve metrics on {address}: {error}") from error
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
