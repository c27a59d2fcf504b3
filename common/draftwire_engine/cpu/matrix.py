"""A weight matrix in the layout of csrc/matmul.cpp, the product for batches of few rows."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from draftwire_engine.cpu.library import Kernels, MatrixLayout
from draftwire_engine.memory import Arena

# These two mirror Format and kInputGroup in csrc/kernels.h.
_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}
_INPUT_GROUP = 32


def _pad(tensor: torch.Tensor, dim: int, multiple: int) -> torch.Tensor:
    """Pads dimension `dim` with zeros, up to a multiple of `multiple`."""
    missing = -tensor.shape[dim] % multiple
    return F.pad(tensor, (0, 0) * (tensor.ndim - 1 - dim) + (0, missing)) if missing else tensor


def _in_panels(outputs: torch.Tensor, lanes: int, gated: bool) -> torch.Tensor:
    """Regroups [outputs, ...] as [panels, 2, lanes, ...].

    Gated outputs hold the gate projection and then the up projection. A panel gets a vector of each.
    """
    if gated:
        halves = [_pad(half, 0, lanes).unflatten(0, (-1, lanes)) for half in outputs.chunk(2)]
        return torch.stack(halves, dim=1)
    return torch.unflatten(_pad(outputs, 0, 2 * lanes), 0, (-1, 2, lanes))


class Matrix:
    """Computes y = x @ weight.T + bias, in float32. With `gated`, y = silu(first half) * second half.

    A panel holds two vectors' worth of outputs, input by input, so the kernel reads it in one sweep.
    """

    def __init__(
        self,
        kernels: Kernels,
        arena: Arena,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        gated: bool = False,
        quantise: bool = False,
    ) -> None:
        self._multiply = kernels.multiply
        self.outputs = len(weight) // 2 if gated else len(weight)
        self.inputs = weight.shape[1]
        # [panels, 2, lanes, inputs]
        panels = _in_panels(_pad(weight, 1, _INPUT_GROUP), kernels.lanes, gated)
        self._bias = None if bias is None else _in_panels(bias.float(), kernels.lanes, gated)
        self._scales = None
        if quantise:
            self._scales = panels.abs().amax(-1).float().clamp(min=1e-20) / 127
            levels = (panels / self._scales[..., None]).round_().to(torch.int8)
            # This adds the offset, modulo 256.
            levels ^= -kernels.int8_offset
            # [panels, inputs / 4, 2, lanes, 4]: a 32-bit lane holds four consecutive inputs.
            ordered = levels.unflatten(3, (-1, 4)).permute(0, 3, 1, 2, 4)
        elif weight.dtype == torch.bfloat16:
            # [panels, inputs, lanes, 2]: a lane holds two weights, widened by a shift and a mask.
            ordered = panels.permute(0, 3, 2, 1)
        else:
            # [panels, inputs, 2, lanes]
            ordered = panels.permute(0, 3, 1, 2)
        self._panels = (
            arena.zeros(ordered.numel(), ordered.dtype).view(ordered.shape).copy_(ordered)
        )
        self.layout = MatrixLayout(
            self._panels.data_ptr(),
            None if self._scales is None else self._scales.data_ptr(),
            None if self._bias is None else self._bias.data_ptr(),
            _FORMATS[ordered.dtype],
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
