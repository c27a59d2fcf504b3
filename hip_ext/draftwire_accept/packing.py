"""Packs a batch into the records of csrc/layout.h, in one buffer so that one copy uploads it."""

from __future__ import annotations

import ctypes
import math
import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from draftwire_accept.batch import AcceptRequest, Candidate, Outcome, check_rows

# These records and constants mirror csrc/layout.h, field for field.
_REQUEST = struct.Struct("=7i3I6f")
_ROW = struct.Struct("=5i")
SCORED = np.dtype([("score", "f4"), ("token", "i4")])
_ENTRY = np.dtype([("token", "i4"), ("flags", "i4"), ("output_count", "i4"), ("bias", "f4")])
# An entry's flags.
_IN_PROMPT = 1
_STOP = 2
_BANNED = 4
# The features that any request in the batch uses. The GPU skips the launches of the others.
_SAMPLING = 1
_TOP_K = 2
_TOP_P = 4
_DATA_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class Problem(ctypes.Structure):
    """The argument of the native functions: the logits, and where the batch's records lie."""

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


@dataclass(frozen=True)
class Packed:
    """A `Problem`, and the memory that it points into. Keep it until the native call has ended."""

    problem: Problem
    memory: torch.Tensor


def _entries(request: AcceptRequest, vocabulary: int) -> bytes:
    """Returns a record for each token that is penalised, biased or masked, sorted by token."""
    params = request.params
    too_early = len(request.token_ids) - request.prompt_length < params.min_tokens
    stop_ids = params.stop_ids if too_early else ()
    if not (params.penalised or params.logit_bias or params.banned_ids or stop_ids):
        return b""
    history = np.array(request.token_ids if params.penalised else (), np.int32)
    guesses = request.guesses if params.penalised else ()
    biased = np.fromiter(params.logit_bias, np.int32)
    stops = np.fromiter(stop_ids, np.int32)
    banned = np.fromiter(params.banned_ids, np.int32)
    guessed = np.fromiter(guesses, np.int32)
    tokens = np.unique(np.concatenate((history, biased, stops, banned, guessed)))
    entries = np.zeros(len(tokens), _ENTRY)
    entries["token"] = tokens
    prompt = history[: request.prompt_length]
    output = history[request.prompt_length :]
    for ids, flag in ((prompt, _IN_PROMPT), (stops, _STOP), (banned, _BANNED)):
        entries["flags"][tokens.searchsorted(ids)] |= flag
    entries["output_count"] = np.bincount(tokens.searchsorted(output), minlength=len(tokens))
    entries["bias"][tokens.searchsorted(biased)] = list(params.logit_bias.values())
    return entries[(tokens >= 0) & (tokens < vocabulary)].tobytes()


def _rows(
    request: AcceptRequest, index: int, first_row: int, masks: bytearray, vocabulary: int
) -> bytes:
    """Returns a record for each of the request's rows, and appends its grammar masks to `masks`."""
    offsets = {}
    size = -(-vocabulary // 8)
    for node, mask in request.masks.items():
        if len(mask) < size:
            raise ValueError(f"a mask has {len(mask)} bytes for {vocabulary} tokens")
        offsets[node] = len(masks)
        masks += mask[:size]
    positions = [len(request.token_ids)]
    rows = [_ROW.pack(index, -1, -1, positions[0], offsets.get(-1, -1))]
    for node, (guess, parent) in enumerate(zip(request.guesses, request.parents, strict=True)):
        if guess < 0 or not -1 <= parent < node:
            raise ValueError(f"guess {node} has token {guess} and parent {parent}")
        positions.append(positions[parent + 1] + 1)
        rows.append(
            _ROW.pack(index, first_row + parent + 1, guess, positions[-1], offsets.get(node, -1))
        )
    return b"".join(rows)


def pack(
    logits: torch.Tensor,
    requests: Sequence[AcceptRequest],
    nodes: Sequence[Sequence[int]] | None = None,
    count: int = -1,
) -> Packed:
    """Packs `requests` on the device of `logits`.

    For ranking, `nodes` lists each request's guesses that have a row of logits, and `count` is the
    number of candidates for each.
    """
    vocabulary = logits.shape[-1]
    features = 0
    headers = bytearray()
    rows = bytearray()
    entries = bytearray()
    selection = bytearray()
    masks = bytearray()
    for index, request in enumerate(requests):
        params = request.params
        request_entries = _entries(request, vocabulary)
        first_row = len(rows) // _ROW.size
        sampled = not params.greedy
        top_k = params.top_k if sampled and params.top_k < vocabulary else 0
        top_p = params.top_p if sampled else 1.0
        features |= _SAMPLING * sampled | _TOP_K * (top_k > 0) | _TOP_P * (top_p < 1)
        headers += _REQUEST.pack(
            first_row,
            request.rows,
            len(entries) // _ENTRY.itemsize,
            len(request_entries) // _ENTRY.itemsize,
            min(request.prompt_length + params.min_tokens, 2**31 - 1),
            top_k,
            params.top_logprobs is not None,
            params.seed & 0xFFFFFFFF,
            params.seed >> 32,
            params.choice,
            params.temperature if sampled else 0.0,
            top_p,
            params.min_p,
            params.repetition_penalty,
            params.frequency_penalty,
            params.presence_penalty,
        )
        rows += _rows(request, index, first_row, masks, vocabulary)
        entries += request_entries
        if nodes is not None:
            selection += array("i", [first_row + node + 1 for node in nodes[index]]).tobytes()
        elif params.top_logprobs is not None:
            count = max(count, params.top_logprobs)
    check_rows(logits, len(rows) // _ROW.size if nodes is None else len(selection) // 4)

    parts = (headers, rows, entries, selection, masks)
    memory = torch.frombuffer(bytearray().join(parts), dtype=torch.uint8)
    if logits.is_cuda:
        # A copy from pageable memory would wait for the forward pass.
        memory = memory.pin_memory().to(logits.device, non_blocking=True)
    starts = list(accumulate(map(len, parts), initial=memory.data_ptr()))
    problem = Problem(
        logits=logits.data_ptr(),
        requests=starts[0],
        rows=starts[1],
        entries=starts[2],
        selection=None if nodes is None else starts[3],
        masks=starts[4],
        row_stride=logits.stride(0),
        data_type=_DATA_TYPES[logits.dtype],
        vocabulary=vocabulary,
        request_count=len(requests),
        logit_rows=len(logits),
        features=features,
        top_count=count,
    )
    return Packed(problem, memory)


def outcomes(requests: Sequence[AcceptRequest], endings: Any) -> list[Outcome]:
    """Unpacks `endings`, [requests, 2]: the last row that each walk reached, and that row's choice."""
    pairs = zip(requests, endings.tolist(), strict=True)
    return [request.outcome(row - 1, choice) for request, (row, choice) in pairs]


def candidates(ranked: Any) -> list[list[Candidate]]:
    """Unpacks scored tokens, [rows, count], and leaves out the places that no token filled."""
    return [
        [
            Candidate(token, noisy_logprob)
            for noisy_logprob, token in row
            if noisy_logprob > -math.inf
        ]
        for row in ranked.tolist()
    ]
