"""The multi-token prediction (MTP) layer that some targets carry in their own checkpoint.

It is one more layer of the target's own kind. So it is loaded as a model of the target's family that
has one layer, and transformers supplies its attention, its experts and its norms.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from draftwire_engine.attention.interface import Attention, LayerOptions
from draftwire_engine.cache.spec import PagedKVSpec
from draftwire_engine.cache.writer import CacheWriter
from draftwire_engine.errors import UnsupportedFeatureError
from draftwire_engine.heads.modules import AutoregressiveHead

# The families that store it as one more of their layers, and those that store it under "mtp.".
_APPENDED = ("deepseek_v3", "glm4_moe")
_PREFIXED = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
# The one-layer model's own embedding and output head are never used, so they are this small.
_UNUSED_VOCAB_SIZE = 8


@dataclass(frozen=True)
class MtpLayout:
    """The names of an MTP layer's tensors in its checkpoint."""

    layer_prefix: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    output_norm: str

    @classmethod
    def of(cls, config: Any) -> Self:
        if config.model_type in _PREFIXED:
            names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
            return cls("mtp.layers.0.", *(f"mtp.{name}.weight" for name in names))
        if config.model_type in _APPENDED:
            prefix = f"model.layers.{config.num_hidden_layers}."
            names = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
            return cls(prefix, *(f"{prefix}{name}.weight" for name in names))
        families = ", ".join((*_APPENDED, *_PREFIXED))
        raise UnsupportedFeatureError(
            f"MTP is implemented for {families}, and the target is a {config.model_type}"
        )

    @property
    def outer_names(self) -> tuple[str, ...]:
        """The tensors around the decoder layer."""
        return (self.embedding_norm, self.hidden_norm, self.projection, self.output_norm)

    def is_in_layer(self, name: str) -> bool:
        """Copies of the target's embedding and output head may lie under the same prefix."""
        is_copy = name.removeprefix(self.layer_prefix).startswith(("embed_tokens.", "shared_head."))
        return name.startswith(self.layer_prefix) and name not in self.outer_names and not is_copy


class MtpHead(AutoregressiveHead):
    """Joins the target's last state to the next token's embedding, and runs one layer on them."""

    def __init__(
        self,
        config: Any,
        layout: MtpLayout,
        tensors: Mapping[str, torch.Tensor],
        dtype: torch.dtype,
    ) -> None:
        """The embedding and the output head are left without weights, to be borrowed."""
        width = config.hidden_size
        with torch.device("meta"):
            super().__init__(width, config.vocab_size, config.vocab_size)
            self.projection = nn.Linear(2 * width, width, bias=False)
        self.decoder = _one_layer_model(config, layout, tensors, dtype)
        # Copies have the family's own kind of norm, such as Qwen's, which scales by 1 + weight.
        self.embedding_norm = copy.deepcopy(self.decoder.model.norm)
        self.hidden_norm = copy.deepcopy(self.decoder.model.norm)
        for name in ("embedding_norm", "hidden_norm", "projection"):
            weight = tensors[getattr(layout, name)]
            getattr(self, name).load_state_dict({"weight": weight}, assign=True)
        # The loader learns these by probing `decoder`.
        self.probed_layers: Mapping[int, PagedKVSpec] = {}

    def cache_layers(self, dtype: torch.dtype) -> Mapping[int, PagedKVSpec]:
        return self.probed_layers

    def project(self, taps: torch.Tensor) -> torch.Tensor:
        return taps

    def _joined(self, next_ids: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        embeddings = self.embedding_norm(self.embed_tokens(next_ids))
        joined = torch.cat((embeddings, self.hidden_norm(features)), dim=-1)
        hidden: torch.Tensor = self.projection(joined)[None]
        return hidden

    def write_context(
        self,
        next_ids: torch.Tensor,
        features: torch.Tensor,
        positions: torch.Tensor,
        writer: CacheWriter,
    ) -> None:
        body = self.decoder.model
        (layer,) = body.layers
        hidden = self._joined(next_ids, features)
        layer.self_attn(
            hidden_states=layer.input_layernorm(hidden),
            position_embeddings=body.rotary_emb(hidden, positions[None]),
            attention_mask=None,
            paged_attention=partial(_only_write, writer),
        )

    def step(
        self,
        next_ids: torch.Tensor,
        features: torch.Tensor,
        positions: torch.Tensor,
        attention: Attention,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        normed = self.decoder.model(
            inputs_embeds=self._joined(next_ids, features),
            position_ids=positions[None],
            use_cache=False,
            paged_attention=attention,
        ).last_hidden_state[0]
        return normed, normed


def _only_write(
    writer: CacheWriter,
    layer_index: int,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    options: LayerOptions,
) -> torch.Tensor:
    """An attention backend for a layer whose output will not be read."""
    writer.write(layer_index, key, value)
    _, num_heads, rows, _ = query.shape
    return query.new_zeros(1, rows, num_heads, value.shape[3])


def _one_layer_config(target: Any) -> Any:
    """An MTP layer has full attention, and experts if the target has any."""
    fields = target.to_dict()
    fields.pop("quantization_config", None)
    overrides = {
        "num_hidden_layers": 1,
        "layer_types": ["full_attention"],
        "first_k_dense_replace": 0,
        "mlp_only_layers": [],
        "decoder_sparse_step": 1,
        "vocab_size": _UNUSED_VOCAB_SIZE,
        "tie_word_embeddings": False,
        "output_router_logits": False,
        "return_dict": True,
    }
    fields |= {name: value for name, value in overrides.items() if name in fields}
    fields |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    return type(target).from_dict(fields)


def _one_layer_model(
    target: Any, layout: MtpLayout, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype
) -> Any:
    config = _one_layer_config(target)
    state = {
        f"model.layers.0.{name.removeprefix(layout.layer_prefix)}": tensor
        for name, tensor in tensors.items()
        if layout.is_in_layer(name)
    }
    state["model.norm.weight"] = tensors[layout.output_norm]
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        state[name] = torch.ones(_UNUSED_VOCAB_SIZE, config.hidden_size, dtype=dtype)
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=dtype,
        attn_implementation="eager",
        output_loading_info=True,
    )
    for key, problem in (("missing_keys", "lacks"), ("unexpected_keys", "has the unknown tensor")):
        if report[key]:
            name = min(report[key]).replace("model.layers.0.", layout.layer_prefix)
            raise UnsupportedFeatureError(f"it {problem} {name}")
    return model
