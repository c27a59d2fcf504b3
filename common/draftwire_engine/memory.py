"""Host memory for weights and the KV cache."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch

_CACHE_LINE = 64
# An arena maps this much at a time. Pages that are never touched cost nothing.
_CHUNK_BYTES = 256 << 20


def huge_pages(size: int) -> torch.Tensor:
    """Returns zeroed bytes that take no memory until touched, on huge pages for fewer TLB misses."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # The system has no huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


class Arena:
    """Allocates tensors end to end, so that small ones share huge pages too."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        size = count * dtype.itemsize
        if size > len(self._free):
            self._free = huge_pages(max(size, _CHUNK_BYTES))
        taken = self._free[:size]
        self._free = self._free[size + -size % _CACHE_LINE :]
        return taken.view(dtype)


class MappedFiles:
    """The checkpoint files that transformers has mapped. Pages once read count as resident memory."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._names = tuple(f" {path.resolve()}" for path in files)
        self._madvise = ctypes.CDLL(None).madvise
        self._madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

    def release(self) -> None:
        """Drops the files' resident pages. A page that is touched later is read again."""
        with suppress(OSError):  # The system has no /proc.
            for line in Path("/proc/self/maps").read_text().splitlines():
                if line.endswith(self._names):
                    start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
                    self._madvise(start, end - start, mmap.MADV_DONTNEED)
