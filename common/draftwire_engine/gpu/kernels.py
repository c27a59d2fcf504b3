"""Paged attention with tree masks, in Triton. metadata.py defines the arrays that it reads.

The cache is read in place. A long context is split between programs, and `combine` joins their
partial results. No argument changes with a batch's contents, so nothing is compiled while serving,
and a graph can replay a launch. A width is a dim that is padded to a power of two.
"""

import triton
import triton.language as tl

from draftwire_engine.cache import blocks
from draftwire_engine.gpu import metadata

BLOCK_SLOTS = tl.constexpr(blocks.BLOCK_SLOTS)
SPLIT_FIELDS = tl.constexpr(metadata.SPLIT_FIELDS)
NODE_FIELDS = tl.constexpr(metadata.NODE_FIELDS)
# The lowest score. It is finite, so that a row which has seen no slot yet does not become NaN.
_LOWEST = tl.constexpr(-1e30)
# How many nodes are searched at a time for a row's ancestors.
_NODES_A_STEP = tl.constexpr(16)


@triton.jit
def _slots_on_path(
    positions: tl.tensor, nodes: tl.tensor, trunk: tl.tensor, order: tl.tensor, slot: tl.tensor
) -> tl.tensor:
    """Returns the slots that hold `positions` on the path to the row with this order and slot.

    A position past the row's own gets the slot of the tree's first node.
    """
    offsets = positions * 0
    for first in range(0, slot - trunk + 1, _NODES_A_STEP):
        index = first + tl.arange(0, _NODES_A_STEP)
        node = nodes + index * NODE_FIELDS
        is_earlier = index <= slot - trunk
        is_ancestor = (tl.load(node, is_earlier, 0) <= order) & (
            order < tl.load(node + 1, is_earlier, 0)
        )
        is_there = tl.load(node + 2, is_earlier, 0)[:, None] == positions[None, :]
        offsets += tl.sum(tl.where(is_ancestor[:, None] & is_there, index[:, None], 0), 0)
    return tl.where(positions < trunk, positions, trunk + offsets)


