"""Repacks a model's weights for the CPU kernels, one matrix at a time."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from functools import reduce
from pathlib import Path

import torch
from torch import nn

from draftwire_engine.cpu.library import Kernels
from draftwire_engine.cpu.matrix import Matrix, Weights
from draftwire_engine.memory import Arena, MappedFiles, huge_pages

logger = logging.getLogger(__name__)

# The bytes that are packed between releases, and so the most that is held twice.
_RELEASE_EVERY = 256 << 20
# The least time between two lines of progress.
_LOG_SECONDS = 2.0


class Packer:
    """Turns weights into `Matrix` objects, and logs its progress.

    It releases the checkpoint's pages as it goes, so memory peaks near one copy of the weights.
    """

    def __init__(
        self, kernels: Kernels, name: str, weight_files: Sequence[Path], *, quantise: bool
    ) -> None:
        self.kernels = kernels
        self._name = name
        self._quantise = quantise
        self._arena = Arena()
        self._source = MappedFiles(weight_files)
        self._total_bytes = sum(path.stat().st_size for path in weight_files)
        self._packed_bytes = 0
        self._next_release = 0
        self._next_log = 0.0
        self._scratch = torch.empty(0, dtype=torch.uint8)

    def pack(
        self, weight: Weights, bias: torch.Tensor | None = None, *, gated: bool = False
    ) -> Matrix:
        if self._packed_bytes >= self._next_release:
            self._source.release()
            self._next_release = self._packed_bytes + _RELEASE_EVERY
            self._log_progress()
        parts = weight if isinstance(weight, tuple) else (weight,)
        self._packed_bytes += sum(part.nbytes for part in parts)
        return Matrix(self.kernels, self._arena, weight, bias, gated=gated, quantise=self._quantise)

    def _log_progress(self) -> None:
        if time.monotonic() >= self._next_log:
            self._next_log = time.monotonic() + _LOG_SECONDS
            percent = min(100, 100 * self._packed_bytes // self._total_bytes)
            logger.info("Packing %s for %s: %d%%", self._name, self.kernels.name, percent)

    def pack_linears(self, *layers: nn.Linear, gated: bool = False) -> Matrix:
        """Packs layers that read the same input as one matrix, with their outputs side by side."""
        if len(layers) == 1:
            return self.pack(layers[0].weight, layers[0].bias)
        weights = [layer.weight for layer in layers]
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        if gated and weights[0].dtype == weights[1].dtype:
            # A panel takes from the two separately, so they need not be joined.
            return self.pack((weights[0], weights[1]), bias, gated=True)
        return self.pack(self._joined(weights), bias, gated=gated)

    def _joined(self, weights: list[torch.Tensor]) -> torch.Tensor:
        """Concatenates weights in a buffer that is reused, since fresh pages cost more than packing."""
        dtype = reduce(torch.promote_types, (weight.dtype for weight in weights))
        size = sum(weight.numel() for weight in weights) * dtype.itemsize
        if size > len(self._scratch):
            self._scratch = huge_pages(size)
        joined = self._scratch[:size].view(dtype).view(-1, weights[0].shape[1])
        return torch.cat([weight.detach() for weight in weights], out=joined)
