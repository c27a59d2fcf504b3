"""Paged attention with tree masks, in Triton. metadata.py defines the arrays that describe a batch.

The cache is read in place. A sequence's slots are split between programs, so that a single stream
fills the chip, and `combine` joins their partial results. No argument changes with a batch's
contents, so nothing is compiled while serving, and a graph can replay a launch.
"""

import triton
import triton.language as tl

from draftwire_engine.cache import blocks
from draftwire_engine.gpu import metadata

BLOCK_SLOTS = tl.constexpr(blocks.BLOCK_SLOTS)
TILE_FIELDS, NODE_FIELDS = tl.constexpr(metadata.TILE_FIELDS), tl.constexpr(metadata.NODE_FIELDS)
MOST_SPLITS = tl.constexpr(32)
_LOWEST = tl.constexpr(-1e30)  # not infinite, so that a row which has seen nothing yet stays finite


@triton.jit
def store(
    key: tl.tensor,
    value: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    places: tl.tensor,
    key_head_stride: tl.tensor,
    key_row_stride: tl.tensor,
    value_head_stride: tl.tensor,
    value_row_stride: tl.tensor,
    kv_heads: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_width: tl.constexpr,
    value_width: tl.constexpr,
) -> None:
    """A program for each row and key head. The caches are [blocks, kv_heads, BLOCK_SLOTS, dim]."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    place = tl.load(places + row).to(tl.int64)
    if place >= 0:
        k, v = tl.arange(0, key_width), tl.arange(0, value_width)
        keys = tl.load(key + head * key_head_stride + row * key_row_stride + k, k < key_dim, 0.0)
        values = tl.load(
            value + head * value_head_stride + row * value_row_stride + v, v < value_dim, 0.0
        )
        # A weight of zero does not hide NaN. So a value that overflowed is cleared and its key made
        # NaN, which spoils only the rows that see it.
        finite = tl.abs(values.to(tl.float32)) < float("inf")
        spoiled = tl.min(finite.to(tl.int32), 0) == 0
        keys = tl.where(spoiled, float("nan"), keys.to(tl.float32))
        line = (place // BLOCK_SLOTS * kv_heads + head) * BLOCK_SLOTS + place % BLOCK_SLOTS
        tl.store(key_cache + line * key_dim + k, keys, k < key_dim)
        tl.store(value_cache + line * value_dim + v, tl.where(finite, values, 0.0), v < value_dim)


@triton.jit
def attend(
    query: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    partial_sums: tl.tensor,
    partial_logs: tl.tensor,
    tiles: tl.tensor,
    tables: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    orders: tl.tensor,
    query_head_stride: tl.tensor,
    query_row_stride: tl.tensor,
    scale: tl.tensor,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_width: tl.constexpr,
    value_width: tl.constexpr,
    lanes: tl.constexpr,
    step: tl.constexpr,
    window: tl.constexpr,
    softcap: tl.constexpr,
) -> None:
    """A program for each tile, key head and split. A lane is one of the tile's rows under one of
    the group's query heads, so each key is read once for all of them.
    """
    tile, kv_head, split = (
        tiles + tl.program_id(0) * TILE_FIELDS,
        tl.program_id(1),
        tl.program_id(2),
    )
    first_row, row_count, trunk = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if row_count > 0:
        block_table, nodes = tables + tl.load(tile + 3), tables + tl.load(tile + 4)
        lane, k, v = tl.arange(0, lanes), tl.arange(0, key_width), tl.arange(0, value_width)
        live = lane // group < row_count
        row = (first_row + tl.where(live, lane // group, 0)).to(tl.int64)
        head = (kv_head * group + lane % group).to(tl.int64)
        position, own_slot, order = (
            tl.load(positions + row),
            tl.load(slots + row),
            tl.load(orders + row),
        )
        origin = head * query_head_stride + row * query_row_stride
        queries = tl.load(query + origin[:, None] + k[None, :], k[None, :] < key_dim, 0.0)

        end = tl.max(own_slot, 0) + 1
        begin = end * 0
        if window > 0:  # a slot is never below its position
            begin = tl.maximum(tl.min(position, 0) - window + 1, 0) // step * step
        share = tl.cdiv(tl.cdiv(end - begin, step), tl.num_programs(2)) * step
        begin += split * share
        end = tl.minimum(end, begin + share)

        peak = tl.full([lanes], _LOWEST, tl.float32)
        mass, total = tl.zeros([lanes], tl.float32), tl.zeros([lanes, value_width], tl.float32)
        for first_slot in range(begin, end, step):
            slot = first_slot + tl.arange(0, step)
            present = slot < end
            block = tl.load(block_table + slot // BLOCK_SLOTS, present, 0).to(tl.int64)
            line = (block * kv_heads + kv_head) * BLOCK_SLOTS + slot % BLOCK_SLOTS
            keys = tl.load(
                key_cache + line[None, :] * key_dim + k[:, None],
                present[None, :] & (k[:, None] < key_dim),
                0.0,
            )
            scores = tl.dot(queries, keys, input_precision="ieee") * scale
            if softcap > 0:  # tanh, which Triton has only in each vendor's library
                scores = softcap * (1 - 2 / (tl.exp(scores * (2 / softcap)) + 1))

            # The trunk's span holds every order.
            node, in_tree = nodes + (slot - trunk) * NODE_FIELDS, present & (slot >= trunk)
            span_start, span_end = tl.load(node, in_tree, -1), tl.load(node + 1, in_tree, 1 << 30)
            seen = present[None, :] & (slot[None, :] <= own_slot[:, None])
            seen &= (span_start[None, :] <= order[:, None]) & (order[:, None] < span_end[None, :])
            if window > 0:
                key_position = tl.where(in_tree, tl.load(node + 2, in_tree, 0), slot)
                seen &= position[:, None] - key_position[None, :] < window
            scores = tl.where(seen, scores, float("-inf"))

            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, fading = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
            values = tl.load(
                value_cache + line[:, None] * value_dim + v[None, :],
                present[:, None] & (v[None, :] < value_dim),
                0.0,
            )
            total *= fading[:, None]
            total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")
            peak, mass = new_peak, mass * fading + tl.sum(weights, 1)

        index = (row * (kv_heads * group) + head) * tl.num_programs(2) + split
        mass = tl.where(mass == 0, 1.0, mass)
        tl.store(partial_logs + index, peak + tl.log(mass), live)
        destination = partial_sums + index[:, None] * value_width + v[None, :]
        tl.store(destination, total / mass[:, None], live[:, None])


@triton.jit(do_not_specialize=["splits"])
def combine(
    output: tl.tensor,
    partial_sums: tl.tensor,
    partial_logs: tl.tensor,
    places: tl.tensor,
    splits: tl.tensor,
    value_dim: tl.constexpr,
    value_width: tl.constexpr,
) -> None:
    """A program for each row and query head. Padding gets zeros."""
    index = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    split, v = tl.arange(0, MOST_SPLITS), tl.arange(0, value_width)
    present = split < tl.where(tl.load(places + tl.program_id(0)) >= 0, splits, 0)
    parts = index * splits + split
    logs = tl.load(partial_logs + parts, present, _LOWEST)
    sums = tl.load(partial_sums + parts[:, None] * value_width + v[None, :], present[:, None], 0.0)
    weights = tl.exp(logs - tl.max(logs, 0))
    joined = tl.sum(sums * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + index * value_dim + v, joined, v < value_dim)
