"""What all draft heads share, and the Llama-style layers that EAGLE-3 and DFlash are made of.

Activations are [rows, width], with the rows of all requests laid end to end.
"""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import LlamaConfig, Qwen3Config
from transformers.models.llama.modeling_llama import (
    LlamaMLP,
    LlamaRMSNorm,
    LlamaRotaryEmbedding,
    rotate_half,
)

from draftwire_engine.attention.interface import Attention, LayerOptions
from draftwire_engine.cache.spec import PagedKVSpec
from draftwire_engine.cache.writer import CacheWriter
from draftwire_engine.errors import UnsupportedFeatureError

Rope = tuple[torch.Tensor, torch.Tensor]
"""The cosines and sines of the rows' positions, each [1, rows, head_dim]."""

_LAYER_CONFIGS: dict[str, Any] = {"llama": LlamaConfig, "qwen3": Qwen3Config}


class Head(nn.Module, abc.ABC):
    """A draft head. Its cache has one entry for each position that the target has run."""

    def __init__(self, width: int, vocab_size: int, draft_vocab_size: int) -> None:
        super().__init__()
        self.width = width
        self.embed_tokens = nn.Embedding(vocab_size, width)
        self.lm_head = nn.Linear(width, draft_vocab_size, bias=False)

    @abc.abstractmethod
    def cache_layers(self, dtype: torch.dtype) -> Mapping[int, PagedKVSpec]:
        """Returns what each of its layers caches."""

    @abc.abstractmethod
    def project(self, taps: torch.Tensor) -> torch.Tensor:
        """Turns the target's hidden states into the head's features."""

    @abc.abstractmethod
    def write_context(
        self,
        next_ids: torch.Tensor,
        features: torch.Tensor,
        positions: torch.Tensor,
        writer: CacheWriter,
    ) -> None:
        """Caches the entries of some positions. `next_ids` are the tokens that follow those."""


