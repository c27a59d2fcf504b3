"""Forward passes of transformers' model code on the Triton kernels, eager or replayed from graphs."""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from draftwire_engine.batch import Batch
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.delta_net.metadata import StateBuffer, upload_states
from draftwire_engine.devices import pinned_for
from draftwire_engine.gpu.attention import TritonAttention
from draftwire_engine.gpu.delta_net.recurrence import TritonRecurrence
from draftwire_engine.gpu.device_tables import DeviceBlockTables
from draftwire_engine.gpu.metadata import (
    NODE_FIELDS,
    AttentionMetadata,
    LaunchShape,
    build_metadata,
    upload,
)
from draftwire_engine.gpu.runtime import GpuRuntime
from draftwire_engine.gpu.tiling import Tiling
from draftwire_engine.model import call_module

# The room for tree nodes in the graphs' buffer. A batch that has more runs eagerly.
_MAX_NODES = 1 << 18
# A graph computes logits for every row. Past this many rows, a batch that wants less than this share
# of them is mostly prefill, and the head's wasted work would cost more than the launches.
_MAX_PREFILL_ROWS = 256
_MIN_LOGITS_SHARE = 0.25


@dataclass(frozen=True)
class EagerForward:
    """A `Forward` that launches each kernel from Python."""

    module: Any
    tiling: Tiling

    def __call__(self, cache: KVCache, batch: Batch) -> torch.Tensor:
        batch = batch.with_window_tables(cache.pools.window_blocks)
        metadata = upload(batch, self.tiling, cache.device)
        if cache.states:
            metadata.states = upload_states(batch, cache.states)
        return self.run(cache, metadata)

    def run(self, cache: KVCache, metadata: AttentionMetadata) -> torch.Tensor:
        """Runs a pass that reads its batch only from the device's memory, so a graph can hold it."""
        recurrence = None
        if cache.states and metadata.states:
            recurrence = TritonRecurrence(cache.states, metadata.states)
        return call_module(
            self.module,
            metadata.token_ids.long(),
            metadata.positions.long(),
            metadata.logits_indices.long(),
            TritonAttention(self.tiling, cache, metadata),
            recurrence,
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
        self._shapes = [LaunchShape.for_graph(rows, eager.tiling) for rows in self.graph_sizes]
        buffer_size = self._shapes[-1].nodes_start + _MAX_NODES * NODE_FIELDS
        self._buffer = torch.zeros(buffer_size, dtype=torch.int32, device=cache.device)
        self._tables = DeviceBlockTables(cache.device)
        self._window_tables = DeviceBlockTables(cache.device) if cache.windowed else None
        self._states = StateBuffer(cache.states, self.graph_sizes[-1]) if cache.states else None
        self._metadata = {shape: self._views_for(shape) for shape in self._shapes}
        # The largest comes first, so that the others fit in the memory that it has used.
        *smaller, largest = self._shapes
        record = runtime.make_recorder()
        self._upload(Batch.of([]), largest)
        self._replays = {largest: record(partial(eager.run, cache, self._metadata[largest]))}
        self._logits = self._replays[largest]()
        for shape in reversed(smaller):
            self._upload(Batch.of([]), shape)
            self._replays[shape] = record(partial(self._run_into_shared_logits, shape))

    def _views_for(self, shape: LaunchShape) -> AttentionMetadata:
        window_tables = self._window_tables.entries if self._window_tables else None
        metadata = AttentionMetadata(self._buffer, self._tables.entries, shape, window_tables)
        if self._states:
            metadata.states = self._states.views_for(shape.rows)
        return metadata

    def _run_into_shared_logits(self, shape: LaunchShape) -> torch.Tensor:
        """Reuses the largest graph's output. One for each size would take gigabytes."""
        logits = self._eager.run(self._cache, self._metadata[shape])
        return self._logits[: len(logits)].copy_(logits)

    def _shape_for(self, batch: Batch) -> LaunchShape | None:
        rows = len(batch.token_ids)
        if rows > _MAX_PREFILL_ROWS and len(batch.logits_indices) < _MIN_LOGITS_SHARE * rows:
            return None
        index = bisect.bisect_left(self.graph_sizes, rows)
        return self._shapes[index] if index < len(self._shapes) else None

    def _upload(self, batch: Batch, shape: LaunchShape) -> bool:
        """Copies the batch's metadata to the device, or returns False if it does not fit."""
        table_starts = self._tables.update(batch)
        if self._window_tables:
            block_count = self._cache.pools.window_blocks
            batch = batch.with_window_tables(block_count)
            # The tables have the same shape, so they start at the same offsets.
            self._window_tables.update(batch.in_window_pool(block_count))
        if table_starts is None or len(batch.trees.parents) > _MAX_NODES:
            return False
        on_host, _ = build_metadata(batch, self._eager.tiling, table_starts, shape)
        on_host = pinned_for(self._buffer.device, on_host)
        self._buffer[: len(on_host)].copy_(on_host, non_blocking=True)
        self._metadata[shape].take_unread_tokens(batch)
        if self._states:
            self._states.upload(batch, shape.rows)
        return True

    def __call__(self, cache: KVCache, batch: Batch) -> torch.Tensor:
        if cache is not self._cache:
            raise ValueError("graphs are bound to the cache that they were captured with")
        shape = self._shape_for(batch)
        if shape is None or not self._upload(batch, shape):
            return self._eager(cache, batch)
        padded_logits = self._replays[shape]()
        # The next replay overwrites the graph's output.
        return padded_logits[: len(batch.logits_indices)].clone()
