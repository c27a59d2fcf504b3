"""Adapters for the attention layers that need more than their queries, keys and values cached.

Each changes one stock layer in place, and leaves what the layer computes as it was.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from draftwire_engine.attention.interface import Attention, LayerOptions, set_adapter

# The keyword under which Llama 4's attention gets each row's position.
_POSITIONS = "row_positions"


def adapt_layers(module: nn.Module) -> None:
    """Gives an adapter to each layer of `module` that needs one.

    From then on those layers run only on the engine's attention.
    """
    for layer in list(module.modules()):
        if type(layer).__name__ == "Llama4TextDecoderLayer":
            _adapt_llama4(layer)
        elif hasattr(layer, "expand_kv") and hasattr(layer, "kv_b_proj"):
            _adapt_latent(layer)


@dataclass(frozen=True)
class LatentAdapter:
    """Multi-head latent attention (MLA) that attends over the latent itself.

    The stock layer expands each token's latent into a key and a value for every head. Both
    expansions are linear, so the key's is applied to the query, and the value's to the output.
    All heads then share one cached vector: the latent, followed by the key's rotary part.
    """

    key_expansion: torch.Tensor  # [num_heads, nope_dim, rank]
    value_expansion: torch.Tensor  # [num_heads, rank, value_dim]

    def __call__(
        self,
        attention: Attention,
        layer_index: int,
        query: torch.Tensor,  # [1, num_heads, rows, nope_dim + rope_dim]
        key: torch.Tensor,  # [1, 1, rows, rank + rope_dim]
        value: torch.Tensor,  # [1, 1, rows, rank]
        options: LayerOptions,
        keywords: dict[str, Any],
    ) -> torch.Tensor:
        nope_dim = self.key_expansion.shape[1]
        absorbed = query[..., :nope_dim] @ self.key_expansion
        query = torch.cat((absorbed, query[..., nope_dim:]), dim=-1)
        mixed = attention(layer_index, query, key, value, options)  # [1, rows, num_heads, rank]
        return (mixed.transpose(1, 2) @ self.value_expansion).transpose(1, 2)


def _unexpanded(latent: torch.Tensor, rotary: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Stands in for the layer's `expand_kv`. The value is a view of the key, as the probe sees."""
    key = torch.cat((latent, rotary), dim=-1)
    return key, key[..., : latent.shape[-1]]


def _adapt_latent(layer: Any) -> None:
    norm_weight = layer.kv_a_layernorm.weight
    identity = torch.eye(layer.kv_lora_rank, dtype=norm_weight.dtype, device=norm_weight.device)
    # Projecting the identity yields this rank's weights, however they are quantised or sharded.
    weights = layer.kv_b_proj(identity[None])[0]  # [rank, num_heads * (nope_dim + value_dim)]
    sizes = (layer.qk_nope_head_dim, layer.v_head_dim)
    to_keys, to_values = weights.unflatten(1, (-1, sum(sizes))).transpose(0, 1).split(sizes, dim=2)
    set_adapter(layer, LatentAdapter(to_keys.mT.contiguous(), to_values.contiguous()))
    layer.expand_kv = _unexpanded
    del layer.kv_b_proj


@dataclass(frozen=True)
class Llama4Adapter:
    """Llama 4's attention: in chunks, or with queries that are scaled up at distant positions.

    The stock layer gets its chunks from a mask, and takes a row's index in the batch for its
    position. Neither holds in a ragged batch.
    """

    chunk_size: int  # 0 for none
    # Queries are scaled by 1 + attn_scale * log(1 + floor((position + 1) / floor_scale)).
    attn_scale: float  # 0 for none
    floor_scale: int

    def __call__(
        self,
        attention: Attention,
        layer_index: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        options: LayerOptions,
        keywords: dict[str, Any],
    ) -> torch.Tensor:
        if self.attn_scale:
            steps = (keywords[_POSITIONS] + 1) // self.floor_scale  # [1, rows]
            scales = 1 + self.attn_scale * steps.float().log1p()
            query = (query * scales[:, None, :, None]).to(query.dtype)
        options = replace(options, chunk_size=self.chunk_size)
        return attention(layer_index, query, key, value, options)


def _pass_positions_on(
    layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The decoder layer keeps `position_ids` to itself, and hands on any keyword that it does not know."""
    return arguments, keywords | {_POSITIONS: keywords["position_ids"]}


def _adapt_llama4(decoder_layer: Any) -> None:
    layer = decoder_layer.self_attn
    is_chunked = layer.config.layer_types[layer.layer_idx] == "chunked_attention"
    is_scaled = layer.attn_temperature_tuning and not layer.use_rope
    adapter = Llama4Adapter(
        chunk_size=layer.config.attention_chunk_size if is_chunked else 0,
        attn_scale=layer.attn_scale if is_scaled else 0.0,
        floor_scale=layer.floor_scale,
    )
    set_adapter(layer, adapter)
    if is_scaled:
        layer.attn_temperature_tuning = False
        decoder_layer.register_forward_pre_hook(_pass_positions_on, with_kwargs=True)
