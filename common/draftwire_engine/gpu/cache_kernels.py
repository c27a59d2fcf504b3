"""The Triton kernels that write the paged cache: new keys and values, and moves of accepted paths.

A cache is [blocks, kv_heads, BLOCK_SLOTS, dim]. A width is a dim that is padded to a power of two.
"""

import triton
import triton.language as tl

from draftwire_engine.cache import blocks

BLOCK_SLOTS = tl.constexpr(blocks.BLOCK_SLOTS)
# The largest values of the two FP8 types. MI300's has one binade less.
_MAX_E4M3 = tl.constexpr(448.0)
_MAX_E4M3_FNUZ = tl.constexpr(240.0)


@triton.jit
def _saturated(numbers: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    """Clamps to the range of an FP8 type, and keeps NaN."""
    return tl.where(numbers > limit, limit, tl.where(numbers < -limit, -limit, numbers))


@triton.jit
def write_slot(
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    cache_slot: tl.tensor,
    head: tl.tensor,
    keys: tl.tensor,  # [key_width]
    values: tl.tensor,  # [value_width], with zeros as padding
    kv_heads: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    latent: tl.constexpr = False,
) -> None:
    """Writes one head's key and value into a physical slot, in the cache's type.

    A `latent` value is the start of its key, so only the key is written.
    """
    keys = keys.to(tl.float32)
    values = values.to(tl.float32)
    if key_cache.dtype.element_ty == tl.float8e4nv:
        keys = _saturated(keys, _MAX_E4M3)
        values = _saturated(values, _MAX_E4M3)
    if key_cache.dtype.element_ty == tl.float8e4b8:
        keys = _saturated(keys, _MAX_E4M3_FNUZ)
        values = _saturated(values, _MAX_E4M3_FNUZ)

    k = tl.arange(0, keys.shape[0])
    v = tl.arange(0, values.shape[0])
    block = cache_slot.to(tl.int64) // BLOCK_SLOTS
    line = (block * kv_heads + head) * BLOCK_SLOTS + cache_slot % BLOCK_SLOTS
    # A weight of zero does not hide NaN. So a value that overflowed is cleared and its key made NaN,
    # which spoils only the rows that see it.
    finite = tl.abs(values) < float("inf")
    spoiled = tl.min(finite.to(tl.int32), 0) == 0
    if latent:
        keys = tl.where(spoiled, tl.where(k < value_dim, 0.0, float("nan")), keys)
    else:
        keys = tl.where(spoiled, float("nan"), keys)
        tl.store(value_cache + line * value_dim + v, tl.where(finite, values, 0.0), v < value_dim)
    tl.store(key_cache + line * key_dim + k, keys, k < key_dim)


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
    latent: tl.constexpr,
) -> None:
    """Writes the new keys and values into the cache, with a program for each row and key head."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64)
    cache_slot = tl.load(slot_mapping + row)
    if cache_slot >= 0:
        k = tl.arange(0, key_width)
        v = tl.arange(0, value_width)
        keys = tl.load(key + head * key_head_stride + row * key_row_stride + k, k < key_dim, 0.0)
        values = tl.load(
            value + head * value_head_stride + row * value_row_stride + v, v < value_dim, 0.0
        )
        write_slot(
            key_cache,
            value_cache,
            cache_slot,
            head,
            keys,
            values,
            kv_heads,
            key_dim,
            value_dim,
            latent,
        )


@triton.jit(do_not_specialize=["move_count", "block_count"])
def move(
    stack: tl.tensor,  # [layers, blocks, kv_heads, BLOCK_SLOTS, dim]
    held: tl.tensor,  # [layers, kv_heads, moves, dim]
    moves: tl.tensor,  # [moves, 2]: from and to, as physical slots
    move_count: tl.tensor,
    block_count: tl.tensor,
    kv_heads: tl.constexpr,
    dim: tl.constexpr,
    width: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """Copies slots within a stack of caches, with a program for each layer and key head.

    A move may overwrite another's source, so all sources are first copied to `held`.
    """
    layer = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    column = tl.arange(0, width)[None, :]
    for writes in tl.static_range(2):
        for first in range(0, move_count, step):
            index = first + tl.arange(0, step)[:, None]
            slot = tl.load(moves + 2 * index + writes, index < move_count, 0)
            block = layer * block_count + slot // BLOCK_SLOTS
            line = (block * kv_heads + head) * BLOCK_SLOTS + slot % BLOCK_SLOTS
            in_cache = stack + line * dim + column
            in_held = held + ((layer * kv_heads + head) * move_count + index) * dim + column
            present = (index < move_count) & (column < dim)
            if writes:
                tl.store(in_cache, tl.load(in_held, present), present)
            else:
                tl.store(in_held, tl.load(in_cache, present), present)
        tl.debug_barrier()
