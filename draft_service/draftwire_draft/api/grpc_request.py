"""Receives a `GenerateRequest` as bytes, so that its counts can be checked before it is parsed."""

from __future__ import annotations

from typing import Any

import grpc

from draftwire.v1.generation_pb2 import GenerateRequest, GenerateResponse
from draftwire_draft.text.prompts import MAX_MESSAGES
from draftwire_serving.listener import GENERATION_SERVICE
from draftwire_serving.parsing import parse_message


def add_to_server(service: Any, server: grpc.aio.Server) -> None:
    """Registers `service.Generate`, as the generated code does but with no deserializer."""
    handler: Any = grpc.unary_stream_rpc_method_handler(
        service.Generate, response_serializer=GenerateResponse.SerializeToString
    )
    handlers = grpc.method_handlers_generic_handler(GENERATION_SERVICE, {"Generate": handler})
    server.add_generic_rpc_handlers([handlers])


async def parse_request(data: bytes) -> GenerateRequest:
    """Returns the request, or raises `InvalidFieldError`."""
    return await parse_message(GenerateRequest, data, {"chat.messages": MAX_MESSAGES})
