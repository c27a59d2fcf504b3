"""Compares the layers' kernels with torch, on a model's own weights and random activations.

Each function raises `RuntimeError` at the first difference. None uses a collective.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from draftwire_engine.cache.blocks import BLOCK_SLOTS
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.cache.spec import CacheSpec
from draftwire_engine.devices import is_gpu
from draftwire_engine.gpu.layers import activations, experts, products
from draftwire_engine.gpu.layers.decoder import FusedForward, FusedLayer
from draftwire_engine.gpu.layers.rope import rotate_and_store
from draftwire_engine.quantization import layers as reference_layers
from draftwire_engine.quantization import weight as reference
from draftwire_engine.quantization.weight import Format, Inputs, Weight

# The largest relative error that any row may have. FP8 rounds a value by up to 1/16.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_FP8_TOLERANCE = 0.08
# Enough for kernels that treat every row alike.
_FEW_ROWS = 3


def _random(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(rows + columns)
    return torch.randn(rows, columns, generator=generator).to(device, dtype)


def _compare(what: str, actual: torch.Tensor, expected: torch.Tensor, is_fp8: bool = False) -> None:
    tolerance = _FP8_TOLERANCE if is_fp8 else _TOLERANCES[expected.dtype]
    expected = expected.float().flatten(1)
    errors = (actual.float().flatten(1) - expected).norm(dim=1)
    error = float((errors / expected.norm(dim=1).clamp(min=1e-12)).max())
    # Written this way round so that NaN fails too.
    if not error <= tolerance:
        raise RuntimeError(f"{what} differs from torch by {error:.2g}")


def _compare_inputs(what: str, actual: Inputs, expected: torch.Tensor) -> None:
    _compare(what, actual.dequantize(), expected, is_fp8=actual.scales is not None)


def _row_counts(device: torch.device) -> Sequence[int]:
    """Returns a count that ends inside each tile. Triton's interpreter is too slow for more than one."""
    return [tile.rows - 1 for tile in products.TILES] if is_gpu(device) else [_FEW_ROWS]


def _signature(weight: Weight) -> tuple[object, ...]:
    """Returns what decides which compiled kernel multiplies by `weight`."""
    return weight.kind, weight.values.shape, weight.block_rows


def check_products(
    weights: Iterable[Weight],
    dtype: torch.dtype,
    multiply: Callable[[Inputs, Weight], torch.Tensor] = products.multiply,
) -> None:
    """Checks `multiply`, and the rounding of its inputs, on one weight of each shape and format."""
    for weight in {_signature(weight): weight for weight in weights}.values():
        device = weight.values.device
        for rows in _row_counts(device):
            hidden = _random(rows, weight.inputs, dtype, device)
            inputs = activations.inputs_for(weight, hidden)
            _compare_inputs("the rounding of inputs", inputs, hidden)
            _compare(
                f"the product of {rows} rows and a {weight.format.value} weight",
                multiply(inputs, weight),
                reference.multiply(inputs, weight),
                is_fp8=weight.format is Format.FP8,
            )


def check_experts(layers: Iterable[Any], dtype: torch.dtype) -> None:
    """Checks one layer of experts of each class, shape and format."""
    distinct = {(type(layer), _signature(Weight.of(layer, "down_proj"))): layer for layer in layers}
    for layer in distinct.values():
        down = Weight.of(layer, "down_proj")
        device = down.values.device
        count = experts.experts_on_all_ranks(layer)
        # With the model's own number, the check compiles the kernels that serving will launch.
        top_k = getattr(layer.config, "num_experts_per_tok", None) or min(2, count)
        for rows_each in _row_counts(device):
            rows = rows_each * count // top_k
            hidden = _random(rows, down.outputs, dtype, device)
            scores, chosen = _random(rows, count, torch.float32, device).softmax(1).topk(top_k)
            chosen = chosen.clamp(max=len(down.values))
            _compare(
                f"a mixture of {rows} rows",
                experts.apply_experts(layer, hidden, chosen, scores),
                reference_layers.apply_experts(layer, hidden, chosen, scores),
                is_fp8=down.format is Format.FP8,
            )


def check_fused_layers(forward: FusedForward, spec: CacheSpec, dtype: torch.dtype) -> None:
    """Checks the kernels of the first layer, and the products of all."""
    layer = forward.layers[0]
    device = forward.rope_table.device
    norm = layer.module.input_layernorm
    residual, update = _random(2 * _FEW_ROWS, layer.qkv.inputs, dtype, device).chunk(2)
    normed, total = activations.add_and_norm(layer.qkv, norm, residual, update)
    _compare("the residual add", total, residual + update)
    _compare_inputs("the norm", normed, norm(residual + update))

    gate_up = _random(_FEW_ROWS, layer.gate_up.outputs, dtype, device)
    gate, up = gate_up.chunk(2, dim=1)
    _compare_inputs("SwiGLU", activations.Gate()(layer.down, gate_up), F.silu(gate) * up)

    one_layer = CacheSpec({0: spec.first_layer}, transposed_keys=False)
    _check_rope(forward, layer, KVCache(one_layer, 2, device), dtype)
    weights = [
        weight
        for each in forward.layers
        for weight in (each.qkv, each.attention_output, each.gate_up, each.down)
    ]
    check_products([*weights, forward.head], dtype, forward.multiply)


def _check_rope(
    forward: FusedForward, layer: FusedLayer, cache: KVCache, dtype: torch.dtype
) -> None:
    table = forward.rope_table
    attention = layer.module.self_attn
    paged = cache.layers[0]
    _, kv_heads, _, dim = paged.keys.shape
    positions = torch.tensor([0, len(table) // 2, len(table) - 1], device=cache.device).int()
    slots = torch.tensor([BLOCK_SLOTS + 5, 0, 9], device=cache.device).int()
    qkv = _random(len(slots), layer.qkv.outputs, dtype, cache.device)
    actual = rotate_and_store(qkv, attention, table, positions, paged, slots)

    heads = qkv.unflatten(1, (-1, dim))  # [rows, heads, dim]
    query, key, value = heads.tensor_split((-2 * kv_heads, -kv_heads), dim=1)
    if hasattr(attention, "q_norm"):
        query = attention.q_norm(query)
        key = attention.k_norm(key)
    cos, sin = forward.module.model.rotary_emb(qkv, positions[None])
    query, key = apply_rotary_pos_emb(query, key, cos[0], sin[0])
    _compare("RoPE", actual[0].transpose(0, 1), query)
    for what, cached, expected in (("key", paged.keys, key), ("value", paged.values, value)):
        written = cached.float()[slots // BLOCK_SLOTS, :, slots % BLOCK_SLOTS]
        _compare(f"the cached {what}", written, expected, is_fp8=cached.itemsize == 1)
