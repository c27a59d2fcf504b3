"""A loaded model, and how transformers' code is called on a ragged batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from draftwire_accept.backends import NativeBackendLoader, load_native_backend
from draftwire_engine.attention.interface import Attention, LayerOptions, with_layer_indices
from draftwire_engine.batch import Batch
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.cache.spec import CacheSpec
from draftwire_engine.delta_net.layer import MakeRecurrence, Recurrence
from draftwire_engine.delta_net.reference import TorchRecurrence
from draftwire_engine.fast_paths import FastPaths
from draftwire_engine.taps import Taps

Forward = Callable[[KVCache, Batch], torch.Tensor]
"""A forward pass. It caches the batch's rows, and returns logits as [logits_indices, vocab_size]."""


def call_module(
    module: Any,
    token_ids: torch.Tensor,  # [rows]
    positions: torch.Tensor,  # [rows]
    logits_indices: torch.Tensor,
    attention: Attention,
    recurrence: Recurrence | None = None,
) -> torch.Tensor:
    """Runs a transformers model on a ragged batch, which it sees as one long sequence.

    Only the backends know where each sequence ends. Returns [logits_indices, vocab_size].
    """
    logits: torch.Tensor = module(
        input_ids=token_ids[None],
        position_ids=positions[None],
        use_cache=False,
        logits_to_keep=logits_indices,
        paged_attention=with_layer_indices(module, attention),
        **({"recurrence": recurrence} if recurrence else {}),
    ).logits
    return logits[0]


@contextmanager
def forward_replaced(
    layer: torch.nn.Module, forward: Callable[..., torch.Tensor]
) -> Iterator[None]:
    """Within the block, calling `layer` runs `forward`."""
    previous = vars(layer).get("forward")
    vars(layer)["forward"] = forward
    try:
        yield
    finally:
        del vars(layer)["forward"]
        if previous:
            vars(layer)["forward"] = previous


def input_tensors(
    batch: Batch, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the token ids, positions and logits indices that `call_module` takes."""
    token_ids, positions, logits_indices = (
        torch.tensor(array, dtype=torch.long, device=device)
        for array in (batch.token_ids, batch.positions, batch.logits_indices)
    )
    return token_ids, positions, logits_indices


@dataclass(frozen=True)
class TransformersForward:
    """A `Forward` that runs transformers' model code, with new backends for each pass."""

    module: Any
    make_attention: Callable[[KVCache, Batch], Attention]
    make_recurrence: MakeRecurrence = TorchRecurrence

    def __call__(self, cache: KVCache, batch: Batch) -> torch.Tensor:
        inputs = input_tensors(batch, cache.device)
        recurrence = self.make_recurrence(cache.states, batch) if cache.states else None
        return call_module(self.module, *inputs, self._attention_for(cache, batch), recurrence)

    def _attention_for(self, cache: KVCache, batch: Batch) -> Attention:
        """Returns a backend that gives each layer the block tables of its own pool."""
        full = self.make_attention(cache, batch)
        if not cache.windowed:
            return full
        windowed = self.make_attention(cache, batch.in_window_pool(cache.pools.window_blocks))

        def attend(
            layer_index: int,
            query: torch.Tensor,
            key: torch.Tensor,
            value: torch.Tensor,
            options: LayerOptions,
        ) -> torch.Tensor:
            backend = windowed if layer_index in cache.windowed else full
            return backend(layer_index, query, key, value, options)

        return attend


class Miniature(NamedTuple):
    """A part of a model that is quicker to time, and costs the same share of a pass of any size."""

    forward: Forward
    share: float


@dataclass(frozen=True)
class Model:
    """A model that is ready to run, but has no cache yet. `Runner` gives it one."""

    forward: Forward
    cache_spec: CacheSpec
    device: torch.device
    # The data type of the activations.
    dtype: torch.dtype
    context_length: int
    vocab_size: int
    # "torch", "triton", or a build of the CPU kernels, such as "avx512".
    kernels: str = "torch"
    # Whether a whole pass is one native call.
    fused: bool = False
    fast_paths: Mapping[str, bool] = field(default_factory=dict)
    # What start-up times in place of the model, if whole passes would be slow.
    miniature: Miniature | None = None
    # For fast paths that depend on the cache's address, as graphs do. It returns a faster `forward`
    # for that one cache, and records the results of its checks.
    bind_to_cache: Callable[[KVCache, FastPaths], Forward] | None = None
    load_acceptance: NativeBackendLoader = load_native_backend
    # The hidden states that each pass records, if a draft head reads any.
    taps: Taps | None = None
    # The embedding and output head, by their names in a draft head, if one can use them as they are.
    shared_weights: Mapping[str, torch.Tensor] = field(default_factory=dict)
