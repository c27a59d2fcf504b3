"""A weight matrix in the layout of csrc/matmul.cpp, the product for batches of few rows."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from draftwire_engine.cpu.library import Kernels, MatrixLayout
from draftwire_engine.memory import Arena

# These two mirror Format and kInputGroup in csrc/kernels.h.
_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}
_INPUT_GROUP = 32

Weights = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
"""[outputs, inputs]. A gated matrix has the gate's outputs and then the up projection's, or a pair."""


def _pad(tensor: torch.Tensor, dim: int, multiple: int) -> torch.Tensor:
    """Pads dimension `dim` with zeros, up to a multiple of `multiple`."""
    missing = -tensor.shape[dim] % multiple
    return F.pad(tensor, (0, 0) * (tensor.ndim - 1 - dim) + (0, missing)) if missing else tensor


def _projections(outputs: Weights, gated: bool) -> tuple[torch.Tensor, ...]:
    """Returns the gate projection and the up projection of a gated matrix, or else the one projection."""
    if isinstance(outputs, tuple):
        return outputs
    return outputs.chunk(2) if gated else (outputs,)


def _halves_of_panels(projections: Sequence[torch.Tensor], lanes: int) -> list[torch.Tensor]:
    """Regroups [outputs, ...] as two views of [panels, lanes, ...]: the two vectors of each panel.

    With two projections, a panel gets a vector of each.
    """
    if len(projections) == 2:
        return [_pad(half, 0, lanes).unflatten(0, (-1, lanes)) for half in projections]
    return list(torch.unflatten(_pad(projections[0], 0, 2 * lanes), 0, (-1, 2, lanes)).unbind(1))


def _interleave(arena: Arena, halves: list[torch.Tensor]) -> torch.Tensor:
    """Copies two halves of [panels, lanes, inputs] into the order in which the kernel reads them."""
    num_panels, lanes, inputs = halves[0].shape
    panels = arena.zeros(2 * halves[0].numel(), halves[0].dtype)
    if panels.dtype == torch.bfloat16:
        # A lane holds two weights, which are widened by a shift and a mask.
        places = panels.view(num_panels, inputs, lanes, 2).unbind(3)
    else:
        places = panels.view(num_panels, inputs, 2, lanes).unbind(2)
    # torch makes these two transpositions five times as fast as one permutation of the whole.
    for place, half in zip(places, halves, strict=True):
        place.copy_(half.transpose(1, 2))
    return panels


def _quantise(half: torch.Tensor, offset: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns 8-bit weights, with four consecutive inputs in each int32, and each output's scale."""
    scales = half.abs().amax(-1).float().clamp(min=1e-20) / 127
    levels = (half / scales[..., None]).round_().to(torch.int8).contiguous()
    # This adds the offset, modulo 256.
    levels ^= -offset
    return levels.view(torch.int32), scales


class Matrix:
    """Computes y = x @ weight.T + bias, in float32. With `gated`, y = silu(first half) * second half.

    A panel holds two vectors' worth of outputs, input by input, so the kernel reads it in one sweep.
    """

    def __init__(
        self,
        kernels: Kernels,
        arena: Arena,
        weight: Weights,
        bias: torch.Tensor | None = None,
        *,
        gated: bool = False,
        quantise: bool = False,
    ) -> None:
        self._multiply = kernels.multiply
        projections = _projections(weight, gated)
        self.outputs, self.inputs = projections[0].shape
        padded = [_pad(projection, 1, _INPUT_GROUP) for projection in projections]
        halves = _halves_of_panels(padded, kernels.lanes)
        self._bias = None
        if bias is not None:
            biases = _projections(bias.float(), gated)
            self._bias = torch.stack(_halves_of_panels(biases, kernels.lanes), dim=1)
        self._scales = None
        if quantise:
            quantised = [_quantise(half, kernels.int8_offset) for half in halves]
            halves = [levels for levels, _ in quantised]
            self._scales = torch.stack([scales for _, scales in quantised], dim=1)
        self._panels = _interleave(arena, halves)
        self.layout = MatrixLayout(
            self._panels.data_ptr(),
            None if self._scales is None else self._scales.data_ptr(),
            None if self._bias is None else self._bias.data_ptr(),
            _FORMATS[torch.int8 if quantise else projections[0].dtype],
            self.inputs,
            self.outputs,
            gated,
        )

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        *leading, inputs = x.shape
        if inputs != self.inputs or x.dtype != torch.float32:
            raise ValueError(
                f"expected float32 rows of {self.inputs}, got {x.dtype} rows of {inputs}"
            )
        x = x.contiguous()
        y = x.new_empty((*leading, self.outputs))
        rows = x.numel() // inputs
        self._multiply(self.layout, x.data_ptr(), rows, y.data_ptr(), torch.get_num_threads())
        return y
