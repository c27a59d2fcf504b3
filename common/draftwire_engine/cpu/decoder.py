"""The fused decoder: the whole forward pass of a Llama-shaped model as one native call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from draftwire_accept.ragged import Ints
from draftwire_engine import families
from draftwire_engine.attention.interface import LayerOptions
from draftwire_engine.batch import Batch
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.cpu.attention import NativeBatch, attention_layout
from draftwire_engine.cpu.library import DecoderLayout, LayerLayout
from draftwire_engine.cpu.packer import Packer


def can_fuse(module: Any) -> bool:
    return (
        families.has_fused_decoder(module.config.model_type) and module.config.hidden_act == "silu"
    )


class FusedDecoder:
    """A `Forward` that packs a transformers model's weights, and runs csrc/decoder.cpp on them."""

    def __init__(
        self, module: Any, packer: Packer, layer_options: Mapping[int, LayerOptions]
    ) -> None:
        body = module.model
        self._decode = packer.kernels.decode
        self._layer_options = layer_options
        self._embeddings = body.embed_tokens.weight
        # The layouts hold raw pointers, so everything that they point to is kept here.
        self._keep_alive: list[object] = []
        self._layers = (LayerLayout * len(body.layers))(
            *(self._pack_layer(layer, packer) for layer in body.layers)
        )
        head = packer.pack_linears(module.lm_head)
        self._keep_alive.append(head)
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
        self._keep_alive.append(vector)
        return vector.data_ptr()

    def _pack_layer(self, layer: Any, packer: Packer) -> LayerLayout:
        attention = layer.self_attn
        mlp = layer.mlp
        matrices = {
            "qkv": packer.pack_linears(attention.q_proj, attention.k_proj, attention.v_proj),
            "attention_out": packer.pack_linears(attention.o_proj),
            "gate_up": packer.pack_linears(mlp.gate_proj, mlp.up_proj, gated=True),
            "down": packer.pack_linears(mlp.down_proj),
        }
        self._keep_alive.append(matrices)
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
            for index, options in self._layer_options.items():
                self._layers[index].attention = attention_layout(cache, index, options)
            self._bound_cache = cache
        wanted = batch.logits_indices
        if (wanted[1:] > wanted[:-1]).all():
            return self._run(batch, wanted)
        ascending, order = np.unique(wanted, return_inverse=True)
        return self._run(batch, ascending)[torch.from_numpy(order)]

    def _run(self, batch: Batch, logits_indices: Ints) -> torch.Tensor:
        """`logits_indices` must ascend, since the kernel moves those rows to the front in place."""
        # [rows, hidden_size]
        hidden = self._embeddings.index_select(0, torch.from_numpy(batch.token_ids)).float()
        native_batch = NativeBatch(batch)
        logits_indices = logits_indices.astype(np.int32)
        logits = torch.empty(len(logits_indices), self._layout.head.outputs, dtype=torch.float32)
        self._decode(
            self._layout,
            native_batch.layout,
            hidden.data_ptr(),
            logits_indices.ctypes.data,
            len(logits_indices),
            logits.data_ptr(),
            torch.get_num_threads(),
        )
        return logits
