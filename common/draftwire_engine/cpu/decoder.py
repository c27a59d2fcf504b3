"""A Llama-shaped model's whole forward pass as one native call."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

import torch

from draftwire_engine.attention.interface import LayerOptions
from draftwire_engine.batch import Batch
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.cpu.attention import NativeBatch, attention_layout
from draftwire_engine.cpu.library import DecoderLayout, LayerLayout
from draftwire_engine.cpu.packer import Packer

_MODEL_TYPES = {"llama", "mistral", "qwen2", "qwen3"}


def can_fuse(module: Any) -> bool:
    return module.config.model_type in _MODEL_TYPES and module.config.hidden_act == "silu"


class FusedDecoder:
    def __init__(self, module: Any, packer: Packer, options: Sequence[LayerOptions]) -> None:
        body = module.model
        self._decode = packer.kernels.decode
        self._options, self._heads = options, module.config.num_attention_heads
        self._embeddings = body.embed_tokens.weight
        self._owned: list[object] = []  # all that the layouts point to
        self._layers = (LayerLayout * len(body.layers))(
            *(self._pack_layer(layer, packer) for layer in body.layers)
        )
        head = packer.linears(module.lm_head)
        self._owned.append(head)
        self._layout = DecoderLayout(
            self._layers,
            self._address(body.norm.weight),
            self._address(body.rotary_emb.inv_freq),
            head.layout,
            len(body.layers),
            head.inputs,
            body.norm.variance_epsilon,
            body.rotary_emb.attention_scaling,
        )
        self._bound_cache: KVCache | None = None

    def _address(self, vector: torch.Tensor) -> int:
        self._owned.append(vector)
        return vector.data_ptr()

    def _pack_layer(self, layer: Any, packer: Packer) -> LayerLayout:
        attention, mlp = layer.self_attn, layer.mlp
        matrices = {
            "qkv": packer.linears(attention.q_proj, attention.k_proj, attention.v_proj),
            "attention_out": packer.linears(attention.o_proj),
            "gate_up": packer.linears(mlp.gate_proj, mlp.up_proj, gated=True),
            "down": packer.linears(mlp.down_proj),
        }
        self._owned.append(matrices)
        norms = {
            "attention_norm": layer.input_layernorm,
            "mlp_norm": layer.post_attention_layernorm,
        }
        if hasattr(attention, "q_norm"):
            norms |= {"query_norm": attention.q_norm, "key_norm": attention.k_norm}
        return LayerLayout(
            **{name: matrix.layout for name, matrix in matrices.items()},
            **{name: self._address(norm.weight) for name, norm in norms.items()},
        )

    def __call__(self, cache: KVCache, batch: Batch) -> torch.Tensor:
        if cache is not self._bound_cache:
            for index, options in enumerate(self._options):
                self._layers[index].attention = attention_layout(cache, index, self._heads, options)
            self._bound_cache = cache
        hidden = self._embeddings.index_select(0, torch.tensor(batch.token_ids)).float()
        native, kept = NativeBatch(batch), array("i", batch.logits_indices)
        logits = torch.empty(len(kept), self._layout.head.outputs, dtype=torch.float32)
        self._decode(
            self._layout,
            native.layout,
            hidden.data_ptr(),
            *kept.buffer_info(),
            logits.data_ptr(),
            torch.get_num_threads(),
        )
        return logits
