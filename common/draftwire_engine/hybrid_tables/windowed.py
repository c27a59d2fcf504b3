"""Block tables for a model with sliding-window or chunked attention."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from draftwire_accept import InputBatch
from draftwire_accept.ragged import Bools, Ints, PackedTrees, widened
from draftwire_engine.batch import Batch
from draftwire_engine.block_tables import BlockTables, blocks_for_each
from draftwire_engine.cache.blocks import BLOCK_SLOTS, NULL_BLOCK, blocks_for
from draftwire_engine.cache.pool import BlockPool
from draftwire_engine.cache.sizing import SidePools, window_span
from draftwire_engine.cache.spec import CacheSpec, first_visible

Counts = TypeVar("Counts", int, Ints)


class WindowedTables(BlockTables):
    """Also gives each sequence blocks for the layers with windows, and frees those that fall behind.

    They come from a pool of their own, chunk by chunk, so a long prompt never holds many. A freed
    block keeps its name until it is evicted. A cached prefix counts only if the window at its end is
    still there.
    """

    grows_during_prefill = True

    def __init__(
        self, block_count: int, inputs: InputBatch, pools: SidePools, spec: CacheSpec
    ) -> None:
        super().__init__(block_count, inputs)
        self.window_pool = BlockPool(pools.window_blocks)
        # The pool's first block is `NULL_BLOCK`, which no sequence may hold.
        self.window_pool.take()
        layers = [spec.layers[index] for index in spec.windowed]
        self._window_kinds = {(layer.sliding_window, layer.chunk_size) for layer in layers}
        self._window_span = window_span(spec)
        self.max_chunk_rows = (self.window_pool.available - self._window_span - 1) * BLOCK_SLOTS
        # A sequence holds the entries from its start up to its end. Those before are `NULL_BLOCK`.
        self._window_blocks = np.zeros_like(self._blocks)
        self._window_starts = np.zeros(inputs.capacity, np.int64)
        self._window_ends = np.zeros(inputs.capacity, np.int64)

    @property
    def usage(self) -> float:
        usable = self.window_pool.block_count - 1
        return max(super().usage, 1 - self.window_pool.available / usable)

    @property
    def vacancies(self) -> int:
        return self.window_pool.available // (self._window_span + 1)

    def _first_needed(self, num_computed: Counts) -> Counts:
        """Returns the first block that the rows after `num_computed` tokens can see."""
        oldest: Any = num_computed
        for kind in self._window_kinds:
            oldest = np.minimum(oldest, first_visible(num_computed, *kind))
        first_block: Counts = oldest // BLOCK_SLOTS
        return first_block

    def open(self, seq: int, headroom: int = 0) -> bool:
        """It reserves a whole window, so that a prompt that is admitted can be computed to its end."""
        num_blocks = self._blocks_with_window(seq)
        digests = self._window_digests(seq, num_blocks)
        start = num_blocks - len(digests)
        end = min(blocks_for(int(self._inputs.lengths[seq])), start + self._window_span + 1)
        needed = end - start - self.window_pool.count_in_use(digests)
        if needed + headroom > self.window_pool.available:
            return False
        if not self._open(seq, headroom, num_blocks):
            return False
        self._adopt_window(seq, num_blocks, digests)
        self._extend_window(seq, end)
        return True

    def catch_up(self, seq: int) -> int:
        num_blocks = self._blocks_with_window(seq)
        if not num_blocks:
            return 0
        # Freeing a block evicts nothing, so those of its own that it still needs are found again.
        self._shrink_window(seq, 0)
        self._adopt_window(seq, num_blocks, self._window_digests(seq, num_blocks))
        self._extend_window(seq, num_blocks + 1)
        return self._catch_up(seq, num_blocks)

    def _blocks_with_window(self, seq: int) -> int:
        """Returns the longest cached prefix that the sequence lacks and whose window is cached, or 0."""
        num_blocks = self._cached_blocks(seq)
        # The blocks from here up to `num_blocks` are known to be cached.
        found_from = num_blocks
        while num_blocks > self.num_computed[seq] // BLOCK_SLOTS:
            if found_from <= self._first_needed(num_blocks * BLOCK_SLOTS):
                return num_blocks
            found_from -= 1
            if not self.window_pool.has(self._digest(seq, found_from)):
                num_blocks = found_from
        return 0

    def _window_digests(self, seq: int, num_blocks: int) -> list[bytes]:
        start = self._first_needed(num_blocks * BLOCK_SLOTS)
        return [self._digest(seq, index) for index in range(start, num_blocks)]

    def _adopt_window(self, seq: int, end: int, digests: list[bytes]) -> None:
        """Gives a sequence that holds no window the cached one that ends at block `end`."""
        self._widen_windows()
        start = end - len(digests)
        self._window_blocks[seq, :start] = NULL_BLOCK
        self._window_blocks[seq, start:end] = [self.window_pool.share(digest) for digest in digests]
        self._window_starts[seq] = start
        self._window_ends[seq] = end

    def _extend_window(self, seq: int, end: int) -> bool:
        """Gives a sequence entries up to `end`, or returns False and changes nothing."""
        held_end = int(self._window_ends[seq])
        if end - held_end > self.window_pool.available:
            return False
        self._widen_windows()
        for index in range(held_end, end):
            self._window_blocks[seq, index] = self.window_pool.take()
        self._window_ends[seq] = max(end, held_end)
        return True

    def _widen_windows(self) -> None:
        width = self._blocks.shape[1]
        self._window_blocks = widened(self._window_blocks, width, self._inputs.rows_in_use)

    def _shrink_window(self, seq: int, end: int) -> None:
        """Frees the entries from `end` on, the last first, as the full layers' blocks are."""
        for block in self._window(seq)[max(0, end - self._window_starts[seq]) :][::-1]:
            self.window_pool.free(block)
        self._window_ends[seq] = min(end, self._window_ends[seq])
        self._window_starts[seq] = min(end, self._window_starts[seq])

    def _window(self, seq: int) -> list[int]:
        held = slice(self._window_starts[seq], self._window_ends[seq])
        blocks: list[int] = self._window_blocks[seq, held].tolist()
        return blocks

    def release(self, seq: int) -> None:
        super().release(seq)
        self._shrink_window(seq, 0)

    def grow(self, seqs: Ints, slots: Ints) -> Bools:
        has_room = super().grow(seqs, slots)
        ends = blocks_for_each(slots)
        for index in (has_room & (ends > self._window_ends[seqs])).nonzero()[0].tolist():
            has_room[index] = self._extend_window(int(seqs[index]), int(ends[index]))
        return has_room

    def reachable_slots(self, seq: int) -> int:
        blocks = int(self._window_ends[seq]) + self.window_pool.available
        return min(super().reachable_slots(seq), blocks * BLOCK_SLOTS)

    def trim(self, seqs: Ints) -> None:
        super().trim(seqs)
        for seq in seqs[self._window_ends[seqs] > self.num_blocks[seqs]].tolist():
            self._shrink_window(seq, int(self.num_blocks[seq]))

    def mark_computed(self, seqs: Ints, num_computed: Ints) -> None:
        """It also frees the blocks that no later row can see."""
        full_before = self.num_computed[seqs] // BLOCK_SLOTS
        full_now = num_computed // BLOCK_SLOTS
        super().mark_computed(seqs, num_computed)
        for row in (full_now > full_before).nonzero()[0].tolist():
            seq = int(seqs[row])
            for index in range(full_before[row], full_now[row]):
                block = int(self._window_blocks[seq, index])
                self.window_pool.take_over_name(block, self._digest(seq, index))

        starts = self._first_needed(num_computed)
        has_moved = starts > self._window_starts[seqs]
        for seq, start in zip(seqs[has_moved].tolist(), starts[has_moved].tolist(), strict=True):
            behind = self._window_blocks[seq, self._window_starts[seq] : start]
            for block in behind.tolist():
                self.window_pool.free(block)
            behind[:] = NULL_BLOCK
            self._window_starts[seq] = start

    def moves(self, seqs: Ints, from_slots: Ints, to_slots: Ints) -> tuple[Ints, Ints]:
        def in_both_pools(slots: Ints) -> Ints:
            indices, offsets = np.divmod(slots, BLOCK_SLOTS)
            blocks = self._window_blocks[seqs, indices].astype(np.int64)
            in_windows = self.total_slots + blocks * BLOCK_SLOTS + offsets
            return np.concatenate((self.slot_mapping(seqs, slots), in_windows))

        return in_both_pools(from_slots), in_both_pools(to_slots)

    def batch(
        self, seqs: Ints, trunk_rows: Ints, trees: PackedTrees, num_cached: Ints | None = None
    ) -> Batch:
        batch = super().batch(seqs, trunk_rows, trees, num_cached)
        if (blocks_for_each(batch.end_slots) > self._window_ends[seqs]).any():
            raise ValueError("a sequence's rows run past its window's blocks")
        self._widen_windows()
        width = batch.block_tables.shape[1]
        return replace(batch, window_tables=self._window_blocks[seqs, :width])

    def check_integrity(self) -> None:
        super().check_integrity()
        held = [block for seq in self._tables for block in self._window(seq)]
        self.window_pool.check_holders([NULL_BLOCK, *held])
