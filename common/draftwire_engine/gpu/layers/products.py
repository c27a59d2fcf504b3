"""The product of activations and a weight in any format, for one matrix or for routed experts.

The BLAS library picks its algorithm by the number of rows, and reads no 4-bit weights. This kernel
sums each output over the inputs in one fixed order, and widens packed weights in registers.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from draftwire_engine.gpu.layers import activations
from draftwire_engine.quantization import weight as reference
from draftwire_engine.quantization.weight import Format, Inputs, Weight

_INT4_ZERO = tl.constexpr(reference.INT4_ZERO)


@dataclass(frozen=True)
class Tile:
    """The part of a product that one program computes. The sizes have not been tuned on a device."""

    rows: int
    outputs: int
    # The bytes of each row of activations that one step reads.
    step_bytes: int
    warps: int


# Few rows are bound by reading the weights, so narrow tiles spread that over the chip. Many rows
# are bound by arithmetic, which large tiles feed best.
TILES = (Tile(16, 32, 512, 4), Tile(64, 64, 128, 4), Tile(128, 128, 128, 8))
# The shape of a tile decides which matrix instructions it gets, and so its rounding. Batch
# invariance therefore has one tile for any number of rows.
INVARIANT_TILE = Tile(32, 64, 256, 4)


def tile_for(rows: int) -> Tile:
    return next((tile for tile in TILES if rows <= tile.rows), TILES[-1])


class Routes(NamedTuple):
    """Which expert computes each output row. A route is one row's choice of one expert."""

    order: torch.Tensor  # [routes]: their numbers, sorted by expert
    counts: torch.Tensor  # [experts]: how many each has


