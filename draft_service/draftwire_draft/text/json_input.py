"""Parses the JSON that callers send, after checking that its parsed form will be small.

Each `{},` of a text becomes some 70 bytes of Python objects, so a limit on bytes alone is not enough.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

from draftwire.errors import InvalidFieldError

# This leaves room for prompts that are lists of token ids.
MAX_VALUES = 1 << 21
# Objects, arrays, strings and keys cost several times as much as numbers do.
MAX_NODES = 200_000
MAX_DEPTH = 100
# Each is replaced by itself, which takes about a microsecond.
MAX_LONE_SURROGATES = 200_000

# The first alternative is a whole pair, which is a character. The group is half of one.
_SURROGATE = re.compile(rb"\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class Shape(NamedTuple):
    """How large a JSON text will be when it is parsed. `nodes` are its containers and strings."""

    values: int
    nodes: int
    brackets: bytes

    @classmethod
    def of(cls, text: bytes | bytearray) -> Shape:
        """Measures a text without parsing it. It need not be valid."""
        codes = np.frombuffer(_without_backslash_pairs(text).replace(b'\\"', b"  "), np.uint8)
        in_string = np.logical_xor.accumulate(codes == ord('"'))
        # Of each string, only its closing quote is left.
        outline = codes[~in_string].tobytes()
        containers = outline.count(b"[") + outline.count(b"{")
        return cls(
            values=containers + outline.count(b","),
            nodes=containers + outline.count(b'"'),
            brackets=outline.translate(None, _NOT_BRACKETS),
        )

    @property
    def depth(self) -> int:
        # A valid text within the limit has no more brackets than these.
        codes = np.frombuffer(self.brackets[: 2 * MAX_NODES], np.uint8)
        opens = (codes == ord("[")) | (codes == ord("{"))
        return int(np.where(opens, 1, -1).cumsum().max(initial=0))


def _without_backslash_pairs(text: bytes | bytearray) -> bytes | bytearray:
    """Blanks escaped backslashes, so that each backslash that is left begins an escape."""
    return text.replace(b"\\\\", b"  ")


def _with_whole_characters(text: bytes | bytearray) -> bytearray:
    """Replaces each lone surrogate with U+FFFD. JavaScript leaves one when it cuts an emoji in two."""
    mended = bytearray(text)
    matches = _SURROGATE.finditer(_without_backslash_pairs(text))
    for count, match in enumerate((match for match in matches if match.lastindex), start=1):
        if count > MAX_LONE_SURROGATES:
            raise ValueError(f"it has over {MAX_LONE_SURROGATES} lone surrogates")
        mended[match.start() : match.end()] = b"\\ufffd"
    return mended


def _check_shape(field: str, shape: Shape) -> None:
    for count, limit, what in (
        (shape.nodes, MAX_NODES, "objects, arrays, keys and strings"),
        (shape.values, MAX_VALUES, "values"),
        (shape.depth, MAX_DEPTH, "levels of nesting"),
    ):
        if count > limit:
            raise InvalidFieldError(field, f"its JSON has {count} {what}; the limit is {limit}")


def load_object(field: str, text: bytes | bytearray, allow_nan: bool = False) -> dict[str, Any]:
    """Parses a JSON object, or raises an `InvalidFieldError` for `field`."""
    _check_shape(field, Shape.of(text))
    options: dict[str, Any] = {"allow_inf_nan": allow_nan, "cache_strings": "keys"}
    try:
        try:
            value = from_json(text, **options)
        except ValueError:
            value = from_json(_with_whole_characters(text), **options)
    except ValueError as error:
        raise InvalidFieldError(field, f"is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidFieldError(field, "must be a JSON object")
    return value


def parse_object(field: str, text: str) -> dict[str, Any]:
    """Parses a request's field that holds a JSON object."""
    return load_object(field, text.encode(errors="backslashreplace"))
