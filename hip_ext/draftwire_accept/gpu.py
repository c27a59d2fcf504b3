"""The GPU backend, bound through its C interface and launched on torch's current stream."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from draftwire_accept import records
from draftwire_accept.build import library_name
from draftwire_accept.input_batch import SamplingBatch
from draftwire_accept.interface import check_logits
from draftwire_accept.native import NativeBackend, Problem, Records, ranking_of, tables_of
from draftwire_accept.ragged import Floats, Ints

PLATFORM = "hip" if torch.version.hip else "cuda"
LIBRARY = Path(__file__).with_name(library_name(PLATFORM))
# One block of 256 threads combines a row, with a thread for each chunk of 2,048 tokens.
MAX_VOCABULARY = 1 << 19
# The features that any request in the batch uses. The launches of the others are skipped.
_SAMPLING = 1
_TOP_K = 2
_TOP_P = 4
# Where a row's token lies among its int32 fields.
_TOKEN_FIELD = (records.ROW.names or ()).index("token")


def share_torch_runtime() -> None:
    """Makes the HIP runtime that torch loaded global, so that the extension binds to that one."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "libamdhip64" in line:
            ctypes.CDLL(line[line.index("/") :], mode=os.RTLD_NOLOAD | os.RTLD_GLOBAL)
            return
    raise OSError("torch has not loaded libamdhip64")


class GpuBackend(NativeBackend):
    """Runs csrc/accept.hip. Each call makes one copy to the device and one back."""

    def __init__(self, library: Path = LIBRARY, name: str = PLATFORM) -> None:
        self.name = name
        self._library = ctypes.CDLL(str(library))
        pointer = ctypes.c_void_p
        self._library.dw_select.argtypes = (
            ctypes.POINTER(Problem),
            pointer,
            pointer,
            pointer,
            pointer,
        )
        self._library.dw_scratch_bytes.restype = ctypes.c_int64

    def _walk(
        self, logits: torch.Tensor, sampling: SamplingBatch, top_count: int
    ) -> tuple[Ints, Records]:
        walks = len(sampling.requests)
        results = self._select(logits, sampling, None, top_count).cpu().numpy()
        scored = np.frombuffer(results[walks:], records.SCORED)
        return results[:walks], scored.reshape(len(logits), 1 + top_count)

    def _rank(
        self, logits: torch.Tensor, sampling: SamplingBatch, rows: Ints, count: int
    ) -> Records:
        return _read_best(self.rank_on_device(logits, sampling, rows, count))

    def rank_on_device(
        self,
        logits: torch.Tensor,
        sampling: SamplingBatch,
        rows: Ints,
        count: int,
        guesses: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Launches what `rank_batch` does, for `first_choices` and `read_rankings`, and does not wait.

        `guesses` are token ids on the device, which replace those of the batch's trees. A penalty
        counts them only for tokens that the batch has seen on the host.
        """
        check_logits(logits, len(rows), sampling.vocab_size)
        return self._select(logits, sampling, rows, count, guesses).view(len(rows), 1 + count, 2)

    def _select(
        self,
        logits: torch.Tensor,
        sampling: SamplingBatch,
        selection: Ints | None,
        top_count: int,
        guesses: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Launches the kernels, and returns pairs of int32: the endings, and then the scored tokens.

        With a `selection` it only ranks, and there are no endings.
        """
        rows, vocab_size = logits.shape
        if vocab_size > MAX_VOCABULARY:
            raise ValueError(f"the extension takes {MAX_VOCABULARY} tokens, not {vocab_size}")
        problem = Problem.of(logits, sampling, top_count)
        problem.features = _features(sampling.requests)
        uploaded = _upload(tables_of(sampling, selection), problem, logits.device)
        if guesses is not None and len(sampling.entries):
            _replace_guesses(uploaded, sampling, guesses)
        walks = len(sampling.requests) if selection is None else 0
        width = 1 + top_count
        scratch = uploaded.new_empty(self._library.dw_scratch_bytes(rows))
        # The endings and the scored tokens share one tensor, so that one copy brings both back.
        results = uploaded.new_empty((walks + rows * width, 2), dtype=torch.int32)
        stream = torch.cuda.current_stream(logits.device).cuda_stream if logits.is_cuda else None
        endings = results.data_ptr() if walks else None
        tops = results.data_ptr() + walks * results.stride(0) * results.itemsize
        if error := self._library.dw_select(problem, scratch.data_ptr(), endings, tops, stream):
            raise RuntimeError(f"the acceptance kernels did not launch: {self.name} error {error}")
        return results


def first_choices(ranking: torch.Tensor, vocab_size: int) -> torch.Tensor:
    """Returns each row's best token, on the device. A row that has none gets some valid id."""
    return ranking[:, 1, 1].clamp(0, vocab_size - 1)


def read_rankings(rankings: Sequence[torch.Tensor]) -> list[tuple[Ints, Floats]]:
    """Reads several rankings with one copy, and returns each as `rank_batch` does."""
    ends = np.cumsum([len(ranking) for ranking in rankings])
    best = _read_best(torch.cat(tuple(rankings)))
    return [ranking_of(part) for part in np.split(best, ends[:-1])]


def _read_best(ranking: torch.Tensor) -> Records:
    """Returns [rows, count] of `SCORED`. A row's first entry is for its choice, which ranking omits."""
    return ranking.cpu().numpy().view(records.SCORED)[:, 1:, 0]


def _replace_guesses(
    uploaded: torch.Tensor, sampling: SamplingBatch, guesses: torch.Tensor
) -> None:
    """Writes token ids into the uploaded rows, which follow the requests."""
    rows = uploaded[sampling.requests.nbytes :][: sampling.rows.nbytes].view(torch.int32)
    tokens = rows.view(len(sampling.rows), -1)[:, _TOKEN_FIELD]
    indices = torch.from_numpy(np.flatnonzero(sampling.rows["parent"] >= 0))
    if uploaded.is_cuda:
        indices = indices.pin_memory()
    tokens[indices.to(uploaded.device, non_blocking=True)] = guesses


def _features(requests: Records) -> int:
    return (
        _SAMPLING * bool(requests["temperature"].any())
        | _TOP_K * bool(requests["top_k"].any())
        | _TOP_P * bool((requests["top_p"] < 1).any())
    )


def _upload(tables: dict[str, Records], problem: Problem, device: torch.device) -> torch.Tensor:
    """Copies the tables to `device` in one buffer, points `problem` into it, and returns it."""
    size = sum(table.nbytes for table in tables.values())
    # A copy from pageable memory would wait for the forward pass.
    staged = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    np.concatenate([table.view(np.uint8) for table in tables.values()], out=staged.numpy())
    uploaded = staged.to(device, non_blocking=True)
    address = uploaded.data_ptr()
    for field, table in tables.items():
        setattr(problem, field, address)
        address += table.nbytes
    return uploaded
