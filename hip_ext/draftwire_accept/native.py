"""What the CPU library and the GPU kernels share: their argument, and how their results are read."""

from __future__ import annotations

import abc
import ctypes
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from draftwire_accept.input_batch import SamplingBatch
from draftwire_accept.interface import Backend, check_logits
from draftwire_accept.ragged import Floats, Ints
from draftwire_accept.results import Acceptance, TokenLogprobs

_DATA_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

Records = NDArray[Any]
"""An array of one of the types in records.py."""


class Problem(ctypes.Structure):
    """The argument of the native functions, as in csrc/layout.h."""

    _fields_ = (
        ("logits", ctypes.c_void_p),
        ("requests", ctypes.c_void_p),
        ("rows", ctypes.c_void_p),
        ("entries", ctypes.c_void_p),
        ("selection", ctypes.c_void_p),
        ("masks", ctypes.c_void_p),
        ("row_stride", ctypes.c_int64),
        ("data_type", ctypes.c_int32),
        ("vocabulary", ctypes.c_int32),
        ("request_count", ctypes.c_int32),
        ("logit_rows", ctypes.c_int32),
        ("features", ctypes.c_int32),
        ("top_count", ctypes.c_int32),
    )

    @staticmethod
    def of(logits: torch.Tensor, sampling: SamplingBatch, top_count: int) -> Problem:
        """Returns a problem that does not yet point at any of the batch's tables."""
        return Problem(
            logits=logits.data_ptr(),
            row_stride=logits.stride(0),
            data_type=_DATA_TYPES[logits.dtype],
            vocabulary=sampling.vocab_size,
            request_count=len(sampling.requests),
            logit_rows=logits.shape[0],
            top_count=top_count,
        )


def tables_of(sampling: SamplingBatch, selection: Ints | None) -> dict[str, Records]:
    """Returns the arrays that a problem points at, by its fields' names. Empty ones are left out."""
    tables = {"requests": sampling.requests, "rows": sampling.rows}
    if len(sampling.entries):
        tables["entries"] = sampling.entries
    if selection is not None:
        tables["selection"] = selection.astype(np.int32)
    # Only this table's length may be no multiple of four bytes, so it comes last.
    if len(sampling.mask_bytes):
        tables["masks"] = sampling.mask_bytes
    return tables


class NativeBackend(Backend):
    """A backend that hands the whole batch to compiled code in one call."""

    @abc.abstractmethod
    def _walk(
        self, logits: torch.Tensor, sampling: SamplingBatch, top_count: int
    ) -> tuple[Ints, Records]:
        """Walks the trees, and returns their endings and the logprobs of the rows on their paths.

        Endings are [requests, 2]: the last row reached, counted from the request's first, and its
        choice. Logprobs are [rows, 1 + top_count] of `SCORED`: a row's choice, then its best tokens.
        """

    @abc.abstractmethod
    def _rank(
        self, logits: torch.Tensor, sampling: SamplingBatch, rows: Ints, count: int
    ) -> Records:
        """Returns each row's best tokens, as [rows, count] of `SCORED`."""

    def accept_batch(self, logits: torch.Tensor, sampling: SamplingBatch) -> Acceptance:
        check_logits(logits, len(sampling.rows), sampling.vocab_size)
        top_count = int(sampling.logprob_widths.max(initial=0)) - 1
        endings, scored = self._walk(logits, sampling, top_count)
        acceptance = _read_endings(sampling, endings)
        if top_count < 0:
            return acceptance
        return replace(acceptance, logprobs=_read_logprobs(sampling, acceptance, scored))

    def rank_batch(
        self, logits: torch.Tensor, sampling: SamplingBatch, rows: Ints, count: int
    ) -> tuple[Ints, Floats]:
        check_logits(logits, len(rows), sampling.vocab_size)
        return ranking_of(self._rank(logits, sampling, rows, count))


def ranking_of(scored: Records) -> tuple[Ints, Floats]:
    """Turns the kernels' best tokens into what `Backend.rank_batch` returns."""
    # The kernels leave NaN in a row that has no valid token.
    scores = np.fmax(scored["score"], -np.inf, dtype=np.float64)
    return np.multiply(scored["token"], scores > -np.inf, dtype=np.int64), scores


def _read_endings(sampling: SamplingBatch, endings: Ints) -> Acceptance:
    """Follows each ending's parents back to the root, a level of all the trees at a time."""
    last_rows, choices = endings.T.astype(np.int64)
    failures = np.minimum(choices, 0)
    num_accepted = np.zeros(len(choices), np.int64)
    walkers = last_rows.nonzero()[0]
    width = 1
    if len(walkers):
        # The packed trees have no element for a root, so they lag the rows by one for each tree.
        tree_starts = sampling.first_rows[walkers] - walkers
        reached = last_rows[walkers] - 1
        depths = sampling.trees.depths[tree_starts + reached]
        num_accepted[walkers] = depths + 1
        width = int(depths.max()) + 2
    nodes = np.zeros((len(choices), width), np.int64)
    token_ids = np.zeros((len(choices), width), np.int64)
    token_ids[np.arange(len(choices)), num_accepted] = choices - failures
    for _ in range(width - 1):
        guesses = tree_starts + reached
        places = (walkers, sampling.trees.depths[guesses])
        nodes[places] = reached
        token_ids[places] = sampling.trees.token_ids[guesses]
        # A path that has reached its first guess stays there.
        parents = sampling.trees.parents[guesses]
        reached = np.where(parents < 0, reached, parents)
    return Acceptance(token_ids, nodes, num_accepted, num_accepted + (failures == 0), failures)


def _read_logprobs(
    sampling: SamplingBatch, acceptance: Acceptance, scored: Records
) -> TokenLogprobs:
    # The root's row chose the first token, and each accepted guess's row chose the next.
    rows = sampling.first_rows[:, None].repeat(acceptance.nodes.shape[1], axis=1)
    rows[:, 1:] += 1 + acceptance.nodes[:, :-1]
    is_token = np.arange(rows.shape[1]) < acceptance.num_tokens[:, None]
    widths = sampling.logprob_widths
    is_entry = np.arange(scored.shape[1]) < widths.repeat(acceptance.num_tokens)[:, None]
    by_token = scored.take(rows[is_token], axis=0)
    return TokenLogprobs(widths, by_token["token"][is_entry], by_token["score"][is_entry])
