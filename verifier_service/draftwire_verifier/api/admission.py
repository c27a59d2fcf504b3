"""Checks start messages and windows on the host, before the engine sees them."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.duration_pb2 import Duration

from draftwire.durations import to_seconds
from draftwire.errors import InvalidFieldError, RequestError
from draftwire.v1 import verifier_pb2 as pb
from draftwire_engine.cache.blocks import BlockTable
from draftwire_serving import options
from draftwire_serving.wire import sampling_params_for
from draftwire_speculation.tree import Tree
from draftwire_verifier.core.sequence import Hint, Request
from draftwire_verifier.loading import LoadedTarget

SHORTEST_HEARTBEAT = 0.05


def _wait_seconds(field: str, wait: Duration, info: pb.GetModelInfoResponse) -> float:
    if to_seconds(wait) < 0:
        raise InvalidFieldError(field, "must not be negative")
    return min(to_seconds(wait), to_seconds(info.max_wait))


def heartbeat_seconds(start: pb.VerifyStart) -> float | None:
    if not start.HasField("heartbeat_interval"):
        return None
    if to_seconds(start.heartbeat_interval) < SHORTEST_HEARTBEAT:
        raise InvalidFieldError("heartbeat_interval", f"must be at least {SHORTEST_HEARTBEAT:g} s")
    return to_seconds(start.heartbeat_interval)


def admit(start: pb.VerifyStart, target: LoadedTarget, deliver: Callable[..., Any]) -> Request:
    """Checks a start message, and resolves its sampling options in place."""
    info = target.info
    if start.model_fingerprint not in ("", info.fingerprint):
        raise RequestError(
            grpc.StatusCode.FAILED_PRECONDITION,
            f"model_fingerprint: this verifier serves another model, {info.model} ({info.fingerprint})",
        )
    if start.stopping.stop_strings:
        raise InvalidFieldError(
            "stopping.stop_strings", "the verifier has no text; match them and cancel"
        )
    start.sampling.CopyFrom(options.resolve_sampling(start.sampling, info))
    max_length = options.check_start(start, info)
    return Request(
        settings=sampling_params_for(start, info, target.banned_ids),
        token_ids=[*start.prompt_token_ids, *start.output_token_ids],
        prompt_length=len(start.prompt_token_ids),
        max_length=max_length,
        ending_ids=options.ending_ids(start.stopping, info),
        deliver=deliver,
        node_limit=options.node_limit(start.speculation),
        max_wait=_wait_seconds("max_wait", start.max_wait, info),
        table=BlockTable(start.cache_salt),
    )


def check_window(window: pb.Window, committed: int, info: pb.GetModelInfoResponse) -> Hint:
    options.check_range("window.position", window.position, 0, committed)
    tree = Tree.from_window(window)
    options.check_token_ids("window.token_ids", tree.token_ids, info.vocabulary_size)
    has_wait = window.HasField("max_wait")
    max_wait = _wait_seconds("window.max_wait", window.max_wait, info) if has_wait else None
    return Hint(window.position, tree, max_wait, window.id, time.monotonic())
