"""The native CPU backend."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_int, c_void_p
from pathlib import Path

import numpy as np
import torch

from draftwire_accept.batch import Candidate, Outcome, Request, check_rows
from draftwire_accept.packing import Problem, pack, unpack

LIBRARY = Path(__file__).with_name("libaccept_cpu.so")
_SCORED = np.dtype([("fitness", "f4"), ("token", "i4")])


class CpuBackend:
    name = "cpu"

    def __init__(self) -> None:
        self._library = ctypes.CDLL(str(LIBRARY))
        problem = ctypes.POINTER(Problem)
        self._library.dw_accept.argtypes = (problem, c_void_p, c_int)
        self._library.dw_rank.argtypes = (problem, c_void_p, c_int, c_void_p, c_int, c_int)

    def accept(self, logits: torch.Tensor, requests: Sequence[Request]) -> list[Outcome]:
        check_rows(logits, sum(request.rows for request in requests))
        packed = pack(logits, requests)
        outcomes = torch.empty(len(requests), 2, dtype=torch.int32)
        self._library.dw_accept(packed.problem, outcomes.data_ptr(), torch.get_num_threads())
        return unpack(outcomes, requests)

    def rank(
        self,
        logits: torch.Tensor,
        requests: Sequence[Request],
        nodes: Sequence[Sequence[int]],
        count: int,
    ) -> list[list[Candidate]]:
        rows: list[int] = []
        first_row = 0
        for request, own in zip(requests, nodes, strict=True):
            rows += (first_row + node + 1 for node in own)
            first_row += request.rows
        check_rows(logits, len(rows))
        packed = pack(logits, requests)
        wanted, ranked = np.array(rows, np.int32), np.empty((len(rows), count), _SCORED)
        self._library.dw_rank(
            packed.problem,
            wanted.ctypes.data,
            len(rows),
            ranked.ctypes.data,
            count,
            torch.get_num_threads(),
        )
        return [
            [Candidate(token, fitness) for fitness, token in row if fitness > -math.inf]
            for row in ranked.tolist()
        ]
