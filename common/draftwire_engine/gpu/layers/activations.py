"""The kernels between a layer's products: the norm with its residual add, and the gate of an MLP.

Each writes its result as the next product reads it, so rounding to FP8 takes no launch of its own.
A program sees one row, and no launch parameter depends on the batch.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from draftwire_engine.quantization.weight import MIN_MAGNITUDE, Format, Inputs, Weight

_MIN_MAGNITUDE = tl.constexpr(MIN_MAGNITUDE)
# Where a row can be split, a program takes this many columns, so that one row uses several units.
_COLUMNS_PER_PROGRAM = 1024
# A warp gets at least this many columns, and a program at most 1,024 threads on any GPU.
_COLUMNS_PER_WARP = 512
_MAX_WARPS = 16


@triton.jit
def _store_inputs(
    values: tl.tensor,
    output: tl.tensor,
    scales: tl.tensor,
    size: tl.constexpr,
    width: tl.constexpr,
    group_width: tl.constexpr,
    largest: tl.constexpr,
) -> None:
    """Stores this program's `width` columns of a row. With `scales`, it first rounds them to FP8."""
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * width
    if scales is not None:
        groups = tl.reshape(values.to(tl.float32), (width // group_width, group_width))
        scale = tl.maximum(tl.max(tl.abs(groups), 1), _MIN_MAGNITUDE) / largest
        group = first // group_width + tl.arange(0, width // group_width)
        groups_per_row = (size + group_width - 1) // group_width
        tl.store(scales + row * groups_per_row + group, scale, group < groups_per_row)
        values = tl.reshape(groups / scale[:, None], (width,))
    column = first + tl.arange(0, width)
    tl.store(output + row * size + column, values.to(output.dtype.element_ty), column < size)


@triton.jit
def _quantize(
    hidden: tl.tensor,
    output: tl.tensor,
    scales: tl.tensor,
    size: tl.constexpr,
    width: tl.constexpr,
    group_width: tl.constexpr,
    largest: tl.constexpr,
) -> None:
    column = tl.program_id(1) * width + tl.arange(0, width)
    values = tl.load(hidden + tl.program_id(0).to(tl.int64) * size + column, column < size, 0.0)
    _store_inputs(values, output, scales, size, width, group_width, largest)


@triton.jit
def _add_and_norm(
    residual: tl.tensor,
    update: tl.tensor,
    new_residual: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    output: tl.tensor,
    scales: tl.tensor,
    size: tl.constexpr,
    width: tl.constexpr,
    group_width: tl.constexpr,
    largest: tl.constexpr,
) -> None:
    column = tl.arange(0, width)
    present = column < size
    index = tl.program_id(0).to(tl.int64) * size + column
    dtype = residual.dtype.element_ty
    hidden = tl.load(residual + index, present, 0.0).to(tl.float32)
    if update is not None:
        total = (hidden + tl.load(update + index, present, 0.0).to(tl.float32)).to(dtype)
        tl.store(new_residual + index, total, present)
        hidden = total.to(tl.float32)
    hidden *= tl.rsqrt(tl.sum(hidden * hidden, 0) / size + epsilon)
    hidden *= tl.load(weight + column, present, 0.0).to(tl.float32)
    _store_inputs(hidden.to(dtype), output, scales, size, width, group_width, largest)


@triton.jit
def _gate(
    gate_up: tl.tensor,
    alpha: tl.constexpr,
    limit: tl.constexpr,
    output: tl.tensor,
    scales: tl.tensor,
    size: tl.constexpr,
    width: tl.constexpr,
    group_width: tl.constexpr,
    largest: tl.constexpr,
) -> None:
    column = tl.program_id(1) * width + tl.arange(0, width)
    present = column < size
    row = gate_up + tl.program_id(0).to(tl.int64) * (2 * size)
    if limit is None:
        gate = tl.load(row + column, present, 0.0).to(tl.float32)
        up = tl.load(row + size + column, present, 0.0).to(tl.float32)
    else:
        pairs = tl.load(row + 2 * column[:, None] + tl.arange(0, 2), present[:, None], 0.0)
        gate, up = tl.split(pairs.to(tl.float32))
        # Written as comparisons, so that NaN stays NaN.
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1
    gated = gate / (1 + tl.exp(-alpha * gate)) * up
    dtype = gate_up.dtype.element_ty
    _store_inputs(gated.to(dtype), output, scales, size, width, group_width, largest)


def _launch(kernel: Any, source: torch.Tensor, consumer: Weight, *arguments: object) -> Inputs:
    """Runs a kernel over the rows of `source`, and returns its result as inputs of `consumer`."""
    rows = len(source)
    size = consumer.inputs
    is_fp8 = consumer.format is Format.FP8
    output = source.new_empty((rows, size), dtype=consumer.values.dtype if is_fp8 else None)
    scales = None
    group_width = 1
    if is_fp8:
        scales = source.new_empty((rows, size // consumer.group_size), dtype=torch.float32)
        group_width = triton.next_power_of_2(consumer.group_size)
    width = triton.next_power_of_2(size)
    # A norm needs its whole row in one program, and a scale its whole group.
    if kernel is not _add_and_norm:
        width = min(width, max(_COLUMNS_PER_PROGRAM, group_width))
    kernel[rows, triton.cdiv(size, width)](
        source,
        *arguments,
        output,
        scales,
        size=size,
        width=width,
        group_width=group_width,
        largest=torch.finfo(output.dtype).max if is_fp8 else None,
        num_warps=min(max(width // _COLUMNS_PER_WARP, 1), _MAX_WARPS),
    )
    return Inputs(output, scales, source.dtype)


def inputs_for(consumer: Weight, hidden: torch.Tensor) -> Inputs:
    """Prepares `hidden`, [rows, inputs], to be multiplied by `consumer`. Only FP8 takes a launch."""
    hidden = hidden.contiguous()
    if consumer.format is not Format.FP8:
        return Inputs(hidden, None, hidden.dtype)
    return _launch(_quantize, hidden, consumer)


def add_and_norm(
    consumer: Weight, norm: Any, residual: torch.Tensor, update: torch.Tensor | None
) -> tuple[Inputs, torch.Tensor]:
    """Adds `update` to the residual stream. Returns the sum after the RMSNorm `norm`, and before."""
    new_residual = residual if update is None else torch.empty_like(residual)
    arguments = (update, new_residual, norm.weight, norm.variance_epsilon)
    return _launch(_add_and_norm, residual, consumer, *arguments), new_residual


@dataclass(frozen=True)
class Gate:
    """SwiGLU: `gate * sigmoid(alpha * gate) * up`, where a row holds all gates and then all ups.

    With a `limit` it is gpt-oss's variant: gates and ups alternate, both are clamped, and 1 is
    added to each up.
    """

    alpha: float = 1.0
    limit: float | None = None

    def __call__(self, consumer: Weight, gate_up: torch.Tensor) -> Inputs:
        return _launch(_gate, gate_up, consumer, self.alpha, self.limit)
