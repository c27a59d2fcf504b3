"""The HIP backend, bound through its C interface and launched on torch's current stream."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from draftwire_accept.batch import Outcome, Request, check_rows
from draftwire_accept.packing import Problem, pack, unpack
from draftwire_accept.reference import ReferenceBackend

LIBRARY = Path(__file__).with_name("libaccept_hip.so")


def share_torch_runtime() -> None:
    """Makes the HIP runtime that torch loaded global, so that the extension binds to that one."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "libamdhip64" in line:
            ctypes.CDLL(line[line.index("/") :], mode=os.RTLD_NOLOAD | os.RTLD_GLOBAL)
            return
    raise OSError("torch has not loaded libamdhip64")


class HipBackend(ReferenceBackend):
    """Accepts with the kernel. Ranking, which only drafts use, stays on torch."""

    name = "hip"

    def __init__(self, library: Path = LIBRARY) -> None:
        self._launch = ctypes.CDLL(str(library)).dw_accept
        self._launch.argtypes = (ctypes.POINTER(Problem), *[ctypes.c_void_p] * 4)

    def accept(self, logits: torch.Tensor, requests: Sequence[Request]) -> list[Outcome]:
        check_rows(logits, sum(request.rows for request in requests))
        packed = pack(logits, requests)
        workspace = logits.new_empty(logits.shape, dtype=torch.float32)
        choices = logits.new_empty(len(logits), dtype=torch.int32)
        outcomes = logits.new_empty((len(requests), 2), dtype=torch.int32)
        stream = torch.cuda.current_stream(logits.device).cuda_stream if logits.is_cuda else None
        error = self._launch(
            packed.problem, workspace.data_ptr(), choices.data_ptr(), outcomes.data_ptr(), stream
        )
        if error:
            raise RuntimeError(f"the acceptance kernel did not launch: hipError_t {error}")
        return unpack(outcomes, requests)
