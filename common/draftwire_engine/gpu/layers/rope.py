"""The kernel between the QKV product and attention: per-head norms, RoPE, and the cache write."""

from typing import Any

import torch
import triton
import triton.language as tl

from draftwire_engine.cache.kv_cache import PagedKV
from draftwire_engine.gpu.cache_kernels import write_slot


def rope_table(rotary_embedding: Any, length: int, dtype: torch.dtype) -> torch.Tensor:
    """Returns each position's cosines and then its sines, [length, head_dim].

    The model's own module computes them, so every kind of RoPE scaling comes out as it does there.
    """
    positions = torch.arange(length, device=rotary_embedding.inv_freq.device)
    cos, sin = rotary_embedding(positions.new_empty(0, dtype=dtype), positions[None])
    half = cos.shape[-1] // 2
    return torch.cat((cos[0, :, :half], sin[0, :, :half]), dim=1)


@triton.jit
def _rotate(
    heads: tl.tensor,  # [heads, 1]: where each begins
    present: tl.tensor,  # [heads, width]
    angles: tl.tensor,
    norm_weight: tl.tensor,
    epsilon: tl.tensor,
    dim: tl.constexpr,
) -> tl.tensor:
    """Returns some heads after their norm and RoPE, which pairs column i with i + dim / 2."""
    column = tl.arange(0, present.shape[1])
    half: tl.constexpr = dim // 2
    partner = (column + half) % dim
    values = tl.load(heads + column, present, 0.0).to(tl.float32)
    partners = tl.load(heads + partner, present, 0.0).to(tl.float32)
    if norm_weight is not None:
        scale = tl.rsqrt(tl.sum(values * values, 1) / dim + epsilon)[:, None]
        values *= scale * tl.load(norm_weight + column % dim).to(tl.float32)
        partners *= scale * tl.load(norm_weight + partner).to(tl.float32)
    cos = tl.load(angles + column % half).to(tl.float32)
    sin = tl.load(angles + half + column % half).to(tl.float32)
    return values * cos + partners * tl.where(column < half, -sin, sin)


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    query: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    slot_mapping: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    epsilon: tl.tensor,
    last_position: tl.tensor,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    group_width: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """A program serves one row and one key head, with the group of query heads that share it."""
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    angles = table + tl.minimum(tl.load(positions + row), last_position).to(tl.int64) * dim
    source = qkv + row * ((group + 2) * kv_heads * dim)
    column = tl.arange(0, width)

    member = tl.arange(0, group_width)[:, None]
    offsets = (kv_head * group + member) * dim
    present = (member < group) & (column < dim)
    queries = _rotate(source + offsets, present, angles, query_norm, epsilon, dim)
    destination = query + row * (group * kv_heads * dim) + offsets + column
    tl.store(destination, queries.to(query.dtype.element_ty), present)

    cache_slot = tl.load(slot_mapping + row)
    if cache_slot >= 0:
        key = source + (group * kv_heads + kv_head) * dim
        as_heads = key + tl.full([1, 1], 0, tl.int32)
        keys = _rotate(as_heads, (column < dim)[None, :], angles, key_norm, epsilon, dim)
        keys = tl.reshape(keys, (width,))
        values = tl.load(key + kv_heads * dim + column, column < dim, 0.0)
        write_slot(key_cache, value_cache, cache_slot, kv_head, keys, values, kv_heads, dim, dim)


def rotate_and_store(
    qkv: torch.Tensor,  # [rows, (num_heads + 2 * num_kv_heads) * head_dim]
    attention: Any,
    table: torch.Tensor,
    positions: torch.Tensor,  # [rows]
    cache: PagedKV,
    slot_mapping: torch.Tensor,  # [rows]
) -> torch.Tensor:
    """Caches the rows' keys and values, and returns their queries as [1, num_heads, rows, head_dim].

    `attention` is transformers' module, which in Qwen3 has a norm for queries and one for keys.
    """
    rows = len(qkv)
    _, kv_heads, _, dim = cache.keys.shape
    group = qkv.shape[1] // (kv_heads * dim) - 2
    query = qkv.new_empty(1, rows, group * kv_heads, dim)
    norms: tuple[object, ...] = (None, None, None)
    if hasattr(attention, "q_norm"):
        norms = (
            attention.q_norm.weight,
            attention.k_norm.weight,
            attention.q_norm.variance_epsilon,
        )
    _rotate_and_store[rows, kv_heads](
        qkv,
        query,
        *cache,
        slot_mapping,
        positions,
        table,
        *norms,
        len(table) - 1,
        kv_heads=kv_heads,
        group=group,
        dim=dim,
        group_width=triton.next_power_of_2(group),
        width=triton.next_power_of_2(dim),
        # A group of heads is a few hundred values.
        num_warps=1,
    )
    return query.transpose(1, 2)
