"""Parses a `GenerateRequest`, after checking that its parsed form will be small.

An empty chat message takes 2 bytes on the wire and about 100 once it is parsed, so gRPC's limit on
bytes alone is not enough. gRPC therefore hands the handler the request's bytes.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from draftwire.errors import InvalidFieldError
from draftwire.v1.generation_pb2 import GenerateRequest, GenerateResponse
from draftwire_draft.text.json_input import MAX_NODES, MAX_VALUES
from draftwire_draft.text.prompts import MAX_MESSAGES
from draftwire_serving.listener import GENERATION_SERVICE

# A request of this size parses in about a millisecond, whatever it holds.
_SMALL_BYTES = 64 << 10
# Protobuf's wire types. The others have no length, or a fixed one.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_LENGTHS = {1: 8, 5: 4}
_LONGEST_VARINT = 10


def add_to_server(service: Any, server: grpc.aio.Server) -> None:
    """Registers `service.Generate`, as the generated code does but with no deserializer."""
    handler: Any = grpc.unary_stream_rpc_method_handler(
        service.Generate, response_serializer=GenerateResponse.SerializeToString
    )
    handlers = grpc.method_handlers_generic_handler(GENERATION_SERVICE, {"Generate": handler})
    server.add_generic_rpc_handlers([handlers])


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    """Returns the number at `start`, and where it ends."""
    value = 0
    for index, byte in enumerate(data[start : start + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError("a number does not end")


class _FieldCounter:
    """Counts the fields and token ids of a serialized message, and raises at the first limit."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def _add(self, field: str, what: str, count: int, limit: int) -> None:
        self._counts[what] += count
        if self._counts[what] > limit:
            raise InvalidFieldError(field, f"there are too many {what}; the limit is {limit}")

    def walk(self, data: memoryview, descriptor: Any, prefix: str = "") -> None:
        position = 0
        while position < len(data):
            tag, position = _read_varint(data, position)
            number, wire_type = divmod(tag, 8)
            field = descriptor.fields_by_number.get(number)
            path = prefix + field.name if field else "request"
            self._add(path, "fields", 1, MAX_NODES)
            if wire_type == _VARINT:
                _, position = _read_varint(data, position)
            elif wire_type == _LENGTH_DELIMITED:
                length, start = _read_varint(data, position)
                position = start + length
                if field:
                    self._enter(data[start:position], field, path)
            else:
                position += _FIXED_LENGTHS.get(wire_type, 0)

    def _enter(self, data: memoryview, field: Any, path: str) -> None:
        if path == "chat.messages":
            self._add(path, "messages", 1, MAX_MESSAGES)
        if field.message_type:
            self.walk(data, field.message_type, f"{path}.")
        elif field.type == field.TYPE_INT32:
            # These are packed numbers, each of which ends with its only byte below 128.
            count = int(np.count_nonzero(np.frombuffer(data, np.uint8) < 0x80))
            self._add(path, "token ids", count, MAX_VALUES)


def _parse(data: bytes) -> GenerateRequest:
    try:
        if len(data) > _SMALL_BYTES:
            _FieldCounter().walk(memoryview(data), GenerateRequest.DESCRIPTOR)
        return GenerateRequest.FromString(data)
    except DecodeError as error:
        raise InvalidFieldError("request", f"is not a GenerateRequest: {error}") from None


async def parse_request(data: bytes) -> GenerateRequest:
    """Returns the request, or raises `InvalidFieldError`. A large one is parsed on another thread."""
    if len(data) <= _SMALL_BYTES:
        return _parse(data)
    return await asyncio.to_thread(_parse, data)
