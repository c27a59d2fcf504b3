"""Learns the target from the verifier: its description and tokenizer."""

from __future__ import annotations

import asyncio
import logging
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import grpc
from transformers import PreTrainedTokenizerFast

from draftwire.errors import StartupError
from draftwire.v1 import verifier_pb2 as pb

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2
_CALL_TIMEOUT = 60
_TRANSIENT = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)
_MISMATCHES_NAMED = 4


async def fetch_target(stub: Any, address: str) -> tuple[pb.GetModelInfoResponse, dict[str, bytes]]:
    """Waits for the verifier, however long it takes: either service may start first."""
    logger.info("Waiting for the verifier at %s", address)
    while True:
        try:
            info = await stub.GetModelInfo(pb.GetModelInfoRequest(), timeout=_CALL_TIMEOUT)
            call = stub.GetTokenizer(pb.GetTokenizerRequest(), timeout=_CALL_TIMEOUT)
            chunks = [chunk async for chunk in call]
        except grpc.aio.AioRpcError as error:
            if error.code() not in _TRANSIENT:
                raise StartupError(
                    f"{address} did not answer as a verifier: {error.code().name}, {error.details()}"
                ) from error
        else:
            if all(
                chunk.fingerprint == info.fingerprint for chunk in chunks
            ):  # one model behind a proxy
                files: dict[str, bytes] = defaultdict(bytes)
                for chunk in chunks:
                    files[chunk.name] += chunk.data
                return info, files
        await asyncio.sleep(_RETRY_SECONDS)


def load_tokenizer(files: Mapping[str, bytes]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            if Path(name).name != name or name in ("", ".."):
                raise StartupError(f"the verifier sent a tokenizer file named {name!r}")
            (Path(folder) / name).write_bytes(data)
        return PreTrainedTokenizerFast.from_pretrained(folder)


def check_vocabularies(
    target: Mapping[str, int], draft: Mapping[str, int], draft_name: str
) -> None:
    """Each id that both tokenizers have must be the same token. Sizes prove nothing."""
    target_tokens = {token_id: token for token, token_id in target.items()}
    draft_tokens = {token_id: token for token, token_id in draft.items()}
    shared = sorted(target_tokens.keys() & draft_tokens.keys())
    if different := [id_ for id_ in shared if target_tokens[id_] != draft_tokens[id_]]:
        examples = "; ".join(
            f"id {id_} is {target_tokens[id_]!r} in the target and {draft_tokens[id_]!r} in the draft"
            for id_ in different[:_MISMATCHES_NAMED]
        )
        raise StartupError(
            f"{draft_name} cannot draft for this target: their tokenizers differ at "
            f"{len(different)} of {len(shared)} ids ({examples})"
        )
    if missing := len(target_tokens) - len(shared):
        logger.warning(
            "%s lacks %d of the target's tokens, so it will guess less well.", draft_name, missing
        )
