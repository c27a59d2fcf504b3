"""Parses a caller's protobuf message, after checking that its parsed form will be small.

An empty submessage takes 2 bytes on the wire and about 100 once it is parsed, so gRPC's limit on
bytes alone is not enough. The services therefore have gRPC hand them each message's bytes.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from draftwire.errors import InvalidFieldError

M = TypeVar("M", bound=Message)

# Each entry of a list of strings or messages is a field.
MAX_FIELDS = 200_000
# The entries of packed lists. This leaves room for the token ids of the longest contexts.
MAX_NUMBERS = 1 << 21
# A message of this size cannot pass either limit, and parses in milliseconds whatever it holds.
SMALL_BYTES = 256 << 10
# Protobuf's wire types. The others have no length, or a fixed one.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_LENGTHS = {1: 8, 5: 4}
_LONGEST_VARINT = 10
_FLOAT_BYTES = 4


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    """Returns the number at `start`, and where it ends."""
    value = 0
    for index, byte in enumerate(data[start : start + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError("a number does not end")


class _FieldCounter:
    """Counts the fields and numbers of a serialized message, and raises at the first limit."""

    def __init__(self, max_entries: Mapping[str, int]) -> None:
        self._max_entries = max_entries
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
            self._add(path, "fields", 1, MAX_FIELDS)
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
        if limit := self._max_entries.get(path):
            self._add(path, field.name, 1, limit)
        if field.message_type:
            self.walk(data, field.message_type, f"{path}.")
        elif field.type == field.TYPE_FLOAT:
            self._add(path, "numbers", len(data) // _FLOAT_BYTES, MAX_NUMBERS)
        elif field.type not in (field.TYPE_STRING, field.TYPE_BYTES):
            # These are packed integers, each of which ends with its only byte below 128.
            count = int(np.count_nonzero(np.frombuffer(data, np.uint8) < 0x80))
            self._add(path, "numbers", count, MAX_NUMBERS)


def _parse(message_type: type[M], data: bytes, max_entries: Mapping[str, int]) -> M:
    try:
        if len(data) > SMALL_BYTES:
            _FieldCounter(max_entries).walk(memoryview(data), message_type.DESCRIPTOR)
        return message_type.FromString(data)
    except DecodeError as error:
        raise InvalidFieldError("request", f"is not a {message_type.__name__}: {error}") from None


async def parse_message(
    message_type: type[M], data: bytes, max_entries: Mapping[str, int] | None = None
) -> M:
    """Returns the message, or raises `InvalidFieldError`. A large one is parsed on another thread.

    `max_entries` has lower limits for some lists, by path. They only end the count sooner, so the
    caller must check them too.
    """
    if len(data) <= SMALL_BYTES:
        return _parse(message_type, data, {})
    return await asyncio.to_thread(_parse, message_type, data, max_entries or {})
