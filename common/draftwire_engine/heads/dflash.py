"""DFlash, which guesses a whole block of tokens in one pass, and DSpark, which builds on it.

The block is the newest token followed by mask tokens. It attends to a context whose keys and values
come straight from the target's hidden states. DSpark adds a correction for the token before each
guess, and an estimate of whether that guess will be accepted.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn

from draftwire_engine.attention.interface import Attention
from draftwire_engine.cache.spec import PagedKVSpec
from draftwire_engine.cache.writer import CacheWriter
from draftwire_engine.errors import UnsupportedFeatureError
from draftwire_engine.heads.modules import (
    DecoderLayer,
    Head,
    SelfAttention,
    read_layer_config,
    refuse_options,
    rms_norm,
    rotary_embedding,
    sliding_window_of,
)

# Options that published heads have, with the only value that is implemented.
_FIXED_OPTIONS = {
    "use_swa": False,
    "swa_window_size": 0,
    "attention_sink_bias": False,
    "attention_value_scale": 1,
    "is_neox_style": True,
    "markov_head_type": "vanilla",
}


@dataclass(frozen=True)
class DFlashConfig:
    """A DFlash or DSpark head's config.json, whatever its layout."""

    layer: Any
    taps: tuple[int, ...]
    draft_vocab_size: int
    block_size: int
    mask_token_id: int
    # Whether a row predicts the token after its own position, so that the first row counts too.
    is_shifted: bool
    # For each layer, whether a row of the block sees only the rows before it.
    is_causal: tuple[bool, ...]
    embedding_scale: float
    logit_scale: float
    logit_softcap: float  # 0 for none
    markov_rank: int  # 0 for no correction
    has_confidence: bool
    confidence_with_markov: bool

    @classmethod
    def read(cls, fields: Mapping[str, Any], is_dspark: bool) -> Self:
        options = {**fields, **(fields.get("dflash_config") or {})}
        refuse_options(options, _FIXED_OPTIONS)
        for name in ("block_size", "mask_token_id"):
            if not isinstance(options.get(name), int):
                raise UnsupportedFeatureError(f"its configuration has no {name}")
        layer = read_layer_config(fields.get("transformer_layer_config", fields))
        taps = options.get("aux_hidden_state_layer_ids")
        taps = taps or [layer_id + 1 for layer_id in options.get("target_layer_ids") or ()]
        markov_rank = options.get("markov_rank") or 0
        config = cls(
            layer=layer,
            taps=tuple(taps),
            draft_vocab_size=options.get("draft_vocab_size") or layer.vocab_size,
            block_size=options["block_size"],
            mask_token_id=options["mask_token_id"],
            is_shifted=options.get("sample_from_anchor", is_dspark),
            is_causal=tuple(
                _is_causal(options, layer, index) for index in range(layer.num_hidden_layers)
            ),
            embedding_scale=options.get("input_embedding_scale") or 1.0,
            logit_scale=options.get("output_multiplier") or 1.0,
            logit_softcap=options.get("final_logit_softcapping") or 0.0,
            markov_rank=markov_rank,
            has_confidence=bool(options.get("enable_confidence_head")),
            confidence_with_markov=bool(markov_rank and options.get("confidence_head_with_markov")),
        )
        if config.num_guesses < 1:
            raise UnsupportedFeatureError(f"a block_size of {config.block_size} holds no guess")
        if not 0 <= config.mask_token_id < layer.vocab_size:
            raise UnsupportedFeatureError("its mask_token_id is outside the vocabulary")
        return config

    @property
    def num_guesses(self) -> int:
        return self.block_size if self.is_shifted else self.block_size - 1


def _is_causal(options: Mapping[str, Any], layer: Any, index: int) -> bool:
    for name in ("is_causal", "causal"):
        if options.get(name) is not None:
            return bool(options[name])
    return bool(sliding_window_of(layer, index)) and not options.get("sliding_window_non_causal")


