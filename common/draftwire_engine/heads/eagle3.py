"""EAGLE-3 (Li et al., 2025), in the layouts of its authors, SpecForge, speculators and DeepSpec."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from draftwire_engine.attention.interface import Attention
from draftwire_engine.cache.spec import PagedKVSpec
from draftwire_engine.cache.writer import CacheWriter
from draftwire_engine.heads.modules import (
    AutoregressiveHead,
    DecoderLayer,
    SelfAttention,
    read_layer_config,
    refuse_options,
    rms_norm,
    rotary_embedding,
    sliding_window_of,
)

_TAPS_KEY = "eagle_aux_hidden_state_layer_ids"
# Options that some trainers write, with the only value that is implemented.
_FIXED_OPTIONS = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_drafting": False,
    "parallel_draft_step": 1,
}


@dataclass(frozen=True)
class Eagle3Config:
    """An EAGLE-3 head's config.json, whatever its layout."""

    layer: Any
    taps: tuple[int, ...]
    draft_vocab_size: int
    norm_before_fc: bool  # one norm over all taps
    fc_norm: bool  # a norm for each tap
    norm_before_residual: bool
    norm_output: bool  # the next step reads the output after the final norm

    @classmethod
    def read(cls, fields: Mapping[str, Any], target_layers: int) -> Self:
        options = {**fields, **(fields.get("eagle_config") or {})}
        refuse_options(options, _FIXED_OPTIONS)
        layer = read_layer_config(fields.get("transformer_layer_config", fields))
        return cls(
            layer=layer,
            taps=_taps(fields, target_layers),
            draft_vocab_size=fields.get("draft_vocab_size") or layer.vocab_size,
            norm_before_fc=bool(options.get("norm_before_fc")),
            fc_norm=bool(options.get("fc_norm")),
            norm_before_residual=bool(options.get("norm_before_residual")),
            norm_output=bool(options.get("norm_output")),
        )


def _taps(fields: Mapping[str, Any], target_layers: int) -> tuple[int, ...]:
    if ids := fields.get(_TAPS_KEY):
        return tuple(ids)
    if ids := fields.get("target_layer_ids"):
        return tuple(layer_id + 1 for layer_id in ids)
    if ids := (fields.get("eagle_config") or {}).get(_TAPS_KEY):
        # This key is published in both conventions. SpecForge counts layers' outputs, and begins at 1.
        return tuple(layer_id + (ids[0] == 1) for layer_id in ids)
    return (2, target_layers // 2, target_layers - 3)


class _FirstLayer(DecoderLayer):
    """Its attention reads the token's embedding beside the feature."""

    def __init__(self, config: Any, attention: SelfAttention) -> None:
        super().__init__(config, attention)
        self.hidden_norm = rms_norm(config)

    def joined(self, embeddings: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        return torch.cat((self.input_layernorm(embeddings), self.hidden_norm(features)), dim=-1)


class Eagle3Head(AutoregressiveHead):
    """Fuses the taps into a feature, and runs a decoder layer on that and the next token."""

    def __init__(self, config: Eagle3Config, target_width: int) -> None:
        layer = config.layer
        super().__init__(layer.hidden_size, layer.vocab_size, config.draft_vocab_size)
        self._config = config
        self.has_one_layer = layer.num_hidden_layers == 1
        all_taps = len(config.taps) * target_width
        self.input_norm = rms_norm(layer, all_taps) if config.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(
            rms_norm(layer, target_width) for _ in config.taps if config.fc_norm
        )
        self.fc = nn.Linear(all_taps, self.width, bias=False)

        def attention(index: int, inputs: int) -> SelfAttention:
            window = sliding_window_of(layer, index)
            return SelfAttention(layer, index, inputs, window, layer.model_type == "qwen3")

        self.layers: Any = nn.ModuleList([_FirstLayer(layer, attention(0, 2 * self.width))])
        for index in range(1, layer.num_hidden_layers):
            self.layers.append(DecoderLayer(layer, attention(index, self.width)))
        self.norm = rms_norm(layer)
        self.rotary_emb = rotary_embedding(layer)

    def cache_layers(self, dtype: torch.dtype) -> Mapping[int, PagedKVSpec]:
        return {index: layer.self_attn.cache_spec(dtype) for index, layer in enumerate(self.layers)}

    def project(self, taps: torch.Tensor) -> torch.Tensor:
        taps = self.input_norm(taps)
        if self.fc_norm:
            each_tap = zip(self.fc_norm, taps.chunk(len(self.fc_norm), dim=-1), strict=True)
            taps = torch.cat([norm(tap) for norm, tap in each_tap], dim=-1)
        features: torch.Tensor = self.fc(taps)
        return features

    def write_context(
        self,
        next_ids: torch.Tensor,
        features: torch.Tensor,
        positions: torch.Tensor,
        writer: CacheWriter,
    ) -> None:
        (layer,) = self.layers
        joined = layer.joined(self.embed_tokens(next_ids), features)
        layer.self_attn.write(joined, self.rotary_emb(features, positions[None]), writer)

    def step(
        self,
        next_ids: torch.Tensor,
        features: torch.Tensor,
        positions: torch.Tensor,
        attention: Attention,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        first, *others = self.layers
        rope = self.rotary_emb(features, positions[None])
        joined = first.joined(self.embed_tokens(next_ids), features)
        residual = joined[:, self.width :] if self._config.norm_before_residual else features
        hidden = first.on_residual(residual, joined, rope, attention)
        for layer in others:
            hidden = layer(hidden, rope, attention)
        normed = self.norm(hidden)
        return normed, normed if self._config.norm_output else hidden
