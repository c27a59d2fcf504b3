"""Builds the OpenTelemetry SDK from the standard OTEL_* variables, and serves Prometheus."""

from __future__ import annotations

import logging
import os
import socket
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from draftwire.address import Address
from draftwire.transport import HANDSHAKE_SECONDS
from draftwire_engine.errors import StartupError
from draftwire_serving.telemetry import Telemetry

logger = logging.getLogger(__name__)

# The entry point of the exporter for each OTLP protocol.
_OTLP = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}
# How long the exit waits for each provider to send what it has buffered.
_FLUSH_SECONDS = 3.0


def _otlp_setting(signal: str, name: str) -> str | None:
    """Returns an OTLP variable's value for one signal, or else its value for all signals."""
    variables = (f"OTEL_EXPORTER_OTLP_{signal}_{name}", f"OTEL_EXPORTER_OTLP_{name}")
    return next(filter(None, map(os.environ.get, variables)), None)


def _exporters(signal: str) -> list[Any]:
    """Builds the exporters that the OTEL_* variables name for `signal`, TRACES or METRICS.

    Unlike the SDK's default, nothing is exported unless an endpoint or an exporter is named.
    """
    variable = f"OTEL_{signal}_EXPORTER"
    default = "otlp" if _otlp_setting(signal, "ENDPOINT") else "none"
    exporters = []
    for name in (os.environ.get(variable) or default).lower().replace(",", " ").split():
        if name == "otlp":
            protocol = _otlp_setting(signal, "PROTOCOL") or "grpc"
            if protocol not in _OTLP:
                raise StartupError(f"the OTLP protocol is grpc or http/protobuf, not {protocol}")
            name = _OTLP[protocol]
        found = metadata.entry_points(group=f"opentelemetry_{signal.lower()}_exporter", name=name)
        if not found and name != "none":
            raise StartupError(f"{variable}: no exporter named {name} is installed")
        try:
            exporters += [entry.load()() for entry in found]
        except (OSError, ValueError) as error:
            raise StartupError(f"{variable}: {name} does not start: {error}") from error
    return exporters


def _resource(service: str) -> Resource:
    """Describes this process. OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES take precedence."""
    attributes = {
        "service.name": service,
        "service.version": metadata.version("draftwire"),
        "service.instance.id": str(uuid.uuid4()),
    }
    return Resource.create(attributes).merge(OTELResourceDetector().detect())


def _flush(shutdown: Callable[[], None]) -> None:
    """Runs a provider's `shutdown` with a time limit, in case the collector is down."""
    thread = threading.Thread(target=shutdown, daemon=True)
    thread.start()
    thread.join(_FLUSH_SECONDS)


class _ScrapeHandler(WSGIRequestHandler):
    """Answers one scrape without logging it, and closes a connection that stays silent."""

    timeout = HANDSHAKE_SECONDS

    def handle(self) -> None:
        with suppress(ConnectionError, TimeoutError):
            super().handle()

    def log_message(self, *_: Any) -> None:
        pass


@contextmanager
def _prometheus(address: str) -> Iterator[MetricReader]:
    """Serves Prometheus metrics at `address`, and yields the reader that feeds them."""
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server

    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    reader = PrometheusMetricReader(scope_info_enabled=False, registry=registry)
    try:
        parsed = Address.parse(address)
        # As with gRPC, [::] means every family that the machine has.
        only_ipv4 = parsed.host == "::" and not socket.has_dualstack_ipv6()
        server, _ = start_http_server(
            parsed.port, "0.0.0.0" if only_ipv4 else parsed.host, registry
        )
        server.RequestHandlerClass = _ScrapeHandler
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot serve metrics on {address}: {error}") from error
    try:
        yield reader
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def tracing(service: str) -> Iterator[TracerProvider | None]:
    """Yields a tracer provider, or None if no exporter is configured. Flushes it at the end."""
    if not (exporters := _exporters("TRACES")):
        yield None
        return
    provider = TracerProvider(resource=_resource(service), shutdown_on_exit=False)
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    try:
        yield provider
    finally:
        _flush(provider.shutdown)


@contextmanager
def exporting(service: str, metrics_address: str | None) -> Iterator[Telemetry]:
    """Yields a service's telemetry, and exports it until the block ends."""
    if os.environ.get("OTEL_LOGS_EXPORTER", "none") not in ("", "none"):
        logger.warning("OTEL_LOGS_EXPORTER is not applied: logs go to standard error.")
    if metrics_address and os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        logger.warning("OTEL_SDK_DISABLED leaves only the process's metrics on --metrics-listen.")
    with ExitStack() as stack:
        silent = Telemetry()
        traces = stack.enter_context(tracing(service))
        readers = [
            exporter
            if isinstance(exporter, MetricReader)
            else PeriodicExportingMetricReader(exporter)
            for exporter in _exporters("METRICS")
        ]
        if metrics_address:
            readers.append(stack.enter_context(_prometheus(metrics_address)))
        meter = silent.meter
        if readers:
            metrics = MeterProvider(readers, _resource(service), shutdown_on_exit=False)
            stack.callback(_flush, metrics.shutdown)
            meter = metrics.get_meter("draftwire")
        yield Telemetry(traces.get_tracer("draftwire") if traces else silent.tracer, meter)
