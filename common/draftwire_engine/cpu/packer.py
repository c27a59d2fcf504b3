"""Repacks a model's weights one matrix at a time."""

from __future__ import annotations

import logging

import torch
from torch import nn

from draftwire_engine.cpu.library import Kernels
from draftwire_engine.cpu.matrix import Matrix
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.memory import Arena, MappedFiles

logger = logging.getLogger(__name__)

_RELEASE_EVERY = 256 << 20


class Packer:
    """Releases the checkpoint's pages as it goes, so that memory peaks near one copy of the weights."""

    def __init__(self, kernels: Kernels, checkpoint: Checkpoint, quantise: bool) -> None:
        self.kernels = kernels
        self._name, self._quantise = checkpoint.name, quantise
        self._arena, self._source = Arena(), MappedFiles(checkpoint.weight_files)
        self._total = sum(path.stat().st_size for path in checkpoint.weight_files)
        self._done, self._next_release = 0, 0

    def matrix(
        self, weight: torch.Tensor, bias: torch.Tensor | None = None, *, gated: bool = False
    ) -> Matrix:
        if self._done >= self._next_release:
            self._source.release()
            self._next_release = self._done + _RELEASE_EVERY
            percent = min(100, 100 * self._done // self._total)
            logger.info("Packing %s for %s: %d%%", self._name, self.kernels.name, percent)
        self._done += weight.nbytes
        return Matrix(self.kernels, self._arena, weight, bias, gated=gated, quantise=self._quantise)

    def linears(self, *layers: nn.Linear, gated: bool = False) -> Matrix:
        """Layers that read the same input, as one matrix."""
        if len(layers) == 1:
            return self.matrix(layers[0].weight, layers[0].bias)
        weight = torch.cat([layer.weight for layer in layers])
        bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        return self.matrix(weight, bias, gated=gated)
