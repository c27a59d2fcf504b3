"""Learns what a model's layers cache, by running one token through it and recording their calls."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from draftwire_engine import distributed
from draftwire_engine.attention import interface
from draftwire_engine.attention.adapters import adapt_layers
from draftwire_engine.attention.interface import LayerOptions
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache.spec import CacheSpec, PagedKVSpec
from draftwire_engine.delta_net.layer import DeltaNetInputs, adapt_delta_nets, state_spec_of
from draftwire_engine.errors import UnsupportedFeatureError
from draftwire_engine.model import call_module, forward_replaced, input_tensors


class _AttentionCall(NamedTuple):
    layer_index: int
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    options: LayerOptions


def trace_layers(module: Any, device: torch.device) -> tuple[CacheSpec, dict[int, LayerOptions]]:
    """Switches a stock model to the engine's backends, and returns its cache and each layer's options.

    It reads no values, so the model may be on the meta device. It raises `UnsupportedFeatureError`
    if the model cannot run on those backends.
    """
    adapt_layers(module)
    delta_nets = adapt_delta_nets(module)
    calls = _trace_attention(module, device, delta_nets)
    _refuse_unsupported(calls, module.config)
    indices = {call.layer_index for call in calls}
    if len(indices) < len(calls) or interface.NO_LAYER_INDEX in indices:
        interface.number_layers_by_call(module)
        calls = _trace_attention(module, device, delta_nets)
    cache_spec = CacheSpec(
        {call.layer_index: _spec_of(call, calls) for call in calls},
        states=state_spec_of(delta_nets, calls[0].key.dtype),
    )
    return cache_spec, {call.layer_index: call.options for call in calls}


def _trace_attention(
    module: Any, device: torch.device, delta_nets: list[Any]
) -> list[_AttentionCall]:
    """Runs one token through the model, on an attention backend that only records its calls."""
    calls = []

    def record(
        layer_index: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        options: LayerOptions,
    ) -> torch.Tensor:
        _, num_heads, rows, _ = query.shape
        calls.append(_AttentionCall(layer_index, query, key, value, options))
        return query.new_zeros(1, rows, num_heads, value.shape[3])

    def skip(layer_index: int, inputs: DeltaNetInputs) -> torch.Tensor:
        return inputs.qkv.new_zeros(*inputs.rates.shape, delta_nets[0].head_v_dim)

    module.set_attn_implementation(interface.IMPLEMENTATION)
    batch = Batch.of([Segment([0], 0, [0], logits_indices=(0,))])
    with _products_skipped(module):
        call_module(module, *input_tensors(batch, device), record, skip if delta_nets else None)
    return calls


@contextmanager
def _products_skipped(module: nn.Module) -> Iterator[None]:
    """Within the block, plain linear layers give zeros, which saves reading all their weights."""

    def zeros(layer: nn.Linear, input: torch.Tensor) -> torch.Tensor:
        return input.new_zeros(*input.shape[:-1], len(layer.weight))

    with ExitStack() as stack:
        # A sharded layer's output depends on its collectives.
        for layer in module.modules() if distributed.size() == 1 else ():
            if type(layer) is nn.Linear:
                stack.enter_context(forward_replaced(layer, partial(zeros, layer)))
        yield


def _spec_of(call: _AttentionCall, calls: list[_AttentionCall]) -> PagedKVSpec:
    """Returns what a layer must cache. Tensors that share memory in its call share it there too."""
    source = next(other for other in calls if _reads_the_same(call, other))
    return PagedKVSpec(
        num_heads=call.query.shape[1],
        num_kv_heads=call.key.shape[1],
        key_dim=call.key.shape[3],
        value_dim=call.value.shape[3],
        dtype=call.key.dtype,
        sliding_window=call.options.sliding_window,
        chunk_size=call.options.chunk_size,
        latent=call.value.shape[3] < call.key.shape[3] and call.value._base is call.key,
        source_layer=None if source is call else source.layer_index,
    )


def _reads_the_same(call: _AttentionCall, other: _AttentionCall) -> bool:
    """Says whether two layers attend to the very same keys and values, equally far back."""
    return (
        call.key is other.key
        and call.value is other.value
        and call.options.sliding_window == other.options.sliding_window
        and call.options.chunk_size == other.options.chunk_size
    )


def _refuse_unsupported(calls: list[_AttentionCall], config: Any) -> None:
    if not calls:
        raise UnsupportedFeatureError("its code does not take a custom attention function")
    sliding_layers = sum(call.options.sliding_window > 0 for call in calls)
    if sliding_layers < _count_local_layers(config, "sliding_attention", "sliding_window"):
        raise UnsupportedFeatureError("its sliding window exists only as a mask")
    chunked_layers = sum(call.options.chunk_size > 0 for call in calls)
    if chunked_layers < _count_local_layers(config, "chunked_attention", "attention_chunk_size"):
        raise UnsupportedFeatureError("its attention chunks exist only as a mask")


def _count_local_layers(config: Any, layer_type: str, size_field: str) -> int:
    """Returns how many layers of a type the configuration limits to less than the context."""
    text = config.get_text_config()
    size = getattr(text, size_field, None)
    if not size or size >= text.max_position_embeddings:
        return 0
    return list(getattr(text, "layer_types", None) or ()).count(layer_type)
