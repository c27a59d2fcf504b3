"""The fused decoder: the whole forward pass of a Llama-shaped model as one native call."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from ctypes import pointer
from typing import Any

import numpy as np
import torch

from draftwire_accept.ragged import Ints
from draftwire_engine.attention.interface import LayerOptions
from draftwire_engine.batch import Batch
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.cpu.attention import NativeBatch, attention_layout
from draftwire_engine.cpu.layers import RMSNorm
from draftwire_engine.cpu.library import DecoderLayout, LayerLayout, MatrixLayout
from draftwire_engine.cpu.packer import Packer
from draftwire_engine.model import Miniature
from draftwire_engine.taps import FINAL, Taps, taps_of

# A miniature's weights must be too many for the processor's caches, as the whole model's are.
_MINIATURE_BYTES = 384 << 20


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
        self._layer_bytes = sum(weight.nbytes for weight in body.layers[0].parameters())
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
        self._taps = taps_of(module)
        self._final_norm = RMSNorm(packer.kernels, body.norm.weight, body.norm.variance_epsilon)

    def miniature(self) -> Miniature | None:
        """Returns the first layers and the same share of the head, or None if the model is small.

        All layers have one shape, so the first few cost their share of any pass.
        """
        count = -(-_MINIATURE_BYTES // self._layer_bytes)
        if count >= self._layout.layer_count:
            return None
        share = count / self._layout.layer_count
        part = copy.copy(self)
        part._taps = None
        # Each decoder binds its own layers to a cache.
        part._layers = type(self._layers).from_buffer_copy(self._layers)
        part._bound_cache = None
        part._layout = part._with_layers(0, count)
        part._layout.head.outputs = round(share * self._layout.head.outputs)
        return Miniature(part, share)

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
        batch = batch.in_window_pool(cache.pools.window_blocks)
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
        layout = self._layout
        if self._taps:
            layout = self._run_to_last_tap(self._taps, native_batch, hidden)
            if not layout.layer_count:
                # The kernel's last layer would have moved these rows to the front.
                hidden[: len(logits_indices)] = hidden[torch.from_numpy(logits_indices)]
        return self._call(layout, native_batch, hidden, logits_indices)

    def _run_to_last_tap(
        self, taps: Taps, batch: NativeBatch, hidden: torch.Tensor
    ) -> DecoderLayout:
        """Takes `hidden` from tap to tap in place, and returns the decoder that is left to run."""
        count = self._layout.layer_count
        every_row = np.arange(len(hidden))
        done = 0
        for tap in sorted(set(taps.indices), key=lambda tap: (tap == FINAL, tap)):
            depth = count if tap == FINAL else tap
            if depth > done:
                stage = self._with_layers(done, depth)
                # With no head and every row wanted, the kernel only advances `hidden`.
                stage.head = MatrixLayout()
                self._call(stage, batch, hidden, every_row)
                done = depth
            taps.write(tap, self._final_norm(hidden) if tap == FINAL else hidden)
        return self._with_layers(done, count)

    def _with_layers(self, start: int, stop: int) -> DecoderLayout:
        layout = DecoderLayout.from_buffer_copy(self._layout)
        layout.layer_count = stop - start
        # The kernel takes its sizes from the first layer, even if it runs none.
        layout.layers = pointer(self._layers[min(start, stop - 1)])
        return layout

    def _call(
        self,
        layout: DecoderLayout,
        native_batch: NativeBatch,
        hidden: torch.Tensor,
        logits_indices: Ints,
    ) -> torch.Tensor:
        logits_indices = logits_indices.astype(np.int32)
        logits = torch.empty(len(logits_indices), layout.head.outputs, dtype=torch.float32)
        self._decode(
            layout,
            native_batch.layout,
            hidden.data_ptr(),
            logits_indices.ctypes.data,
            len(logits_indices),
            logits.data_ptr(),
            torch.get_num_threads(),
        )
        return logits