class AutoregressiveHead(Head):
    """A head that guesses one token with each step, as EAGLE-3 and MTP do.

    The entry at position t pairs the feature of t with token t + 1, and predicts token t + 2.
    """

    # False if a later layer's keys depend on attention, so that `write_context` is not enough.
    has_one_layer = True

    @abc.abstractmethod
    def step(
        self,
        next_ids: torch.Tensor,
        features: torch.Tensor,
        positions: torch.Tensor,
        attention: Attention,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the input of `lm_head`, and the features that stand in for the target's next."""


def read_layer_config(fields: Mapping[str, Any]) -> Any:
    """Returns the transformers configuration of a head's layers."""
    model_type = fields.get("model_type", "llama")
    if model_type not in _LAYER_CONFIGS:
        raise UnsupportedFeatureError(f"its layers are of type {model_type}, not llama or qwen3")
    config = _LAYER_CONFIGS[model_type].from_dict(dict(fields))
    factors = (
        fields.get("partial_rotary_factor"),
        config.rope_parameters.get("partial_rotary_factor"),
    )
    if any(factor not in (None, 1) for factor in factors):
        raise UnsupportedFeatureError("its option partial_rotary_factor is not implemented")
    # Qwen3's class would drop the window unless use_sliding_window is set too.
    config.sliding_window = fields.get("sliding_window")
    config.mlp_bias = bool(fields.get("mlp_bias"))
    return config


def refuse_options(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Raises if an option that is only implemented for its default has another value."""
    for name, default in defaults.items():
        if options.get(name) not in (None, default):
            raise UnsupportedFeatureError(f"its option {name}={options[name]!r} is not implemented")


def sliding_window_of(config: Any, layer_index: int) -> int:
    layer_types = getattr(config, "layer_types", None)
    is_sliding = bool(layer_types) and config.layer_types[layer_index] == "sliding_attention"
    return (config.sliding_window or 0) if is_sliding else 0


def rms_norm(config: Any, width: int | None = None) -> nn.Module:
    return LlamaRMSNorm(width or config.hidden_size, config.rms_norm_eps)


def rotary_embedding(config: Any) -> nn.Module:
    """Its frequencies are computed and not loaded, so it is real even in a head that has no weights yet."""
    with torch.device("cpu"):
        return LlamaRotaryEmbedding(config)


class SelfAttention(nn.Module):
    """Grouped-query attention with RoPE, whose input may be wider than its output."""

    def __init__(
        self, config: Any, index: int, inputs: int, sliding_window: int, has_qk_norm: bool
    ) -> None:
        super().__init__()
        self._index = index
        self._head_dim: int = config.head_dim
        self._num_heads: int = config.num_attention_heads
        self._num_kv_heads: int = config.num_key_value_heads
        self._options = LayerOptions(self._head_dim**-0.5, sliding_window, softcap=0.0)
        bias = config.attention_bias
        self.q_proj = nn.Linear(inputs, self._num_heads * self._head_dim, bias)
        self.k_proj = nn.Linear(inputs, self._num_kv_heads * self._head_dim, bias)
        self.v_proj = nn.Linear(inputs, self._num_kv_heads * self._head_dim, bias)
        self.o_proj = nn.Linear(self._num_heads * self._head_dim, config.hidden_size, bias)
        self.q_norm = rms_norm(config, self._head_dim) if has_qk_norm else nn.Identity()
        self.k_norm = rms_norm(config, self._head_dim) if has_qk_norm else nn.Identity()

    def cache_spec(self, dtype: torch.dtype) -> PagedKVSpec:
        size = self._head_dim
        window = self._options.sliding_window
        return PagedKVSpec(self._num_heads, self._num_kv_heads, size, size, dtype, window)

    def forward(self, hidden: torch.Tensor, rope: Rope, attention: Attention) -> torch.Tensor:
        query = _rotated(self.q_norm(self._heads(self.q_proj(hidden))), rope)
        key, value = self._key_and_value(hidden, rope)
        mixed = attention(self._index, query, key, value, self._options)
        output: torch.Tensor = self.o_proj(mixed[0].flatten(1))
        return output

    def write(self, hidden: torch.Tensor, rope: Rope, writer: CacheWriter) -> None:
        """Caches the rows' keys and values, and computes nothing else."""
        writer.write(self._index, *self._key_and_value(hidden, rope))

    def _key_and_value(self, hidden: torch.Tensor, rope: Rope) -> tuple[torch.Tensor, torch.Tensor]:
        key = _rotated(self.k_norm(self._heads(self.k_proj(hidden))), rope)
        return key, self._heads(self.v_proj(hidden)).transpose(0, 1)[None]

    def _heads(self, projected: torch.Tensor) -> torch.Tensor:
        return projected.view(len(projected), -1, self._head_dim)


def _rotated(heads: torch.Tensor, rope: Rope) -> torch.Tensor:
    """Takes [rows, heads, head_dim], and returns [1, heads, rows, head_dim]."""
    cosines, sines = rope
    heads = heads.transpose(0, 1)[None]
    rotated: torch.Tensor = heads * cosines + rotate_half(heads) * sines
    return rotated


class DecoderLayer(nn.Module):
    """A pre-norm layer of attention and a gated MLP."""

    def __init__(self, config: Any, attention: SelfAttention) -> None:
        super().__init__()
        self.input_layernorm = rms_norm(config)
        self.self_attn = attention
        self.post_attention_layernorm = rms_norm(config)
        self.mlp = LlamaMLP(config)

    def forward(self, hidden: torch.Tensor, rope: Rope, attention: Attention) -> torch.Tensor:
        return self.on_residual(hidden, self.input_layernorm(hidden), rope, attention)

    def on_residual(
        self, residual: torch.Tensor, normed: torch.Tensor, rope: Rope, attention: Attention
    ) -> torch.Tensor:
        """Runs the layer from behind its first norm."""
        hidden = residual + self.self_attn(normed, rope, attention)
        output: torch.Tensor = hidden + self.mlp(self.post_attention_layernorm(hidden))
        return output
