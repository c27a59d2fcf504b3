"""How the verifier's two processes talk: pickled records, each behind its length.

`NewRequest`, `Windows` and `StepOutput` are the core's own records. Those here are for its host.
"""

from __future__ import annotations

import asyncio
import pickle
import struct
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from draftwire_verifier.core.cost_model import CostModel

_LENGTH = struct.Struct("=I")


class Cancel(NamedTuple):
    request_id: int


class StopWaiting(NamedTuple):
    request_id: int


class CompileGrammar(NamedTuple):
    """Precedes the `NewRequest` of that id. A compiled grammar cannot leave its process."""

    request_id: int
    lark: str
    output_token_ids: list[int]


class GrammarCompiled(NamedTuple):
    request_id: int
    error_status: bytes | None  # a serialized google.rpc.Status


class EngineReady(NamedTuple):
    """The engine's first message, once the target is loaded."""

    model_info: bytes  # a serialized GetModelInfoResponse
    tokenizer_files: dict[str, bytes]
    banned_ids: frozenset[int]
    cost_model: CostModel


class EngineFailed(NamedTuple):
    reason: str


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


async def read_messages(reader: asyncio.StreamReader) -> AsyncIterator[Any]:
    """Yields messages until the other process closes its socket or ends."""
    try:
        while True:
            (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
            yield pickle.loads(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, ConnectionError):
        return
