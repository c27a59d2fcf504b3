"""Forward passes of transformers' model code on the Triton kernels, eager or replayed from graphs."""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from draftwire_engine.batch import Batch
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.devices import pinned_for
from draftwire_engine.gpu.attention import Tiling, TritonAttention
from draftwire_engine.gpu.metadata import (
    AttentionMetadata,
    LaunchShape,
    build_metadata,
    unpadded_shape,
)
from draftwire_engine.gpu.runtime import GpuRuntime
from draftwire_engine.model import call_module

# The room for block tables and tree nodes in the graphs' buffer: 16 MiB. A batch that needs more
# runs eagerly.
_MAX_TABLE_ENTRIES = 1 << 22


@dataclass(frozen=True)
class EagerForward:
    """A `Forward` that launches each kernel from Python."""

    module: Any
    tiling: Tiling

    def __call__(self, cache: KVCache, batch: Batch) -> torch.Tensor:
        shape = unpadded_shape(batch, self.tiling.rows)
        on_host = pinned_for(cache.device, build_metadata(batch, shape, self.tiling.rows))
        on_device = on_host.to(cache.device, non_blocking=True)
        return self.run(cache, AttentionMetadata(on_device, shape))

    def run(self, cache: KVCache, metadata: AttentionMetadata) -> torch.Tensor:
        """Runs a pass that reads its batch only from the device's memory, so a graph can hold it."""
        return call_module(
            self.module,
            metadata.token_ids.long(),
            metadata.positions.long(),
            metadata.logits_indices.long(),
            TritonAttention(self.tiling, cache, metadata),
        )


class GraphForward:
    """A `Forward` that replays captured graphs, for one cache.

    It pads a batch to the next captured size, and writes its metadata into the fixed buffer that
    all graphs read. A batch that is too large for them runs eagerly.
    """

    def __init__(self, eager: EagerForward, cache: KVCache, runtime: GpuRuntime) -> None:
        self._eager = eager
        self._cache = cache
        self.graph_sizes = runtime.graph_sizes
        self._shapes = [LaunchShape(rows, rows, rows) for rows in self.graph_sizes]
        buffer_size = self._shapes[-1].tables_start + _MAX_TABLE_ENTRIES
        self._buffer = torch.zeros(buffer_size, dtype=torch.int32, device=cache.device)
        self._replays = {}
        record = runtime.make_recorder()
        # The largest comes first, so that the others fit in the memory that it has used.
        for shape in reversed(self._shapes):
            self._upload(Batch.of([]), shape)
            metadata = AttentionMetadata(self._buffer, shape)
            self._replays[shape] = record(partial(eager.run, cache, metadata))

    def _upload(self, batch: Batch, shape: LaunchShape) -> bool:
        """Copies the batch's metadata into the buffer, or returns False if it does not fit."""
        on_host = build_metadata(batch, shape, self._eager.tiling.rows)
        if len(on_host) > len(self._buffer):
            return False
        on_host = pinned_for(self._buffer.device, on_host)
        self._buffer[: len(on_host)].copy_(on_host, non_blocking=True)
        return True

    def __call__(self, cache: KVCache, batch: Batch) -> torch.Tensor:
        if cache is not self._cache:
            raise ValueError("graphs are bound to the cache that they were captured with")
        index = bisect.bisect_left(self.graph_sizes, len(batch.token_ids))
        if index == len(self._shapes) or not self._upload(batch, self._shapes[index]):
            return self._eager(cache, batch)
        padded_logits = self._replays[self._shapes[index]]()
        # The next replay overwrites the graph's output.
        return padded_logits[: len(batch.logits_indices)].clone()
