"""transformers' model code on the Triton kernels, run eagerly or replayed from graphs."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from draftwire_engine import distributed
from draftwire_engine.batch import Batch
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.devices import pinned_for
from draftwire_engine.gpu.attention import Tiling, TritonAttention
from draftwire_engine.gpu.metadata import Layout, Shape, describe, exact_shape
from draftwire_engine.loading.probe import MismatchError
from draftwire_engine.model import call_module

BUCKETS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_TABLE_ENTRIES = 1 << 22  # a batch with more blocks and nodes runs eagerly

Pass = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class EagerForward:
    module: Any
    tiling: Tiling

    def __call__(self, cache: KVCache, batch: Batch) -> torch.Tensor:
        shape, device = exact_shape(batch, self.tiling.rows), cache.keys.device
        memory = pinned_for(device, describe(batch, shape, self.tiling.rows))
        return self.run(cache, Layout(memory.to(device, non_blocking=True), shape))

    def run(self, cache: KVCache, layout: Layout) -> torch.Tensor:
        """It learns of the batch only through the device's memory."""
        inputs = layout.token_ids.long(), layout.positions.long(), layout.logits_indices.long()
        attention = TritonAttention(self.tiling, cache, layout)
        return call_module(self.module, *inputs, attention)


class GraphRecorder:
    """Captures passes into one memory pool, since they never run at once."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    @staticmethod
    def _warm_up(run: Pass) -> None:
        run()  # compiles kernels, and makes the libraries' workspaces
        # A wait for the device raises here. During a capture it would leave the stream unusable.
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        except RuntimeError as error:
            if "synchronizing" in str(error):
                raise MismatchError(f"the model's code waits for the device: {error}") from error
            raise
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        distributed.retire_collectives()

    def __call__(self, run: Pass) -> Pass:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):  # it also restores the stream if a capture fails
                self._warm_up(run)
                with torch.cuda.graph(
                    graph, self._pool, self._stream, capture_error_mode="thread_local"
                ):
                    logits = run()
        finally:
            torch.cuda.synchronize()

        def replay() -> torch.Tensor:
            graph.replay()
            return logits

        return replay


class ReplayedForward:
    """Pads a batch to a bucket, writes it into a buffer that never moves, and replays that size."""

    def __init__(self, eager: EagerForward, cache: KVCache, record: Callable[[Pass], Pass]) -> None:
        self._eager, self._cache = eager, cache
        self._shapes = [Shape(rows, rows, rows) for rows in BUCKETS]
        size = self._shapes[-1].tables_start + _TABLE_ENTRIES
        self._memory = cache.keys.new_zeros(size, dtype=torch.int32)
        self._replays = {}
        for shape in reversed(self._shapes):  # the smaller ones then fit in the largest's memory
            self._load(Batch([]), shape)
            self._replays[shape] = record(partial(eager.run, cache, Layout(self._memory, shape)))

    def _load(self, batch: Batch, shape: Shape) -> bool:
        memory = describe(batch, shape, self._eager.tiling.rows)
        if fits := len(memory) <= len(self._memory):
            memory = pinned_for(self._memory.device, memory)
            self._memory[: len(memory)].copy_(memory, non_blocking=True)
        return fits

    def __call__(self, cache: KVCache, batch: Batch) -> torch.Tensor:
        if cache is not self._cache:
            raise ValueError("graphs are bound to the cache that they were captured with")
        for shape in self._shapes[bisect.bisect_left(BUCKETS, len(batch.token_ids)) :][:1]:
            if self._load(batch, shape):
                return self._replays[shape]()[: len(batch.logits_indices)].clone()
        return self._eager(cache, batch)
