"""A loaded model, and how transformers' code is called on a ragged batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from draftwire_engine.attention.interface import Attention
from draftwire_engine.batch import Batch
from draftwire_engine.cache.kv_cache import CacheShape, KVCache

Forward = Callable[[KVCache, Batch], torch.Tensor]
"""Caches a batch's rows, and returns the logits of its kept rows."""


def call_module(
    module: Any,
    token_ids: torch.Tensor,
    positions: torch.Tensor,
    logits_indices: torch.Tensor,
    attention: Attention,
) -> torch.Tensor:
    """The batch goes in as one long row."""
    logits: torch.Tensor = module(
        input_ids=token_ids[None],
        position_ids=positions[None],
        use_cache=False,
        logits_to_keep=logits_indices,
        paged_attention=attention,
    ).logits
    return logits[0]


def inputs_of(
    batch: Batch, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    token_ids, positions = torch.tensor([batch.token_ids, batch.positions], device=device)
    return token_ids, positions, torch.tensor(batch.logits_indices, dtype=torch.long, device=device)


@dataclass(frozen=True)
class TransformersForward:
    module: Any
    attention: Callable[[KVCache, Batch], Attention]

    def __call__(self, cache: KVCache, batch: Batch) -> torch.Tensor:
        inputs = inputs_of(batch, cache.keys.device)
        return call_module(self.module, *inputs, self.attention(cache, batch))


@dataclass(frozen=True)
class Model:
    forward: Forward
    cache_shape: CacheShape
    device: torch.device
    context_length: int
    vocab_size: int
    kernels: str = "torch"
    fused: bool = False
    fast_paths: Mapping[str, bool] = field(default_factory=dict)  # False if tried and turned off
    # Gives a faster `forward` for one cache, and adds how that went to the fast paths.
    bind: Callable[[KVCache, dict[str, bool]], Forward] | None = None
