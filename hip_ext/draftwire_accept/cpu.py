"""The native CPU backend."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from draftwire_accept import records
from draftwire_accept.input_batch import SamplingBatch
from draftwire_accept.native import NativeBackend, Problem, Records, tables_of
from draftwire_accept.ragged import Ints

LIBRARY = Path(__file__).with_name("libaccept_cpu.so")


class CpuBackend(NativeBackend):
    """Runs csrc/accept_cpu.cpp, which never reads the rows behind a rejected guess."""

    name = "cpu"

    def __init__(self) -> None:
        self._library = ctypes.CDLL(str(LIBRARY))
        for function in (self._library.dw_accept, self._library.dw_rank):
            function.argtypes = (ctypes.POINTER(Problem), ctypes.c_void_p, ctypes.c_int)

    def _walk(
        self, logits: torch.Tensor, sampling: SamplingBatch, top_count: int
    ) -> tuple[Ints, Records]:
        endings = np.empty((len(sampling.requests), 2), np.int32)
        problem = Problem.of(logits, sampling, top_count)
        _call(self._library.dw_accept, problem, tables_of(sampling, None), endings)
        scored = np.empty((len(sampling.rows), 1 + top_count), records.SCORED)
        if top_count >= 0:
            _score_paths(logits, sampling, endings, scored)
        return endings, scored

    def _rank(
        self, logits: torch.Tensor, sampling: SamplingBatch, rows: Ints, count: int
    ) -> Records:
        scored = np.empty((len(rows), count), records.SCORED)
        problem = Problem.of(logits, sampling, count)
        _call(self._library.dw_rank, problem, tables_of(sampling, rows), scored)
        return scored


def _call(
    function: Callable[..., object], problem: Problem, tables: dict[str, Records], output: Records
) -> None:
    for field, table in tables.items():
        setattr(problem, field, table.ctypes.data)
    function(problem, output.ctypes.data, torch.get_num_threads())


def _score_paths(
    logits: torch.Tensor, sampling: SamplingBatch, endings: Ints, scored: Records
) -> None:
    """Fills in `scored` for the rows on the paths of the requests that want logprobs."""
    wanted = sampling.logprob_widths.nonzero()[0]
    choices = np.full(len(sampling.rows), -1)
    reached = sampling.first_rows[wanted] + endings[wanted, 0]
    choices[reached] = endings[wanted, 1]
    while len(reached := reached[sampling.rows["parent"][reached] >= 0]):
        parents = sampling.rows["parent"][reached]
        choices[parents] = sampling.rows["token"][reached]
        reached = parents
    rows = (choices >= 0).nonzero()[0]
    logprobs = logits.index_select(0, torch.from_numpy(rows)).log_softmax(-1, dtype=torch.float32)
    values, token_ids = logprobs.topk(scored.shape[1] - 1)
    scored["token"][rows, 0] = choices[rows]
    scored["score"][rows, 0] = logprobs.numpy()[np.arange(len(rows)), choices[rows]]
    scored["token"][rows, 1:] = token_ids.numpy()
    scored["score"][rows, 1:] = values.numpy()
