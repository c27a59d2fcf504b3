"""The GPU backend, bound through its C interface and launched on torch's current stream."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from draftwire_accept import packing
from draftwire_accept.batch import AcceptRequest, Candidate, Logprobs, Outcome
from draftwire_accept.build import library_name

PLATFORM = "hip" if torch.version.hip else "cuda"
LIBRARY = Path(__file__).with_name(library_name(PLATFORM))
# One block of 256 threads combines a row, with a thread for each chunk of 2,048 tokens.
MAX_VOCABULARY = 1 << 19


def share_torch_runtime() -> None:
    """Makes the HIP runtime that torch loaded global, so that the extension binds to that one."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "libamdhip64" in line:
            ctypes.CDLL(line[line.index("/") :], mode=os.RTLD_NOLOAD | os.RTLD_GLOBAL)
            return
    raise OSError("torch has not loaded libamdhip64")


class GpuBackend:
    """Runs csrc/accept.hip. Each call makes one copy to the device and one back."""

    def __init__(self, library: Path = LIBRARY, name: str = PLATFORM) -> None:
        self.name = name
        self._library = ctypes.CDLL(str(library))
        pointer = ctypes.c_void_p
        self._library.dw_select.argtypes = (
            ctypes.POINTER(packing.Problem),
            pointer,
            pointer,
            pointer,
            pointer,
        )
        self._library.dw_scratch_bytes.restype = ctypes.c_int64

    def _select(
        self, logits: torch.Tensor, problem: packing.Problem, walks: int
    ) -> tuple[Any, Any]:
        """Launches the kernels, and reads their results back. With no `walks`, it only ranks.

        Returns each walk's ending as [walks, 2], and scored tokens as [rows, 1 + top_count]: first
        the token that the row chose, and then its best tokens.
        """
        if logits.shape[1] > MAX_VOCABULARY:
            raise ValueError(f"the extension takes {MAX_VOCABULARY} tokens, not {logits.shape[1]}")
        rows = len(logits)
        width = 1 + problem.top_count
        scratch = logits.new_empty(self._library.dw_scratch_bytes(rows), dtype=torch.uint8)
        # The endings and the scored tokens share one tensor, so that one copy brings both back.
        results = logits.new_empty((walks + rows * width, 2), dtype=torch.int32)
        stream = torch.cuda.current_stream(logits.device).cuda_stream if logits.is_cuda else None
        endings = results.data_ptr() if walks else None
        tops = results.data_ptr() + walks * results.stride(0) * results.itemsize
        if error := self._library.dw_select(problem, scratch.data_ptr(), endings, tops, stream):
            raise RuntimeError(f"the acceptance kernels did not launch: {self.name} error {error}")
        on_host = results.cpu().numpy()
        return on_host[:walks], np.frombuffer(on_host[walks:], packing.SCORED).reshape(rows, width)

    def accept(self, logits: torch.Tensor, requests: Sequence[AcceptRequest]) -> list[Outcome]:
        packed = packing.pack(logits, requests)
        endings, tops = self._select(logits, packed.problem, len(requests))
        outcomes = packing.outcomes(requests, endings)
        first_row = 0
        for index, (request, outcome) in enumerate(zip(requests, outcomes, strict=True)):
            if request.params.top_logprobs is not None:
                count = min(request.params.top_logprobs, logits.shape[1])
                logprobs = [
                    Logprobs(chosen_logprob, [(token, logprob) for logprob, token in best[:count]])
                    for (chosen_logprob, _), *best in tops[first_row:][outcome.rows].tolist()
                ]
                outcomes[index] = outcome._replace(logprobs=logprobs)
            first_row += request.rows
        return outcomes

    def rank(
        self,
        logits: torch.Tensor,
        requests: Sequence[AcceptRequest],
        nodes: Sequence[Sequence[int]],
        count: int,
    ) -> list[list[Candidate]]:
        packed = packing.pack(logits, requests, nodes, count)
        _, tops = self._select(logits, packed.problem, 0)
        return packing.candidates(tops[:, 1:])
