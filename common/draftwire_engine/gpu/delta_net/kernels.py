"""The gated delta net in Triton. delta_net/metadata.py defines the tables that it reads.

A program holds its tile of one head's state in registers, and takes the tokens one by one. So a
pass reads and writes each state once, however many tokens it commits and guesses it tries. No
argument changes with a batch's contents, so a graph can replay a launch.
"""

import triton
import triton.language as tl

from draftwire_engine.cache import states as state_cache
from draftwire_engine.delta_net import layer, metadata

WRITES = tl.constexpr(state_cache.WRITES)
NORM_EPSILON = tl.constexpr(layer.NORM_EPSILON)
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
def _unit_length(vector: tl.tensor) -> tl.tensor:
    return vector / tl.sqrt(tl.sum(vector * vector, 0) + NORM_EPSILON)


@triton.jit
def _take_step(
    state: tl.tensor,
    row: tl.tensor,
    output: tl.tensor,
    mixed: tl.tensor,
    log_decays: tl.tensor,
    rates: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    key_heads: tl.constexpr,
    value_heads: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Applies the delta rule to one row and stores its output. Returns the state, k, u and g."""
    head = tl.program_id(1)
    key_head = head // (value_heads // key_heads)
    row = row.to(tl.int64)
    queries = mixed + row * (2 * key_heads * key_dim + value_heads * value_dim)
    keys = queries + key_heads * key_dim
    values = keys + key_heads * key_dim
    query = _unit_length(tl.load(queries + key_head * key_dim + k, k < key_dim, 0.0))
    key = _unit_length(tl.load(keys + key_head * key_dim + k, k < key_dim, 0.0))
    value = tl.load(values + head * value_dim + v, v < value_dim, 0.0)
    log_decay = tl.load(log_decays + row * value_heads + head)
    rate = tl.load(rates + row * value_heads + head)

    state *= tl.exp(log_decay)
    update = rate * (value - tl.sum(key[:, None] * state, 0))
    state += key[:, None] * update[None, :]
    result = tl.sum(query[:, None] * state, 0) * key_dim**-0.5
    tl.store(output + (row * value_heads + head) * value_dim + v, result, v < value_dim)
    return state, key, update, log_decay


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
) -> None:
    """Advances each sequence's state over its path and its trunk, and then walks its tree.

    There is a program for each sequence, value head and tile of the value's elements.
    """
    fields = sequences + tl.program_id(0) * sequence_fields
    head = tl.program_id(1)
    first_row = tl.load(fields + FIRST_ROW)
    if first_row < 0:
        return
    k = tl.arange(0, key_width)
    v = tl.program_id(2) * value_tile + tl.arange(0, value_tile)
    # These point into the first state and the first record.
    tile = states + (head * key_dim + k[:, None]) * value_dim + v[None, :]
    in_tile = (k[:, None] < key_dim) & (v[None, :] < value_dim)
    keys = record_keys + head // (value_heads // key_heads) * key_dim + k
    updates = record_updates + head * value_dim + v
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
        for step in range(tl.maximum(steps_taken, path_len), stop):
            state, key, update, log_decay = _take_step(
                state,
                first_row + step - path_len,
                output,
                mixed,
                log_decays,
                rates,
                k,
                v,
                key_heads,
                value_heads,
                key_dim,
                value_dim,
            )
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
        branch, key, update, log_decay = _take_step(
            branch,
            first_row + steps_taken - path_len + node - cached_nodes,
            output,
            mixed,
            log_decays,
            rates,
            k,
            v,
            key_heads,
            value_heads,
            key_dim,
            value_dim,
        )
        # Programs that share a key or a decay all write the same value, so none waits for another.
        record = tl.load(nodes + node * NODE_FIELDS).to(tl.int64)
        tl.store(keys + record * (key_heads * key_dim), key, k < key_dim)
        tl.store(updates + record * (value_heads * value_dim), update, v < value_dim)
        tl.store(record_log_decays + record * value_heads + head, log_decay)
        tip = cached_nodes * 0 + node