@triton.jit
def attend(
    query: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    sinks: tl.tensor,  # [num_heads], or None
    output: tl.tensor,
    partial_outputs: tl.tensor,
    partial_lse: tl.tensor,
    splits: tl.tensor,
    block_tables: tl.tensor,
    nodes: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    orders: tl.tensor,
    first_partials: tl.tensor,
    query_head_stride: tl.tensor,
    query_row_stride: tl.tensor,
    scale: tl.tensor,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    value_stride: tl.constexpr,
    key_width: tl.constexpr,
    rest_width: tl.constexpr,  # for the elements of a key past `key_width`, or 0
    value_width: tl.constexpr,
    lanes: tl.constexpr,
    step: tl.constexpr,
    sliding_window: tl.constexpr,
    chunk_size: tl.constexpr,
    softcap: tl.constexpr,
    has_trees: tl.constexpr,
    invariant: tl.constexpr,
) -> None:
    """Computes attention with an online softmax. The grid is [splits, key heads, sets of lanes].

    A lane is one of the tile's rows under one of the group's query heads, so a key is read once for
    all lanes. A tile's only split writes the output. One of several writes a partial result: its own
    normalised output, and its log-sum-exp.

    A step's columns are consecutive slots, or with `invariant` consecutive positions. A position then
    has the same column, step and split wherever its key lies, so every sum keeps its order. For that,
    a step that reaches into the tree is taken once for each row, along that row's path.
    """
    record = splits + tl.program_id(0) * SPLIT_FIELDS
    kv_head = tl.program_id(1)
    first_lane = tl.program_id(2) * lanes
    row_count = tl.load(record + 1)
    if first_lane >= row_count * group:
        return
    first_row = tl.load(record)
    trunk = tl.load(record + 2)
    block_table = block_tables + tl.load(record + 3)
    tree = nodes + tl.load(record + 4)
    split = tl.load(record + 5)
    split_count = tl.load(record + 6)

    lane = first_lane + tl.arange(0, lanes)
    is_live = lane < row_count * group
    lane = tl.where(is_live, lane, first_lane)
    row = (first_row + lane // group).to(tl.int64)
    head = (kv_head * group + lane % group).to(tl.int64)
    k = tl.arange(0, key_width)
    v = tl.arange(0, value_width)
    origin = query + (head * query_head_stride + row * query_row_stride)[:, None]
    queries = tl.load(origin + k[None, :], k[None, :] < key_dim, 0.0)  # [lanes, key_width]
    if rest_width > 0:
        rest = key_width + tl.arange(0, rest_width)
        query_rests = tl.load(origin + rest[None, :], rest[None, :] < key_dim, 0.0)

    # Each lane sees positions from `oldest` on, in columns up to `newest`. A slot is never below its
    # position, so no column before `begin` is seen.
    position = tl.load(positions + row)
    order = tl.load(orders + row)
    newest = position if invariant else tl.load(slots + row)
    oldest = position * 0
    if sliding_window > 0:
        oldest = tl.maximum(position - sliding_window + 1, 0)
    if chunk_size > 0:
        oldest = position - position % chunk_size
    begin = tl.min(oldest, 0)
    end = tl.max(newest, 0) + 1
    # Every lane sees every column in this range, so most steps need no mask.
    shared_begin = tl.max(oldest, 0)
    shared_end = tl.minimum(tl.min(newest, 0) + 1, trunk)

    row_max = tl.full([lanes], _LOWEST, tl.float32)
    row_sum = tl.full([lanes], 0, tl.float32)
    accumulator = tl.full([lanes, value_width], 0, tl.float32)
    if sinks is not None:
        # A sink is a score with no value. It is counted once, by the first split.
        row_max = tl.where(split == 0, tl.load(sinks + head).to(tl.float32), row_max)
        row_sum = tl.where(split == 0, 1.0, row_sum)

    # Step i belongs to split i % split_count.
    first_step = begin // step
    first_step += (split + split_count - first_step % split_count) % split_count
    for first in range(first_step * step, end, split_count * step):
        column = first + tl.arange(0, step)
        present = (column >= begin) & (column < end)
        in_tree = tl.minimum(first + step, end) > trunk
        turns = tl.where(in_tree, row_count, 1) if invariant else 1
        for turn in range(turns):
            slot = column
            if invariant and in_tree:
                walker = first_row + turn
                slot = _slots_on_path(
                    column, tree, trunk, tl.load(orders + walker), tl.load(slots + walker)
                )
            block = tl.load(block_table + slot // BLOCK_SLOTS, present, 0).to(tl.int64)
            line = (block * kv_heads + kv_head) * BLOCK_SLOTS + slot % BLOCK_SLOTS
            key_lines = key_cache + line[None, :] * key_dim
            keys = tl.load(key_lines + k[:, None], present[None, :] & (k[:, None] < key_dim), 0.0)
            scores = tl.dot(queries, keys.to(queries.dtype), input_precision="ieee")
            if rest_width > 0:
                is_rest = present[None, :] & (rest[:, None] < key_dim)
                key_rests = tl.load(key_lines + rest[:, None], is_rest, 0.0).to(queries.dtype)
                scores = tl.dot(query_rests, key_rests, scores, input_precision="ieee")
            scores *= scale  # [lanes, step]
            if softcap > 0:
                # This is tanh, which Triton has only in each vendor's library.
                scores = softcap * (1 - 2 / (tl.exp(scores * (2 / softcap)) + 1))

            if (first < shared_begin) | (first + step > shared_end):
                seen = column[None, :] <= newest[:, None]
                key_position = column
                if invariant:
                    seen &= ((lane // group == turn) | ~in_tree)[:, None]
                elif has_trees:
                    # A lane sees a node whose span holds its order. The trunk holds every order.
                    is_node = present & (column >= trunk)
                    node = tree + tl.maximum(column - trunk, 0) * NODE_FIELDS
                    seen &= tl.load(node, is_node, -1)[None, :] <= order[:, None]
                    seen &= order[:, None] < tl.load(node + 1, is_node, 1 << 30)[None, :]
                    key_position = tl.where(is_node, tl.load(node + 2, is_node, 0), column)
                if sliding_window > 0 or chunk_size > 0:
                    seen &= key_position[None, :] >= oldest[:, None]
                scores = tl.where(seen, scores, float("-inf"))

            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights = tl.exp(scores - new_max[:, None])
            rescale = tl.exp(row_max - new_max)
            value_lines = value_cache + line[:, None] * value_stride
            values = tl.load(
                value_lines + v[None, :], present[:, None] & (v[None, :] < value_dim), 0.0
            )
            accumulator = tl.dot(
                weights.to(queries.dtype),
                values.to(queries.dtype),
                accumulator * rescale[:, None],
                input_precision="ieee",
            )
            row_max = new_max
            row_sum = row_sum * rescale + tl.sum(weights, 1)

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    result = accumulator / row_sum[:, None]
    is_stored = is_live[:, None] & (v[None, :] < value_dim)
    if split_count == 1:
        index = row * (kv_heads * group) + head
        tl.store(output + index[:, None] * value_dim + v[None, :], result, is_stored)
    else:
        index = (tl.load(first_partials + row) + split).to(tl.int64) * (kv_heads * group) + head
        tl.store(partial_lse + index, row_max + tl.log(row_sum), is_live)
        tl.store(partial_outputs + index[:, None] * value_dim + v[None, :], result, is_stored)


@triton.jit
def combine(
    output: tl.tensor,
    partial_outputs: tl.tensor,
    partial_lse: tl.tensor,
    split_counts: tl.tensor,
    first_partials: tl.tensor,
    num_heads: tl.constexpr,
    value_dim: tl.constexpr,
    value_width: tl.constexpr,
    heads: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """Merges partial results, `step` at a time, with a program for each row and `heads` query heads.

    A row with one split has its output already, and a row of padding gets zeros.
    """
    row = tl.program_id(0).to(tl.int64)
    split_count = tl.load(split_counts + row)
    if split_count == 1:
        return
    head = tl.program_id(1) * heads + tl.arange(0, heads)
    v = tl.arange(0, value_width)
    first_partial = tl.load(first_partials + row).to(tl.int64)
    row_max = tl.full([heads], _LOWEST, tl.float32)
    row_sum = tl.full([heads], 0, tl.float32)
    joined = tl.full([heads, value_width], 0, tl.float32)
    for first in range(0, split_count, step):
        split = first + tl.arange(0, step)[:, None]
        present = (split < split_count) & (head[None, :] < num_heads)
        index = (first_partial + split) * num_heads + head[None, :]  # [step, heads]
        lse = tl.load(partial_lse + index, present, float("-inf"))
        outputs = tl.load(
            partial_outputs + index[:, :, None] * value_dim + v[None, None, :],
            present[:, :, None] & (v[None, None, :] < value_dim),
            0.0,
        )
        new_max = tl.maximum(row_max, tl.max(lse, 0))
        weights = tl.exp(lse - new_max[None, :])
        rescale = tl.exp(row_max - new_max)
        joined = joined * rescale[:, None] + tl.sum(outputs * weights[:, :, None], 0)
        row_sum = row_sum * rescale + tl.sum(weights, 0)
        row_max = new_max
    joined /= tl.where(row_sum == 0, 1.0, row_sum)[:, None]
    destination = output + (row * num_heads + head[:, None]) * value_dim + v[None, :]
    tl.store(destination, joined, (head[:, None] < num_heads) & (v[None, :] < value_dim))