@triton.jit
def _routes_of_tile(
    order: tl.tensor,
    counts: tl.tensor,
    experts: tl.constexpr,
    experts_width: tl.constexpr,
    tile_rows: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's expert and its routes, padded with -1. Each expert starts a new tile."""
    tile = tl.program_id(0)
    index = tl.arange(0, experts_width)
    count = tl.load(counts + index, index < experts, 0)
    tiles = (count + tile_rows - 1) // tile_rows
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    first_route = tl.sum(tl.where(is_earlier, count, 0), 0)
    first_tile = tl.sum(tl.where(is_earlier, tiles, 0), 0)
    offset = (tile - first_tile) * tile_rows + tl.arange(0, tile_rows)
    present = offset < tl.load(counts + expert, expert < experts, 0)
    return expert, tl.load(order + first_route + offset, present, -1)


@triton.jit
def _widen(
    packed: tl.tensor,  # [outputs, step / 2]
    scale: tl.tensor,  # [outputs, groups]
    zero_point: tl.tensor,
) -> tl.tensor:
    """Returns the values of 4-bit weights in float32, [outputs, step]."""
    codes = tl.interleave(packed & 15, packed >> 4)
    groups = tl.reshape(codes, (scale.shape[0], scale.shape[1], codes.shape[1] // scale.shape[1]))
    if scale.dtype == tl.uint8:
        # MXFP4's bits, moved to their places in a float16, have 2**-14 of their value.
        wide = groups.to(tl.uint16)
        bits = ((wide & 7) << 9 | (wide & 8) << 12).to(tl.uint16)
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
        factor = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        values = groups.to(tl.float32) - zero_point
        factor = scale.to(tl.float32)
    return tl.reshape(values * factor[:, :, None], codes.shape)


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    inputs: tl.tensor,
    input_scales: tl.tensor,
    values: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    expert_stride: tl.constexpr,
    output_stride: tl.constexpr,
    input_stride: tl.constexpr,
    experts: tl.constexpr,
    experts_width: tl.constexpr,
    routes_per_row: tl.constexpr,
    outputs: tl.constexpr,
    depth: tl.constexpr,
    block_rows: tl.constexpr,
    group_size: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    step: tl.constexpr,
    span: tl.constexpr,
) -> None:
    """Computes a tile of the output, `step` of the `depth` inputs at a time.

    Each `span` inputs of a step lie within one group. The strides are those of `values`.
    """
    if order is None:
        expert = tl.full([], 0, tl.int64)
        row = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)
        live = row < rows
    else:
        chosen, row = _routes_of_tile(order, counts, experts, experts_width, tile_rows)
        if chosen >= experts:
            return
        expert = chosen.to(tl.int64)
        live = row >= 0
    source = (tl.where(live, row, 0) // routes_per_row).to(tl.int64)
    first_column = tl.program_id(1) * tile_outputs
    column = first_column + tl.arange(0, tile_outputs)
    present = column < outputs
    values += expert * expert_stride + first_column.to(tl.int64) * output_stride
    value_rows = values + tl.arange(0, tile_outputs)[:, None] * output_stride
    groups: tl.constexpr = depth // group_size
    scale_row = (expert * outputs + column) // block_rows * groups

    total = tl.full([tile_rows, tile_outputs], 0.0, tl.float32)
    for start in range(0, depth, step):
        k = start + tl.arange(0, step)
        left = tl.load(inputs + source[:, None] * depth + k, live[:, None] & (k < depth), 0.0)
        if values.dtype.element_ty == tl.uint8:
            byte = start // 2 + tl.arange(0, step // 2)
            packed = tl.load(value_rows + byte, present[:, None] & (byte < depth // 2), 0)
            group = (start + tl.arange(0, step // span) * span) // group_size
            index = scale_row[:, None] + group
            has_scale = present[:, None] & (group < groups)
            if zero_points is None:
                zero_point = _INT4_ZERO
            else:
                zero_point = tl.load(zero_points + index, has_scale, 0).to(tl.float32)[:, :, None]
            right = _widen(packed, tl.load(scales + index, has_scale, 0), zero_point).to(left.dtype)
        else:
            right = tl.load(value_rows + k * input_stride, present[:, None] & (k < depth), 0.0)
        if input_scales is None:
            total = tl.dot(left, tl.trans(right), total, input_precision="ieee")
        else:
            left_scale = tl.load(input_scales + source * groups + start // group_size)
            right_scale = tl.load(scales + scale_row + start // group_size, present, 0.0)
            total += tl.dot(left, tl.trans(right)) * left_scale[:, None] * right_scale

    if bias is not None:
        total += tl.load(bias + expert * outputs + column, present, 0.0).to(tl.float32)
    destination = output + row.to(tl.int64)[:, None] * outputs + column
    tl.store(destination, total.to(output.dtype.element_ty), live[:, None] & present)


def multiply_in_tiles(
    inputs: Inputs, weight: Weight, tile: Tile, routes: Routes | None = None
) -> torch.Tensor:
    """Returns [rows, outputs], or with `routes` an output row for each route.

    The inputs then have a row for each route too, or one for each `top_k` consecutive routes. The
    row of a route to no expert is not written.
    """
    rows = len(inputs.values if routes is None else routes.order)
    experts = 1 if routes is None else len(routes.counts)
    output = inputs.values.new_empty((rows, weight.outputs), dtype=inputs.dtype)
    if not rows:
        return output
    step = tile.step_bytes // inputs.values.itemsize
    span = step if weight.group_size == weight.inputs else math.gcd(step, weight.group_size)
    if weight.format is Format.FP8:
        # The scales multiply a step's whole sum.
        step = span
    # However the routes fall, each expert leaves at most one tile partly filled.
    row_tiles = min(rows, triton.cdiv(rows, tile.rows) + experts - 1)
    _multiply[row_tiles, triton.cdiv(weight.outputs, tile.outputs)](
        inputs.values,
        inputs.scales,
        weight.values,
        weight.bias,
        weight.scales,
        weight.zero_points,
        *(routes or (None, None)),
        output,
        rows,
        expert_stride=0 if routes is None else weight.values.stride(0),
        output_stride=weight.values.stride(-2),
        input_stride=weight.values.stride(-1),
        experts=experts,
        experts_width=triton.next_power_of_2(experts),
        routes_per_row=rows // len(inputs.values),
        outputs=weight.outputs,
        depth=weight.inputs,
        block_rows=weight.block_rows,
        group_size=weight.group_size,
        tile_rows=tile.rows,
        tile_outputs=tile.outputs,
        step=step,
        span=span,
        num_warps=tile.warps,
        num_stages=2,
    )
    return output


def multiply(inputs: Inputs, weight: Weight) -> torch.Tensor:
    """Returns [rows, outputs] in one launch: the library's if it reads the format, or the kernel's."""
    if weight.has_library_product:
        return reference.multiply(inputs, weight)
    return multiply_in_tiles(inputs, weight, tile_for(len(inputs.values)))


def multiply_invariantly(inputs: Inputs, weight: Weight) -> torch.Tensor:
    """Returns [rows, outputs], where a row's bits depend on nothing but its own inputs."""
    return multiply_in_tiles(inputs, weight, INVARIANT_TILE)


def linear(hidden: torch.Tensor, weight: Weight) -> torch.Tensor:
    """Applies a linear layer to [rows, inputs]."""
    return multiply(activations.inputs_for(weight, hidden), weight)
