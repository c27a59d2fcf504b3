"""The native CPU backend."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from draftwire_accept import packing
from draftwire_accept.batch import AcceptRequest, Candidate, Outcome
from draftwire_accept.reference import with_logprobs

LIBRARY = Path(__file__).with_name("libaccept_cpu.so")


class CpuBackend:
    """Runs csrc/accept_cpu.cpp, which never reads the rows behind a rejected guess."""

    name = "cpu"

    def __init__(self) -> None:
        self._library = ctypes.CDLL(str(LIBRARY))
        for function in (self._library.dw_accept, self._library.dw_rank):
            function.argtypes = (ctypes.POINTER(packing.Problem), ctypes.c_void_p, ctypes.c_int)

    def accept(self, logits: torch.Tensor, requests: Sequence[AcceptRequest]) -> list[Outcome]:
        packed = packing.pack(logits, requests)
        endings = np.empty((len(requests), 2), np.int32)
        self._library.dw_accept(packed.problem, endings.ctypes.data, torch.get_num_threads())
        return with_logprobs(logits, requests, packing.outcomes(requests, endings))

    def rank(
        self,
        logits: torch.Tensor,
        requests: Sequence[AcceptRequest],
        nodes: Sequence[Sequence[int]],
        count: int,
    ) -> list[list[Candidate]]:
        packed = packing.pack(logits, requests, nodes, count)
        ranked = np.empty((len(logits), count), packing.SCORED)
        self._library.dw_rank(packed.problem, ranked.ctypes.data, torch.get_num_threads())
        return packing.candidates(ranked)
