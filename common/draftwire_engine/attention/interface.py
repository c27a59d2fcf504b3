"""The interface between transformers' model code and the engine's attention backends.

A model that is switched to `IMPLEMENTATION` calls `_dispatch` in each attention layer. That hands
the call to the backend which came down through the model's keyword arguments.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from transformers import AttentionInterface

from draftwire_engine.errors import UnsupportedFeatureError

IMPLEMENTATION = "draftwire"
# What a backend is told for a layer that has no `layer_idx`.
NO_LAYER_INDEX = -1
_NUMBERED_BY_CALL = "_draftwire_layers_numbered_by_call"
_ADAPTER = "_draftwire_adapter"


@dataclass(frozen=True)
class LayerOptions:
    """How one layer turns queries and keys into scores."""

    scale: float
    sliding_window: int  # 0 for none
    softcap: float  # 0 for none
    chunk_size: int = 0  # 0 for none
    # Attention sinks, as [num_heads]: a score for each head that joins its softmax with no value.
    sinks: torch.Tensor | None = field(default=None, compare=False)


class Attention(Protocol):
    """An attention backend. An instance serves all layers of one forward pass."""

    def __call__(
        self,
        layer_index: int,
        query: torch.Tensor,  # [1, num_heads, rows, key_dim]
        key: torch.Tensor,  # [1, num_kv_heads, rows, key_dim]
        value: torch.Tensor,  # [1, num_kv_heads, rows, value_dim]
        options: LayerOptions,
    ) -> torch.Tensor:
        """Writes the new keys and values to the layer's cache, and attends over that cache.

        A layer with a `source_layer` has nothing to write. Returns [1, rows, num_heads, value_dim].
        """


class Adapter(Protocol):
    """Stands between one layer and the backend. See `adapters.py`."""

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
        """Calls `attention` once. `keywords` holds the layer's other keyword arguments."""


def set_adapter(layer: torch.nn.Module, adapter: Adapter) -> None:
    vars(layer)[_ADAPTER] = adapter


def with_contiguous_heads(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a query, key or value whose last dimension is contiguous, as the kernels need."""
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def number_layers_by_call(module: torch.nn.Module) -> None:
    """Marks a model whose `layer_idx` is missing, or is the same for several attention calls.

    Each call needs a cache to itself, so such a model's calls are numbered in the order made.
    """
    setattr(module, _NUMBERED_BY_CALL, True)


def with_layer_indices(module: torch.nn.Module, attention: Attention) -> Attention:
    """Returns the backend to give `module` for one pass, renumbering its calls if it is marked."""
    if _NUMBERED_BY_CALL not in vars(module):
        return attention
    calls = itertools.count()

    def renumbered(
        layer_index: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        options: LayerOptions,
    ) -> torch.Tensor:
        return attention(next(calls), query, key, value, options)

    return renumbered


def _dispatch(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    paged_attention: Attention | None = None,
    **keywords: Any,
) -> tuple[torch.Tensor, None]:
    """The attention function that transformers calls. It returns no attention weights."""
    if paged_attention is None:
        raise UnsupportedFeatureError("its layers do not pass keyword arguments on to attention")
    if attention_mask is not None:
        raise UnsupportedFeatureError("it builds an attention mask or bias of its own")
    layer_index = getattr(module, "layer_idx", None)
    if layer_index is None:
        layer_index = NO_LAYER_INDEX
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    options = LayerOptions(scale, sliding_window or 0, softcap or 0.0, sinks=s_aux)
    if adapter := vars(module).get(_ADAPTER):
        return adapter(paged_attention, layer_index, query, key, value, options, keywords), None
    return paged_attention(layer_index, query, key, value, options), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