class DFlashHead(Head):
    """Fills a block with a stack of Qwen3's layers, whatever the target's family is."""

    def __init__(self, config: DFlashConfig, target_width: int) -> None:
        layer = config.layer
        super().__init__(layer.hidden_size, layer.vocab_size, config.draft_vocab_size)
        self.config = config
        self.fc = nn.Linear(len(config.taps) * target_width, self.width, bias=False)
        self.hidden_norm = rms_norm(layer)
        self.layers: Any = nn.ModuleList(map(self._layer, range(layer.num_hidden_layers)))
        self.norm = rms_norm(layer)
        self.rotary_emb = rotary_embedding(layer)

        # These are empty in DFlash.
        self.markov_head = nn.ModuleDict()
        self.confidence_head = nn.ModuleDict()
        if rank := config.markov_rank:
            self.markov_head["markov_w1"] = nn.Embedding(layer.vocab_size, rank)
            self.markov_head["markov_w2"] = nn.Linear(rank, config.draft_vocab_size, bias=False)
        if config.has_confidence:
            inputs = self.width + rank * config.confidence_with_markov
            self.confidence_head["proj"] = nn.Linear(inputs, 1)

    def _layer(self, index: int) -> DecoderLayer:
        config = self.config
        window = sliding_window_of(config.layer, index)
        if window and not config.is_causal[index]:
            # All rows look back from the block's last row, and the window ends before its first.
            window += config.block_size
        attention = SelfAttention(config.layer, index, self.width, window, has_qk_norm=True)
        return DecoderLayer(config.layer, attention)

    def cache_layers(self, dtype: torch.dtype) -> Mapping[int, PagedKVSpec]:
        """A layer that is not causal takes a block's rows as more heads. See `BlockRunner`."""
        specs = {}
        for index, layer in enumerate(self.layers):
            spec = layer.self_attn.cache_spec(dtype)
            folded = 1 if self.config.is_causal[index] else self.config.block_size
            specs[index] = replace(spec, num_heads=spec.num_heads * folded)
        return specs

    def project(self, taps: torch.Tensor) -> torch.Tensor:
        features: torch.Tensor = self.hidden_norm(self.fc(taps))
        return features

    def write_context(
        self,
        next_ids: torch.Tensor,
        features: torch.Tensor,
        positions: torch.Tensor,
        writer: CacheWriter,
    ) -> None:
        rope = self.rotary_emb(features, positions[None])
        for layer in self.layers:
            layer.self_attn.write(features, rope, writer)

    def fill(
        self, token_ids: torch.Tensor, positions: torch.Tensor, attention: Attention
    ) -> torch.Tensor:
        """Runs whole blocks, and returns the state behind each guess, [blocks, num_guesses, width]."""
        config = self.config
        hidden = self.embed_tokens(token_ids) * config.embedding_scale
        rope = self.rotary_emb(hidden, positions[None])
        for layer in self.layers:
            hidden = layer(hidden, rope, attention)
        blocks = hidden.view(-1, config.block_size, self.width)
        states: torch.Tensor = self.norm(blocks[:, -config.num_guesses :])
        return states

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.lm_head(states)
        if self.config.logit_scale != 1:
            logits *= self.config.logit_scale
        if cap := self.config.logit_softcap:
            logits = cap * torch.tanh(logits / cap)
        return logits

    def markov_bias(self, previous_ids: torch.Tensor) -> torch.Tensor:
        """Returns what to add to the logits of guesses that follow these tokens."""
        bias: torch.Tensor = self.markov_head["markov_w2"](
            self.markov_head["markov_w1"](previous_ids)
        )
        return bias

    def confidence(self, states: torch.Tensor, previous_ids: torch.Tensor) -> torch.Tensor:
        """Returns the log-odds that each guess is accepted if those before it are."""
        if self.config.confidence_with_markov:
            states = torch.cat((states, self.markov_head["markov_w1"](previous_ids)), dim=-1)
        log_odds: torch.Tensor = self.confidence_head["proj"](states)[:, 0]
        return log_odds
