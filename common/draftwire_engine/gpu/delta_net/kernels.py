"""The gated delta net in Triton. delta_net/metadata.py defines the tables that it reads.

A program holds its tile of one head's state in registers, and takes the tokens in order. So a
pass reads and writes each state once, however many tokens it commits and guesses it tries. No
argument changes with a batch's contents, so a graph can replay a launch.
"""

import triton
import triton.language as tl

from draftwire_engine.cache import states as state_cache
from draftwire_engine.delta_net import metadata
from draftwire_engine.gpu.delta_net.steps import CHUNK_ROWS, load_rows, take_chunk, take_step

WRITES = tl.constexpr(state_cache.WRITES)
FIRST_ROW = tl.constexpr(metadata.FIRST_ROW)
SOURCE = tl.constexpr(metadata.SOURCE)
PATH_START = tl.constexpr(metadata.PATH_START)
PATH_LEN = tl.constexpr(metadata.PATH_LEN)
NODES_START = tl.constexpr(metadata.NODES_START)
CACHED_NODES = tl.constexpr(metadata.CACHED_NODES)
NUM_NODES = tl.constexpr(metadata.NUM_NODES)
DESTINATIONS = tl.constexpr(metadata.DESTINATIONS)
WRITE_STEPS = tl.constexpr(metadata.WRITE_STEPS)
HISTORIES = tl.constexpr(metadata.HISTORIES)
NODE_FIELDS = tl.constexpr(metadata.NODE_FIELDS)


@triton.jit
def _load_lines(
    qkv: tl.tensor,
    inputs: tl.tensor,
    line: tl.tensor,
    channel: tl.tensor,
    line_count: tl.tensor,
    channels: tl.constexpr,
) -> tl.tensor:
    """Loads inputs of the convolution from the cache, or past `line_count` from the pass's rows."""
    line = line.to(tl.int64)
    is_new = line >= line_count
    live = (channel < channels) & (line >= 0)
    cached = tl.load(inputs + line * channels + channel, live & (line < line_count), 0.0)
    new = tl.load(qkv + (line - line_count) * channels + channel, live & is_new, 0.0)
    return tl.where(is_new, new, cached)


@triton.jit
def convolve(
    mixed: tl.tensor,
    qkv: tl.tensor,
    weight: tl.tensor,
    inputs: tl.tensor,
    rows: tl.tensor,
    first_record_line: tl.tensor,
    line_count: tl.tensor,
    channels: tl.constexpr,
    conv_width: tl.constexpr,
    channel_tile: tl.constexpr,
) -> None:
    """Convolves each row with its ancestors and applies SiLU. A guess's own input joins its record.

    There is a program for each row and tile of channels.
    """
    row = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * channel_tile + tl.arange(0, channel_tile)
    live = channel < channels
    fields = rows + row * (conv_width + 1)
    total = tl.zeros([channel_tile], tl.float32)
    for tap in tl.static_range(conv_width):
        values = _load_lines(qkv, inputs, tl.load(fields + tap), channel, line_count, channels)
        weights = tl.load(weight + tap * channels + channel, live, 0.0)
        total += values.to(tl.float32) * weights.to(tl.float32)
    tl.store(mixed + row * channels + channel, total * tl.sigmoid(total), live)
    record = tl.load(fields + conv_width).to(tl.int64)
    destination = inputs + (first_record_line + record) * channels + channel
    tl.store(destination, values, live & (record >= 0))


@triton.jit
def keep_histories(
    qkv: tl.tensor,
    inputs: tl.tensor,
    sequences: tl.tensor,
    line_count: tl.tensor,
    sequence_fields: tl.constexpr,
    channels: tl.constexpr,
    history: tl.constexpr,
    history_width: tl.constexpr,
    channel_tile: tl.constexpr,
) -> None:
    """Gives each written state its history. It must follow `convolve`, which reads the old one.

    There is a program for each sequence and tile of channels.
    """
    fields = sequences + tl.program_id(0) * sequence_fields
    channel = (tl.program_id(1) * channel_tile + tl.arange(0, channel_tile))[None, :]
    offset = tl.arange(0, history_width)[:, None]
    for write in range(WRITES):
        state = tl.load(fields + DESTINATIONS + write).to(tl.int64)
        if state >= 0:
            line = tl.load(fields + HISTORIES + write * history + offset, offset < history, -1)
            values = _load_lines(qkv, inputs, line, channel, line_count, channels)
            # A history that moves up in place must be read whole before any of it is written.
            tl.debug_barrier()
            destination = inputs + (state * history + offset) * channels + channel
            tl.store(destination, values, (offset < history) & (channel < channels))


