"""Turns a quantised weight, as a checkpoint stores it, into the `Weight` that this rank computes with."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from draftwire_engine.quantization.weight import INT4_ZERO, Format, Weight, local

# The bits of e4m3fn's negative zero, read as int8.
_NEGATIVE_ZERO = -128


def from_stored(
    values: Any,
    scales: torch.Tensor,
    zero_points: torch.Tensor | None,
    shape: Sequence[int],
    stated_block: Sequence[int] | None,
) -> Weight:
    """Returns the weight without its bias. Raises `ValueError` if the tensors do not fit together.

    `shape` is that of the whole unquantised weight, with the inputs last. `values` may be sharded,
    and the scales and zero points are whole. `stated_block` is the configuration's block of outputs
    and inputs for one scale, which matters only where it does not divide the weight.
    """
    *experts, outputs, inputs = shape
    shard = local(values)
    if not shard.is_floating_point():
        # Both 4-bit formats have their first code in the lowest bits, whatever the type of a word.
        shard = shard.contiguous().view(torch.uint8).flatten(len(shape) - 1)
    if scales.ndim < len(shape):
        scales = scales.reshape(*experts, -1, 1)
    if shard.is_floating_point():
        scales = scales.float()
    if zero_points is not None:
        zero_points = _unpacked(zero_points, scales.shape)

    weight = Weight(shard, None, scales)
    *first_expert, first_output, first_input = _shard_start(values, shape)
    stated_rows, stated_columns = stated_block or (0, 0)
    block_rows = _block_size(outputs, scales.shape[-2], stated_rows)
    group_size = _block_size(inputs, scales.shape[-1], stated_columns)
    # A shard can begin or end inside a block, so its own blocks may have to be smaller.
    columns = _blocks_of_shard(group_size, first_input, weight.inputs)
    # Only FP8 in blocks keeps one scale for several outputs.
    keeps_blocks = weight.format is Format.FP8 and len(columns) > 1
    rows = _blocks_of_shard(block_rows, first_output, weight.outputs, by_row=not keeps_blocks)

    def cut(table: torch.Tensor) -> torch.Tensor:
        if experts:
            table = table.narrow(0, first_expert[0], len(shard))
        return table[..., rows, :][..., columns].contiguous()

    return Weight(shard, None, cut(scales), None if zero_points is None else cut(zero_points))


def _shard_start(values: Any, shape: Sequence[int]) -> list[int]:
    """Returns where this rank's shard begins in each dimension of the unquantised `shape`."""
    if local(values) is values:
        return [0] * len(shape)
    if not all(type(placement) in (Shard, Replicate) for placement in values.placements):
        raise ValueError("a rank's share of it is not contiguous")
    _, offsets = compute_local_shape_and_global_offset(
        values.shape, values.device_mesh, values.placements
    )
    # One stored element holds several inputs if they are packed.
    return [offsets[dim] * size // values.shape[dim] for dim, size in enumerate(shape)]


def _block_size(size: int, scales: int, stated: int) -> int:
    if stated and -(-size // stated) == scales:
        return stated
    if size % scales:
        raise ValueError(f"{scales} scales do not divide a dimension of {size}")
    return size // scales


def _blocks_of_shard(block: int, start: int, length: int, *, by_row: bool = False) -> list[int]:
    """Cuts a range into equal parts that lie within one block each, and returns those blocks."""
    step = 1 if by_row else math.gcd(block, start, length)
    return [index // block for index in range(start, start + length, step)]


def _unpacked(zero_points: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Returns a code for each scale. compressed-tensors packs those of eight outputs in a word."""
    if zero_points.dtype == torch.int8:
        return (zero_points + INT4_ZERO).to(torch.uint8).reshape(shape)
    shifts = torch.arange(0, 32, 4, device=zero_points.device)[:, None]
    codes = (zero_points.unsqueeze(-2) >> shifts & 15).flatten(-3, -2)
    return codes[..., : shape[-2], :].to(torch.uint8).reshape(shape)


def as_fnuz(weight: Weight) -> Weight:
    """Relabels an FP8 weight in place as e4m3fnuz, the type that MI300 multiplies.

    That type gives the same bits half the value, so the scales are doubled. It reads negative zero
    as NaN, so those weights become zero.
    """
    assert weight.scales is not None
    bits = weight.values.view(torch.int8)
    bits.masked_fill_(bits == _NEGATIVE_ZERO, 0)
    return replace(weight, values=bits.view(torch.float8_e4m3fnuz), scales=2 * weight.scales)
