"""Checks the windows that a drafter sends, all at once, before the engine sees any."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from draftwire.durations import to_seconds
from draftwire.errors import InvalidFieldError
from draftwire.v1.verifier_pb2 import GetModelInfoResponse, Window, WindowBatch
from draftwire_accept.ragged import Bools, Ints, spread
from draftwire_serving.wire import to_floats, to_ints
from draftwire_speculation.forest import MAX_NODES, Forest, Source
from draftwire_speculation.windows import Windows

_TOO_MANY_NODES = f"has more nodes than the limit of {MAX_NODES}"
# An edge is packed into one integer: its window, then its parent, then its token.
_TOKEN_BITS = 31
_PARENT_BITS = MAX_NODES.bit_length()


class CheckedWindows(NamedTuple):
    windows: Windows  # one that has an error is left empty
    errors: dict[int, InvalidFieldError]  # by index in the batch


def as_batch(window: Window, generation_id: int) -> WindowBatch:
    """Returns a `Verify` call's window as a batch of one, with its optional fields filled in."""
    count = len(window.token_ids)
    if count > MAX_NODES:
        raise InvalidFieldError("window.token_ids", _TOO_MANY_NODES)
    return WindowBatch(
        ids=[generation_id],
        positions=[window.position],
        max_waits=[to_seconds(window.max_wait) if window.HasField("max_wait") else np.nan],
        sizes=[count],
        token_ids=window.token_ids,
        parents=window.parents or range(-1, count - 1),
        confidences=window.confidences or [1.0] * count,
        sources=window.sources,
        window_id=window.id,
    )


def check_shape(batch: WindowBatch) -> None:
    """Raises if the arrays do not fit each other, so that no one window can be blamed."""
    for name in ("positions", "max_waits", "sizes"):
        if (count := len(getattr(batch, name))) != len(batch.ids):
            raise InvalidFieldError(
                f"window.{name}", f"has {count} values for {len(batch.ids)} ids"
            )
    if len(set(batch.ids)) < len(batch.ids):
        raise InvalidFieldError("window.ids", "an id appears twice")
    nodes = sum(batch.sizes)
    for name in ("token_ids", "parents", "confidences"):
        if (count := len(getattr(batch, name))) != nodes:
            raise InvalidFieldError(f"window.{name}", f"has {count} values for {nodes} nodes")
    if (count := len(batch.sources)) not in (0, nodes):
        raise InvalidFieldError("window.sources", f"has {count} values for {nodes} nodes")


def _sources_of(batch: WindowBatch, nodes: int) -> Ints:
    """Only the verifier's own guesses are the head's, and a newer drafter may have other sources."""
    if not batch.sources:
        return np.zeros(nodes, np.int64)
    sources = to_ints(batch.sources)
    return np.where((sources > int(Source.HEAD)) & (sources < len(Source)), sources, 0)


def check_windows(
    batch: WindowBatch,
    request_ids: list[int],
    committed_lengths: Sequence[int],
    info: GetModelInfoResponse,
    has_probabilities: bool = True,
) -> CheckedWindows:
    """Reads a batch that has passed `check_shape`. Its windows are for `request_ids`."""
    positions = to_ints(batch.positions)
    max_waits = to_floats(batch.max_waits)
    sizes = to_ints(batch.sizes)
    token_ids = to_ints(batch.token_ids)
    parents = to_ints(batch.parents)
    confidences = to_floats(batch.confidences)
    owners, nodes = spread(sizes)
    sources = _sources_of(batch, len(nodes))
    errors: dict[int, InvalidFieldError] = {}

    def refuse(is_bad: Bools, field: str, problem: str, windows: Ints | None = None) -> None:
        if np.count_nonzero(is_bad):
            bad = is_bad.nonzero()[0] if windows is None else np.unique(windows[is_bad])
            for index in bad.tolist():
                errors.setdefault(index, InvalidFieldError(f"window.{field}", problem))

    is_misplaced = (positions < 0) | (positions > committed_lengths)
    refuse(is_misplaced, "position", "must be from 0 to the committed length")
    refuse(sizes > MAX_NODES, "token_ids", _TOO_MANY_NODES)
    refuse(max_waits < 0, "max_wait", "must not be negative")
    if len(owners):
        is_orphan = (parents < -1) | (parents >= nodes)
        refuse(is_orphan, "parents", "each must be -1 or an earlier node", owners)
        is_unknown = (token_ids < 0) | (token_ids >= info.vocabulary_size)
        outside = f"a token id is outside the vocabulary, 0 to {info.vocabulary_size - 1}"
        refuse(is_unknown, "token_ids", outside, owners)
        is_probability = (confidences >= 0) & (confidences <= 1)
        refuse(~is_probability, "confidences", "each must be from 0 to 1", owners)
        # The masks change only the values of windows that have been refused.
        edges = (owners << _PARENT_BITS) | (parents & ((1 << _PARENT_BITS) - 1))
        edges = (edges << _TOKEN_BITS) | (token_ids & ((1 << _TOKEN_BITS) - 1))
        # The windows are in order, so each edge stays among those of its own window.
        edges.sort()
        refuse(edges[1:] == edges[:-1], "token_ids", "two siblings have the same token", owners[1:])

    if errors:
        is_sound = np.ones(len(sizes), bool)
        is_sound[list(errors)] = False
        kept = is_sound[owners]
        guesses = Forest.unpack(
            sizes * is_sound, token_ids[kept], parents[kept], confidences[kept], sources[kept]
        )
    else:
        guesses = Forest.unpack(sizes, token_ids, parents, confidences, sources)
    max_waits = np.minimum(max_waits, to_seconds(info.max_wait))
    windows = Windows(
        request_ids, positions, max_waits, guesses, batch.window_id, has_probabilities
    )
    return CheckedWindows(windows, errors)