@triton.jit
def delta_rule(
    output: tl.tensor,
    mixed: tl.tensor,
    log_decays: tl.tensor,
    rates: tl.tensor,
    states: tl.tensor,
    record_keys: tl.tensor,
    record_updates: tl.tensor,
    record_log_decays: tl.tensor,
    sequences: tl.tensor,
    lists: tl.tensor,
    sequence_fields: tl.constexpr,
    key_heads: tl.constexpr,
    value_heads: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_width: tl.constexpr,
    value_tile: tl.constexpr,
    in_chunks: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """Advances each sequence's state over its path and its trunk, and then walks its tree.

    There is a program for each sequence, value head and tile of the value's elements.
    """
    fields = sequences + tl.program_id(0) * sequence_fields
    head = tl.program_id(1)
    row = tl.load(fields + FIRST_ROW).to(tl.int64)
    if row < 0:
        return
    k = tl.arange(0, key_width)
    v = tl.program_id(2) * value_tile + tl.arange(0, value_tile)
    # These point into the first state, the first record and the first row.
    tile = states + (head * key_dim + k[:, None]) * value_dim + v[None, :]
    in_tile = (k[:, None] < key_dim) & (v[None, :] < value_dim)
    keys = record_keys + head // (value_heads // key_heads) * key_dim + k
    updates = record_updates + head * value_dim + v
    outputs = output + head * value_dim + v
    state_size = value_heads * key_dim * value_dim

    source = tl.load(fields + SOURCE).to(tl.int64)
    state = tl.load(tile + source * state_size, in_tile & (source >= 0), 0.0)
    path = lists + tl.load(fields + PATH_START)
    path_len = tl.load(fields + PATH_LEN)
    steps_taken = path_len * 0
    for write in range(WRITES):
        stop = tl.load(fields + WRITE_STEPS + write)
        for step in range(steps_taken, tl.minimum(stop, path_len)):
            record = tl.load(path + step).to(tl.int64)
            key = tl.load(keys + record * (key_heads * key_dim), k < key_dim, 0.0)
            update = tl.load(updates + record * (value_heads * value_dim), v < value_dim, 0.0)
            state *= tl.exp(tl.load(record_log_decays + record * value_heads + head))
            state += key[:, None] * update[None, :]
        steps_taken = tl.maximum(steps_taken, path_len)
        if in_chunks:
            while steps_taken + CHUNK_ROWS <= stop:
                rows = row + tl.arange(0, CHUNK_ROWS)[:, None]
                chunk = load_rows(
                    rows,
                    mixed,
                    log_decays,
                    rates,
                    k[None, :],
                    v[None, :],
                    key_heads,
                    value_heads,
                    key_dim,
                    value_dim,
                )
                state, results = take_chunk(state, *chunk, precision)
                tl.store(outputs + rows * (value_heads * value_dim), results, v < value_dim)
                row += CHUNK_ROWS
                steps_taken += CHUNK_ROWS
        for _step in range(steps_taken, stop):
            query, key, value, log_decay, rate = load_rows(
                row, mixed, log_decays, rates, k, v, key_heads, value_heads, key_dim, value_dim
            )
            state, result, update = take_step(state, query, key, value, log_decay, rate)
            tl.store(outputs + row * (value_heads * value_dim), result, v < value_dim)
            row += 1
        steps_taken = stop
        destination = tl.load(fields + DESTINATIONS + write).to(tl.int64)
        if destination >= 0:
            tl.store(tile + destination * state_size, state, in_tile)

    # `branch` is the state after node `tip`. A child of that node goes on from it, and any other
    # node rebuilds its parent's state from the trunk's and its ancestors' records.
    nodes = lists + tl.load(fields + NODES_START)
    cached_nodes = tl.load(fields + CACHED_NODES)
    branch = state
    tip = cached_nodes * 0 - 1
    for node in range(cached_nodes, tl.load(fields + NUM_NODES)):
        ancestor = tl.load(nodes + node * NODE_FIELDS + 1)
        if ancestor != tip:
            # Other threads of this program have written those records.
            tl.debug_barrier()
            branch = tl.zeros([key_width, value_tile], tl.float32)
            weight = tl.full([], 1.0, tl.float32)
            while ancestor >= 0:
                record = tl.load(nodes + ancestor * NODE_FIELDS).to(tl.int64)
                key = tl.load(keys + record * (key_heads * key_dim), k < key_dim, 0.0)
                update = tl.load(updates + record * (value_heads * value_dim), v < value_dim, 0.0)
                branch += key[:, None] * (weight * update)[None, :]
                weight *= tl.exp(tl.load(record_log_decays + record * value_heads + head))
                ancestor = tl.load(nodes + ancestor * NODE_FIELDS + 1)
            branch += weight * state
        query, key, value, log_decay, rate = load_rows(
            row, mixed, log_decays, rates, k, v, key_heads, value_heads, key_dim, value_dim
        )
        branch, result, update = take_step(branch, query, key, value, log_decay, rate)
        tl.store(outputs + row * (value_heads * value_dim), result, v < value_dim)
        row += 1
        # Programs that share a key or a decay all write the same value, so none waits for another.
        record = tl.load(nodes + node * NODE_FIELDS).to(tl.int64)
        tl.store(keys + record * (key_heads * key_dim), key, k < key_dim)
        tl.store(updates + record * (value_heads * value_dim), update, v < value_dim)
        tl.store(record_log_decays + record * value_heads + head, log_decay)
        tip = cached_nodes * 0 + node
