"""The weights of a linear layer in any stored format, and their product in torch.

These products are the reference for the GPU's kernels, and what runs if those fail their check.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

# The code that stands for zero in a symmetric int4 weight.
INT4_ZERO = 8
# The least magnitude that FP8 inputs are scaled by, so that a row of zeros stays finite.
MIN_MAGNITUDE = 1e-12
# The values of MXFP4's codes 0 to 7. The fourth bit is the sign.
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MX_EXPONENT_BIAS = 127


class Format(enum.Enum):
    """How a weight's values are stored."""

    PLAIN = "plain"
    # Its inputs are rounded to FP8 too, with a scale for each row and group.
    FP8 = "FP8"
    # Two codes in a byte, the first in the low half. A value is (code - zero point) * scale.
    INT4 = "int4"
    # Packed like int4. A code is a 4-bit float, and a scale is a biased exponent of two.
    MXFP4 = "MXFP4"


def local(tensor: Any) -> Any:
    """Returns this rank's shard of a tensor-parallel tensor, and anything else as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def _attribute_names(name: str) -> tuple[str, ...]:
    """Returns what a module calls the fields of its weight `name`, in the order of `Weight`."""
    bias = "bias" if name == "weight" else f"{name}_bias"
    return name, bias, f"{name}_scale", f"{name}_zero_point"


@dataclass(frozen=True)
class Weight:
    """The matrix and bias of a linear layer. Those of a mixture have a first dimension of experts.

    One scale serves a block of `block_rows` outputs and `group_size` inputs.
    """

    values: torch.Tensor  # [outputs, inputs], or [outputs, inputs / 2] in 4 bits
    bias: torch.Tensor | None = None  # [outputs]
    scales: torch.Tensor | None = None  # [outputs / block_rows, inputs / group_size]
    zero_points: torch.Tensor | None = None  # like `scales`, for an asymmetric int4 weight

    @classmethod
    def of(cls, module: nn.Module, name: str = "weight") -> Weight:
        """Returns views of this rank's share of the module's weight `name`."""
        values, bias, scales, zero_points = (
            local(getattr(module, attribute, None)) for attribute in _attribute_names(name)
        )
        if scales is None and getattr(module, "is_transposed", False):
            values = values.mT
        return cls(values, bias, scales, zero_points)

    def assign_to(self, module: nn.Module, name: str = "weight") -> None:
        """Makes these tensors the module's weight `name`, which frees those that it had."""
        values_name, bias_name, scales_name, zero_points_name = _attribute_names(name)
        values = self.values
        if self.scales is None and getattr(module, "is_transposed", False):
            values = values.mT
        setattr(module, values_name, nn.Parameter(values, requires_grad=False))
        if self.bias is not None:
            setattr(module, bias_name, nn.Parameter(self.bias, requires_grad=False))
        module.register_buffer(scales_name, self.scales)
        module.register_buffer(zero_points_name, self.zero_points)

    @property
    def format(self) -> Format:
        if self.scales is None:
            return Format.PLAIN
        if self.values.is_floating_point():
            return Format.FP8
        return Format.INT4 if self.scales.is_floating_point() else Format.MXFP4

    @property
    def outputs(self) -> int:
        return self.values.shape[-2]

    @property
    def inputs(self) -> int:
        return self.values.shape[-1] * (1 if self.values.is_floating_point() else 2)

    @property
    def block_rows(self) -> int:
        return 1 if self.scales is None else self.outputs // self.scales.shape[-2]

    @property
    def group_size(self) -> int:
        return self.inputs if self.scales is None else self.inputs // self.scales.shape[-1]

    @property
    def has_library_product(self) -> bool:
        """Whether the BLAS library multiplies by these values as they are stored."""
        by_channel = self.format is Format.FP8 and self.group_size == self.inputs
        return self.format is Format.PLAIN or by_channel

    @property
    def kind(self) -> tuple[object, ...]:
        """What weights must have in common to be the rows of one matrix."""
        optional = (self.bias is None, self.zero_points is None)
        return self.format, self.values.dtype, self.inputs, self.group_size, optional

    def _tensors(self) -> tuple[torch.Tensor | None, ...]:
        return self.values, self.bias, self.scales, self.zero_points

    def _indexed(self, index: int | slice, block_index: int | slice) -> Weight:
        return Weight(
            self.values[index],
            None if self.bias is None else self.bias[index],
            None if self.scales is None else self.scales[block_index],
            None if self.zero_points is None else self.zero_points[block_index],
        )

    def expert(self, index: int) -> Weight:
        return self._indexed(index, index)

    def rows(self, start: int, stop: int) -> Weight:
        """Returns a view of some outputs, which must be whole blocks."""
        blocks = slice(start // self.block_rows, stop // self.block_rows)
        return self._indexed(slice(start, stop), blocks)

    @classmethod
    def concatenate(cls, weights: Sequence[Weight]) -> Weight:
        """Returns one matrix with the outputs of all `weights`, in order."""
        if len({weight.kind for weight in weights}) > 1:
            raise ValueError("layers that read the same input are stored in different formats")
        block_rows = math.gcd(*(weight.block_rows for weight in weights))
        tensors = [weight._with_block_rows(block_rows)._tensors() for weight in weights]
        joined: list[Any] = [
            None if parts[0] is None else torch.cat(parts) for parts in zip(*tensors, strict=True)
        ]
        return cls(*joined)

    def _with_block_rows(self, block_rows: int) -> Weight:
        if self.scales is None or block_rows == self.block_rows:
            return self
        scales = self.scales.repeat_interleave(self.block_rows // block_rows, dim=-2)
        return Weight(self.values, self.bias, scales)

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        """Returns the values that the weight stands for, as [outputs, inputs]."""
        if self.scales is None:
            return self.values.to(dtype)
        scales = self.scales.float()
        if self.format is Format.FP8:
            values = self.values.float()
            scales = scales.repeat_interleave(self.block_rows, dim=-2)
        else:
            values = torch.stack((self.values & 15, self.values >> 4), dim=-1).flatten(-2)
        groups = values.unflatten(-1, (-1, self.group_size))  # [outputs, groups, group_size]
        if self.format is Format.INT4:
            zero = INT4_ZERO if self.zero_points is None else self.zero_points[..., None]
            groups = groups.float() - zero
        elif self.format is Format.MXFP4:
            magnitudes = scales.new_tensor(_FP4_MAGNITUDES)
            groups = torch.cat((magnitudes, -magnitudes))[groups.int()]
            scales = torch.exp2(scales - _MX_EXPONENT_BIAS)
        scaled: torch.Tensor = groups * scales[..., None]
        return scaled.flatten(-2).to(dtype)


class Inputs(NamedTuple):
    """Activations in the form that a weight multiplies: rounded to FP8 if it is FP8."""

    values: torch.Tensor  # [rows, inputs]
    scales: torch.Tensor | None  # [rows, inputs / group_size]
    # The type of the activations, which the product has too.
    dtype: torch.dtype

    def dequantize(self) -> torch.Tensor:
        """Returns the values that these stand for, in float32."""
        if self.scales is None:
            return self.values.float()
        groups: torch.Tensor = self.values.float().unflatten(1, (self.scales.shape[1], -1))
        return (groups * self.scales[..., None]).flatten(1)


def inputs_for(weight: Weight, hidden: torch.Tensor) -> Inputs:
    """Prepares `hidden`, [rows, inputs], to be multiplied by `weight`."""
    if weight.format is not Format.FP8:
        return Inputs(hidden, None, hidden.dtype)
    groups = hidden.float().unflatten(1, (-1, weight.group_size))
    scales = groups.abs().amax(-1).clamp(min=MIN_MAGNITUDE) / torch.finfo(weight.values.dtype).max
    values = (groups / scales[..., None]).flatten(1).to(weight.values.dtype)
    return Inputs(values, scales, hidden.dtype)


def multiply(inputs: Inputs, weight: Weight) -> torch.Tensor:
    """Returns [rows, outputs]. A weight with no library product is widened for this call only."""
    if inputs.scales is None:
        return F.linear(inputs.values, weight.dequantize(inputs.dtype), weight.bias)
    assert weight.scales is not None
    if weight.has_library_product:
        scales = (inputs.scales, weight.scales.view(1, -1))
        return torch._scaled_mm(
            inputs.values, weight.values.T, *scales, weight.bias, out_dtype=inputs.dtype
        )
    bias = None if weight.bias is None else weight.bias.float()
    return F.linear(inputs.dequantize(), weight.dequantize(torch.float32), bias).to(inputs.dtype)


def linear(hidden: torch.Tensor, weight: Weight) -> torch.Tensor:
    """Applies a linear layer to [rows, inputs]."""
    return multiply(inputs_for(weight, hidden), weight)
