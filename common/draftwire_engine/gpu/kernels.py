"""Paged attention with tree masks, in Triton. metadata.py defines the arrays that they read.

The cache is read in cache_slot. A sequence's slots are split between programs, so that a single stream
fills the chip, and `combine` joins their partial results. No argument changes with a batch's
contents, so nothing is compiled while serving, and a graph can replay a launch.
"""

import triton
import triton.language as tl

from draftwire_engine.cache import blocks
from draftwire_engine.gpu import metadata

BLOCK_SLOTS = tl.constexpr(blocks.BLOCK_SLOTS)
TILE_FIELDS = tl.constexpr(metadata.TILE_FIELDS)
NODE_FIELDS = tl.constexpr(metadata.NODE_FIELDS)
# The most programs that share one sequence. `combine` loads this many partial results at once.
MAX_SPLITS = tl.constexpr(32)
# The lowest score. It is finite, so that a row which has seen no slot yet does not become NaN.
_LOWEST = tl.constexpr(-1e30)


@triton.jit
def store(
    key: tl.tensor,
    value: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    slot_mapping: tl.tensor,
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
    """Writes the new keys and values into the cache, with a program for each row and key head.

    The caches are [blocks, kv_heads, BLOCK_SLOTS, dim]. A width is a dim padded to a power of two.
    """
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64)
    cache_slot = tl.load(slot_mapping + row).to(tl.int64)
    if cache_slot >= 0:
        k = tl.arange(0, key_width)
        v = tl.arange(0, value_width)
        keys = tl.load(key + head * key_head_stride + row * key_row_stride + k, k < key_dim, 0.0)
        values = tl.load(
            value + head * value_head_stride + row * value_row_stride + v, v < value_dim, 0.0
        )
        # A weight of zero does not hide NaN. So a value that overflowed is cleared and its key made
        # NaN, which spoils only the rows that see it.
        finite = tl.abs(values.to(tl.float32)) < float("inf")
        spoiled = tl.min(finite.to(tl.int32), 0) == 0
        keys = tl.where(spoiled, float("nan"), keys.to(tl.float32))
        line = (
            cache_slot // BLOCK_SLOTS * kv_heads + head
        ) * BLOCK_SLOTS + cache_slot % BLOCK_SLOTS
        tl.store(key_cache + line * key_dim + k, keys, k < key_dim)
        tl.store(value_cache + line * value_dim + v, tl.where(finite, values, 0.0), v < value_dim)


@triton.jit
def attend(
    query: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    partial_outputs: tl.tensor,
    partial_lse: tl.tensor,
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
    sliding_window: tl.constexpr,
    softcap: tl.constexpr,
) -> None:
    """Computes attention with an online softmax, with a program for each tile, key head and split.

    A lane is one of the tile's rows under one of the group's query heads, so each key is read once
    for all of them. A program writes its split's normalised output and log-sum-exp.
    """
    tile = tiles + tl.program_id(0) * TILE_FIELDS
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    first_row = tl.load(tile)
    row_count = tl.load(tile + 1)
    trunk = tl.load(tile + 2)
    if row_count > 0:
        block_table = tables + tl.load(tile + 3)
        nodes = tables + tl.load(tile + 4)
        lane = tl.arange(0, lanes)
        k = tl.arange(0, key_width)
        v = tl.arange(0, value_width)
        live = lane // group < row_count
        row = (first_row + tl.where(live, lane // group, 0)).to(tl.int64)
        head = (kv_head * group + lane % group).to(tl.int64)
        position = tl.load(positions + row)
        query_slot = tl.load(slots + row)
        order = tl.load(orders + row)
        origin = head * query_head_stride + row * query_row_stride
        # [lanes, key_width]
        queries = tl.load(query + origin[:, None] + k[None, :], k[None, :] < key_dim, 0.0)

        # Find the slots that any lane sees, and then this split's share of them.
        end = tl.max(query_slot, 0) + 1
        begin = end * 0
        if sliding_window > 0:
            # A slot is never below its position, so no earlier slot is inside the window.
            begin = tl.maximum(tl.min(position, 0) - sliding_window + 1, 0) // step * step
        share = tl.cdiv(tl.cdiv(end - begin, step), tl.num_programs(2)) * step
        begin += split * share
        end = tl.minimum(end, begin + share)

        row_max = tl.full([lanes], _LOWEST, tl.float32)
        row_sum = tl.zeros([lanes], tl.float32)
        accumulator = tl.zeros([lanes, value_width], tl.float32)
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
            # [lanes, step]
            scores = tl.dot(queries, keys, input_precision="ieee") * scale
            if softcap > 0:
                # This is tanh, which Triton has only in each vendor's library.
                scores = softcap * (1 - 2 / (tl.exp(scores * (2 / softcap)) + 1))

            # A lane sees a node whose span holds its order. A trunk slot's span holds every order.
            node = nodes + (slot - trunk) * NODE_FIELDS
            in_tree = present & (slot >= trunk)
            span_start = tl.load(node, in_tree, -1)
            span_end = tl.load(node + 1, in_tree, 1 << 30)
            seen = present[None, :] & (slot[None, :] <= query_slot[:, None])
            seen &= (span_start[None, :] <= order[:, None]) & (order[:, None] < span_end[None, :])
            if sliding_window > 0:
                key_position = tl.where(in_tree, tl.load(node + 2, in_tree, 0), slot)
                seen &= position[:, None] - key_position[None, :] < sliding_window
            scores = tl.where(seen, scores, float("-inf"))

            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights = tl.exp(scores - new_max[:, None])
            rescale = tl.exp(row_max - new_max)
            values = tl.load(
                value_cache + line[:, None] * value_dim + v[None, :],
                present[:, None] & (v[None, :] < value_dim),
                0.0,
            )
            accumulator *= rescale[:, None]
            accumulator = tl.dot(
                weights.to(values.dtype), values, accumulator, input_precision="ieee"
            )
            row_max = new_max
            row_sum = row_sum * rescale + tl.sum(weights, 1)

        index = (row * (kv_heads * group) + head) * tl.num_programs(2) + split
        row_sum = tl.where(row_sum == 0, 1.0, row_sum)
        tl.store(partial_lse + index, row_max + tl.log(row_sum), live)
        destination = partial_outputs + index[:, None] * value_width + v[None, :]
        tl.store(destination, accumulator / row_sum[:, None], live[:, None])


@triton.jit(do_not_specialize=["splits"])
def combine(
    output: tl.tensor,
    partial_outputs: tl.tensor,
    partial_lse: tl.tensor,
    slot_mapping: tl.tensor,
    splits: tl.tensor,
    value_dim: tl.constexpr,
    value_width: tl.constexpr,
) -> None:
    """Merges the splits' outputs, with a program for each row and query head. Padding gets zeros."""
    index = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    split = tl.arange(0, MAX_SPLITS)
    v = tl.arange(0, value_width)
    present = split < tl.where(tl.load(slot_mapping + tl.program_id(0)) >= 0, splits, 0)
    parts = index * splits + split
    lse = tl.load(partial_lse + parts, present, _LOWEST)
    outputs = tl.load(
        partial_outputs + parts[:, None] * value_width + v[None, :], present[:, None], 0.0
    )
    weights = tl.exp(lse - tl.max(lse, 0))
    joined = tl.sum(outputs * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + index * value_dim + v, joined, v < value_dim)
