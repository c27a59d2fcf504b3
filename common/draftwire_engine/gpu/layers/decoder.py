"""The fused decoder on a GPU: a Llama-shaped model in ten launches a layer, or eleven in FP8.

    add and norm -> QKV -> RoPE and cache write -> attend -> combine -> output projection
    add and norm -> gate and up -> SwiGLU -> down

FP8 rounds attention's output in a launch of its own, and tensor parallelism adds two all-reduces.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from draftwire_engine.attention.interface import LayerOptions
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.gpu.attention import TritonAttention
from draftwire_engine.gpu.forward import EagerForward
from draftwire_engine.gpu.layers import collectives, products
from draftwire_engine.gpu.layers.activations import Gate, add_and_norm, inputs_for
from draftwire_engine.gpu.layers.rope import rotate_and_store
from draftwire_engine.gpu.metadata import AttentionMetadata
from draftwire_engine.quantization.weight import Inputs, Weight
from draftwire_engine.taps import FINAL, taps_of

_SWIGLU = Gate()


@dataclass(frozen=True)
class FusedLayer:
    """This rank's share of one decoder layer's weights."""

    # transformers' layer, which has the norms.
    module: Any
    options: LayerOptions
    qkv: Weight
    attention_output: Weight
    gate_up: Weight
    down: Weight


def fuse_layers(module: Any, layer_options: Mapping[int, LayerOptions]) -> list[FusedLayer]:
    """Merges the projections that read the same input. `module` computes what it did before."""
    layers = []
    for index, layer in enumerate(module.model.layers):
        attention = layer.self_attn
        fused = FusedLayer(
            module=layer,
            options=layer_options[index],
            qkv=_merge(attention.q_proj, attention.k_proj, attention.v_proj),
            attention_output=_partial_sum(attention.o_proj),
            gate_up=_merge(layer.mlp.gate_proj, layer.mlp.up_proj),
            down=_partial_sum(layer.mlp.down_proj),
        )
        layers.append(fused)
    return layers


def _merge(*linears: nn.Linear) -> Weight:
    """Returns the layers' weights as one, and leaves each layer a view of it in place of its own."""
    weights = [Weight.of(linear) for linear in linears]
    merged = Weight.concatenate(weights)
    start = 0
    for linear, weight in zip(linears, weights, strict=True):
        merged.rows(start, start + weight.outputs).assign_to(linear)
        start += weight.outputs
    return merged


def _partial_sum(linear: nn.Linear) -> Weight:
    """Returns the weight of a layer whose outputs the ranks add up, so only one may add the bias."""
    weight = Weight.of(linear)
    return weight if collectives.is_first_rank() else replace(weight, bias=None)


@dataclass(frozen=True)
class FusedForward(EagerForward):
    """An `EagerForward` that leaves transformers' code. It is batch-invariant if its tiling is."""

    layers: Sequence[FusedLayer]
    rope_table: torch.Tensor

    @property
    def head(self) -> Weight:
        return Weight.of(self.module.lm_head)

    def multiply(self, inputs: Inputs, weight: Weight) -> torch.Tensor:
        if self.tiling.invariant:
            return products.multiply_invariantly(inputs, weight)
        return products.multiply(inputs, weight)

    def _multiply_and_add_up(self, inputs: Inputs, weight: Weight) -> torch.Tensor:
        return collectives.add_up(self.multiply(inputs, weight), invariant=self.tiling.invariant)

    def run(self, cache: KVCache, metadata: AttentionMetadata) -> torch.Tensor:
        body = self.module.model
        attention = TritonAttention(self.tiling, cache, metadata)
        residual = body.embed_tokens(metadata.token_ids)  # [rows, hidden_size]
        # The last block's output, which the next norm adds to the residual stream.
        update = None
        for index, layer in enumerate(self.layers):
            stock = layer.module
            inputs, residual = add_and_norm(layer.qkv, stock.input_layernorm, residual, update)
            self._record(index, residual)
            query = rotate_and_store(
                self.multiply(inputs, layer.qkv),
                stock.self_attn,
                self.rope_table,
                metadata.positions,
                cache.layers[index],
                attention.metadata_for(index).slot_mapping,
            )
            attended = attention.attend(index, query, layer.options)[0].flatten(1)
            inputs = inputs_for(layer.attention_output, attended)
            update = self._multiply_and_add_up(inputs, layer.attention_output)

            norm = stock.post_attention_layernorm
            inputs, residual = add_and_norm(layer.gate_up, norm, residual, update)
            inputs = _SWIGLU(layer.down, self.multiply(inputs, layer.gate_up))
            update = self._multiply_and_add_up(inputs, layer.down)

        # The final state stays unrounded, as the embeddings are, since a draft head may read it.
        unrounded = Weight.of(body.embed_tokens)
        final, residual = add_and_norm(unrounded, body.norm, residual, update)
        self._record(len(self.layers), residual)
        self._record(FINAL, final.values)
        head = self.head
        wanted = final.values.index_select(0, metadata.logits_indices)
        logits = self.multiply(inputs_for(head, wanted), head)
        return collectives.join_columns(logits, self.module.lm_head.out_features)

    def _record(self, tap: int, hidden: torch.Tensor) -> None:
        taps = taps_of(self.module)
        if taps and tap in taps.indices:
            taps.write(tap, hidden)
