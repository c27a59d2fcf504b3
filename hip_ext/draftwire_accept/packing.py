"""Packs a batch into the records of csrc/layout.h: one buffer, so one copy to a device."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from draftwire_accept.batch import Outcome, Request

_REQUEST = struct.Struct("=6i3I6f")
_ROW = struct.Struct("=4i")
_ENTRY = np.dtype([("token", "i4"), ("flags", "i4"), ("output_count", "i4"), ("bias", "f4")])
_IN_PROMPT, _STOP, _BANNED = 1, 2, 4
_DATA_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class Problem(ctypes.Structure):
    _fields_ = (
        ("logits", ctypes.c_void_p),
        ("requests", ctypes.c_void_p),
        ("rows", ctypes.c_void_p),
        ("entries", ctypes.c_void_p),
        ("row_stride", ctypes.c_int64),
        ("data_type", ctypes.c_int32),
        ("vocabulary", ctypes.c_int32),
        ("request_count", ctypes.c_int32),
        ("row_count", ctypes.c_int32),
    )


@dataclass(frozen=True)
class Packed:
    problem: Problem
    memory: torch.Tensor  # what `problem` points into


def _entries(request: Request, vocabulary: int) -> bytes:
    settings = request.settings
    too_early = len(request.token_ids) - request.prompt_length < settings.min_tokens
    stop_ids = settings.stop_ids if too_early else ()
    if not (settings.penalised or settings.logit_bias or settings.banned_ids or stop_ids):
        return b""
    history = np.array(request.token_ids if settings.penalised else (), np.int32)
    guesses = request.guesses if settings.penalised else ()
    biased, stops, banned, guessed = (
        np.fromiter(ids, np.int32)
        for ids in (settings.logit_bias, stop_ids, settings.banned_ids, guesses)
    )
    tokens = np.unique(np.concatenate((history, biased, stops, banned, guessed)))
    entries = np.zeros(len(tokens), _ENTRY)
    entries["token"] = tokens
    prompt, output = history[: request.prompt_length], history[request.prompt_length :]
    for ids, flag in ((prompt, _IN_PROMPT), (stops, _STOP), (banned, _BANNED)):
        entries["flags"][tokens.searchsorted(ids)] |= flag
    entries["output_count"] = np.bincount(tokens.searchsorted(output), minlength=len(tokens))
    entries["bias"][tokens.searchsorted(biased)] = list(settings.logit_bias.values())
    return entries[(tokens >= 0) & (tokens < vocabulary)].tobytes()


def _rows(request: Request, index: int, first_row: int) -> bytes:
    positions = [len(request.token_ids)]
    rows = [_ROW.pack(index, -1, -1, positions[0])]
    for guess, parent in zip(request.guesses, request.parents, strict=True):
        if guess < 0 or not -1 <= parent < len(rows) - 1:
            raise ValueError(f"guess {len(rows) - 1} has token {guess} and parent {parent}")
        positions.append(positions[parent + 1] + 1)
        rows.append(_ROW.pack(index, first_row + parent + 1, guess, positions[-1]))
    return b"".join(rows)


def pack(logits: torch.Tensor, requests: Sequence[Request]) -> Packed:
    """Describes `requests` on the device of `logits`."""
    vocabulary = logits.shape[1]
    headers, rows, entries = bytearray(), bytearray(), bytearray()
    for index, request in enumerate(requests):
        settings, own_entries = request.settings, _entries(request, vocabulary)
        first_row = len(rows) // _ROW.size
        headers += _REQUEST.pack(
            first_row,
            request.rows,
            len(entries) // _ENTRY.itemsize,
            len(own_entries) // _ENTRY.itemsize,
            min(request.prompt_length + settings.min_tokens, 2**31 - 1),
            settings.top_k,
            settings.seed & 0xFFFFFFFF,
            settings.seed >> 32,
            settings.choice,
            0.0 if settings.greedy else settings.temperature,
            settings.top_p,
            settings.min_p,
            settings.repetition_penalty,
            settings.frequency_penalty,
            settings.presence_penalty,
        )
        rows += _rows(request, index, first_row)
        entries += own_entries
    memory = torch.frombuffer(headers + rows + entries, dtype=torch.int32).to(logits.device)
    start = memory.data_ptr()
    problem = Problem(
        logits.data_ptr(),
        start,
        start + len(headers),
        start + len(headers) + len(rows),
        logits.stride(0),
        _DATA_TYPES[logits.dtype],
        vocabulary,
        len(requests),
        len(rows) // _ROW.size,
    )
    return Packed(problem, memory)


def unpack(outcomes: torch.Tensor, requests: Sequence[Request]) -> list[Outcome]:
    """Reads [requests, 2]: the last row that each walk reached, and that row's choice."""
    pairs = zip(requests, outcomes.tolist(), strict=True)
    return [request.outcome(row - 1, choice) for request, (row, choice) in pairs]
