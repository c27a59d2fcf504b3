"""A loaded model with its cache: segments in, logits out."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from draftwire.errors import StartupError
from draftwire.v1.verifier_pb2 import Runtime
from draftwire_accept import backend_for
from draftwire_engine import hardware
from draftwire_engine.attention import Attention
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.blocks import BLOCK_SLOTS
from draftwire_engine.kv_cache import CacheShape, KVCache

logger = logging.getLogger(__name__)

Forward = Callable[[KVCache, Batch], torch.Tensor]
"""Caches a batch's rows, and returns the logits of its kept rows."""


@dataclass(frozen=True)
class TransformersForward:
    """transformers' own model code, with the batch as one long row and our attention."""

    module: Any
    attention: Callable[[KVCache, Batch], Attention]

    def __call__(self, cache: KVCache, batch: Batch) -> torch.Tensor:
        return call_module(self.module, batch, self.attention(cache, batch), cache.keys.device)


def call_module(
    module: Any, batch: Batch, attention: Attention, device: torch.device
) -> torch.Tensor:
    inputs = torch.tensor([batch.token_ids, batch.positions], device=device)
    logits: torch.Tensor = module(
        input_ids=inputs[:1],
        position_ids=inputs[1:],
        use_cache=False,
        logits_to_keep=torch.tensor(batch.kept_rows, dtype=torch.long, device=device),
        paged_attention=attention,
    ).logits
    return logits[0]


@dataclass(frozen=True)
class Model:
    forward: Forward
    cache_shape: CacheShape
    device: torch.device
    context_length: int
    head_size: int
    kernels: str

    @property
    def fused(self) -> bool:
        return not isinstance(self.forward, TransformersForward)


class Runner:
    def __init__(self, model: Model, cache_bytes: int, max_blocks: int) -> None:
        """`max_blocks` is the most that could ever be in use, which spares a tiny model the budget."""
        block_bytes = model.cache_shape.block_bytes
        if cache_bytes < block_bytes:
            raise StartupError(
                f"a cache size of {cache_bytes} bytes is less than one block, {block_bytes} bytes"
            )
        self.model = model
        self.backend = backend_for(model.device)
        try:
            blocks = min(cache_bytes // block_bytes, max_blocks)
            self.cache = KVCache(model.cache_shape, blocks, model.device)
        except (OSError, torch.OutOfMemoryError) as error:
            raise StartupError(
                f"a cache size of {cache_bytes} bytes does not fit: {error}"
            ) from error

    @torch.inference_mode()
    def forward(self, segments: Sequence[Segment]) -> torch.Tensor:
        """Returns [the segments' kept rows, head_size]."""
        return self.model.forward(self.cache, Batch(segments))

    def describe(self) -> Runtime:
        processors, used = hardware.processors(self.model.device)
        return Runtime(
            device=str(self.model.device),
            dtype=str(self.model.cache_shape.dtype).removeprefix("torch."),
            kernels=self.model.kernels,
            fused=self.model.fused,
            acceptance_backend=self.backend.name,
            processors=processors,
            processors_used=used,
        )

    def fast_paths(self) -> dict[str, bool]:
        return {
            "kernels": self.model.kernels != "torch",
            "acceptance": self.backend.name != "torch",
        }

    def log_summary(self, name: str) -> None:
        runtime, blocks = self.describe(), self.cache.block_count
        logger.info(
            "%s runs on %s in %s (kernels: %s, acceptance: %s). Its cache holds %d tokens in %.0f MiB.",
            *(
                name,
                runtime.device,
                runtime.dtype,
                runtime.kernels + (", fused" if runtime.fused else ""),
                runtime.acceptance_backend,
            ),
            *(blocks * BLOCK_SLOTS, blocks * self.model.cache_shape.block_bytes / 2**20),
        )
