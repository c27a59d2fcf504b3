"""Spans for outgoing calls, and the headers that tie a call to its trace and its request id."""

from __future__ import annotations

import re

import grpc
from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer
from opentelemetry.util.types import AttributeValue

from draftwire.address import Address

REQUEST_ID = "x-request-id"
REQUEST_ID_FORM = re.compile(r"[!-~]{1,128}")


def rpc_attributes(method: str) -> dict[str, AttributeValue]:
    """Returns the attributes that OpenTelemetry's conventions give every span of an RPC."""
    return {"rpc.system.name": "grpc", "rpc.method": method}


def server_attributes(address: str) -> dict[str, AttributeValue]:
    """Returns the span attributes that name the server at `address`."""
    parsed = Address.try_parse(address)
    if parsed is None:
        return {"server.address": address}
    return {"server.address": parsed.host, "server.port": parsed.port}


def start_client_span(tracer: Tracer, method: str, context: Context | None = None) -> Span:
    return tracer.start_span(method, context, SpanKind.CLIENT, rpc_attributes(method))


def end_client_span(span: Span, code: grpc.StatusCode) -> None:
    """Ends an outgoing call's span. Cancellation by the caller does not count as an error."""
    span.set_attribute("rpc.status_code", code.name)
    end_span(span, code, failed=code not in (grpc.StatusCode.OK, grpc.StatusCode.CANCELLED))


def end_span(span: Span, code: grpc.StatusCode, *, failed: bool) -> None:
    """Ends a span, and marks it as an error of type `code` if it `failed`."""
    if failed:
        span.set_attribute("error.type", code.name)
        span.set_status(StatusCode.ERROR)
    span.end()


def carried(span: Span, request_id: str, context: Context | None = None) -> list[tuple[str, str]]:
    """Returns the gRPC metadata that carries the request id and makes a call a child of `span`."""
    carrier = {REQUEST_ID: request_id}
    propagate.inject(carrier, trace.set_span_in_context(span, context))
    return [(key.lower(), value) for key, value in carrier.items()]
