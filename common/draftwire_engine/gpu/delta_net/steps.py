"""The delta rule for one row, and for a chunk of rows, as functions that a Triton kernel calls."""

import triton
import triton.language as tl

from draftwire_engine.delta_net import layer

NORM_EPSILON = tl.constexpr(layer.NORM_EPSILON)
# A chunk has 2**_CHUNK_LEVELS rows, which is the smallest size that `tl.dot` takes.
_CHUNK_LEVELS = tl.constexpr(4)
CHUNK_ROWS = tl.constexpr(16)


@triton.jit
def _unit_length(vectors: tl.tensor) -> tl.tensor:
    """Scales a vector, or each row of a matrix."""
    squares = tl.sum(vectors * vectors, len(vectors.shape) - 1, keep_dims=True)
    return vectors / tl.sqrt(squares + NORM_EPSILON)


@triton.jit
def load_rows(
    row: tl.tensor,
    mixed: tl.tensor,
    log_decays: tl.tensor,
    rates: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    key_heads: tl.constexpr,
    value_heads: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns q, k, v, g and beta for the program's head, of one row or of a column of rows."""
    head = tl.program_id(1)
    key_head = head // (value_heads // key_heads)
    queries = mixed + row * (2 * key_heads * key_dim + value_heads * value_dim)
    keys = queries + key_heads * key_dim
    values = keys + key_heads * key_dim
    query = _unit_length(tl.load(queries + key_head * key_dim + k, k < key_dim, 0.0))
    key = _unit_length(tl.load(keys + key_head * key_dim + k, k < key_dim, 0.0))
    value = tl.load(values + head * value_dim + v, v < value_dim, 0.0)
    log_decay = tl.load(log_decays + row * value_heads + head)
    rate = tl.load(rates + row * value_heads + head)
    return query * key_dim**-0.5, key, value, log_decay, rate


@triton.jit
def take_step(
    state: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_decay: tl.tensor,
    rate: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Applies the rule to one row. Returns the state, the output, and the update u."""
    state *= tl.exp(log_decay)
    update = rate * (value - tl.sum(key[:, None] * state, 0))
    state += key[:, None] * update[None, :]
    return state, tl.sum(query[:, None] * state, 0), update


@triton.jit
def take_chunk(
    state: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_decay: tl.tensor,
    rate: tl.tensor,
    precision: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Applies the rule to consecutive rows with matrix products, as delta_net/reference.py does.

    The inputs are [CHUNK_ROWS, ...]. Returns the state and the outputs.
    """
    i = tl.arange(0, CHUNK_ROWS)[:, None]
    j = tl.arange(0, CHUNK_ROWS)[None, :]
    # A weight of zero does not hide NaN, so a row that overflowed is cleared until the end.
    total = tl.sum(key, 1, keep_dims=True) + tl.sum(value, 1, keep_dims=True) + log_decay + rate
    finite = tl.abs(total) < float("inf")
    first_spoiled = tl.min(tl.where(finite, CHUNK_ROWS, i))
    key = tl.where(finite, key, 0.0)
    value = tl.where(finite, value, 0.0)
    rate = tl.where(finite, rate, 0.0)
    log_decay = tl.where(finite, log_decay, 0.0)

    totals = tl.cumsum(log_decay, 0)
    weights = tl.exp(tl.where(j <= i, totals - tl.trans(totals), float("-inf")))
    overlaps = rate * weights * tl.dot(key, tl.trans(key), input_precision=precision)
    # This inverts the unit triangle by diagonal blocks, whose size doubles each time.
    inverse = tl.where(i == j, 1.0, 0.0)
    for level in range(_CHUNK_LEVELS):
        corners = tl.where((i ^ j) >> level == 1, overlaps, 0.0)
        corners = tl.dot(inverse, corners, input_precision="ieee")
        inverse -= tl.dot(corners, inverse, input_precision="ieee")

    errors = rate * (value - tl.exp(totals) * tl.dot(key, state, input_precision=precision))
    updates = tl.dot(inverse, errors, input_precision=precision)
    scores = weights * tl.dot(query, tl.trans(key), input_precision=precision)
    results = tl.exp(totals) * tl.dot(query, state, input_precision=precision)
    results = tl.dot(scores, updates, results, input_precision=precision)

    last = tl.sum(log_decay)
    updates *= tl.exp(last - totals)
    state *= tl.where(first_spoiled < CHUNK_ROWS, float("nan"), tl.exp(last))
    state = tl.dot(tl.trans(key), updates, state, input_precision=precision)
    return state, tl.where(i < first_spoiled, results, float("nan"))
