"""The block tables of a batch, as one array that lasts from step to step."""

from __future__ import annotations

import numpy as np

from draftwire_accept import InputBatch
from draftwire_accept.ragged import Bools, Ints, PackedTrees, spread, starts_of, widened
from draftwire_engine.batch import Batch
from draftwire_engine.cache.blocks import BLOCK_SLOTS, BlockAllocator, BlockTable

_FIRST_WIDTH = 16


def blocks_for_each(slots: Ints) -> Ints:
    """Returns the number of blocks that each count of `slots` needs."""
    return -(-slots // BLOCK_SLOTS)


class BlockTables:
    """Maps the sequences of `inputs` to cache blocks, and builds each pass's `Batch` from that map.

    A step calls the allocator only for the few sequences that cross into another block. So blocks that
    held rejected guesses stay with their sequence, until the cache runs short.

    The subclasses in `hybrid_tables` add what layers with windows and recurrent layers need.
    """

    # Whether a prompt gets some of its room chunk by chunk, and not all when it is opened.
    grows_during_prefill = False
    # Whether a pass that failed can run again. It cannot if it may have advanced a state.
    passes_can_repeat = True

    def __init__(self, block_count: int, inputs: InputBatch) -> None:
        self.allocator = BlockAllocator(block_count)
        self.total_slots = block_count * BLOCK_SLOTS
        # The most rows that a sequence could add in one pass, if it had the cache to itself.
        self.max_chunk_rows = self.total_slots
        self.num_blocks = np.zeros(inputs.capacity, np.int64)
        # The leading slots that hold the keys and values of committed tokens.
        self.num_computed = np.zeros(inputs.capacity, np.int64)
        # See `BlockTable.lookahead`. A draft head sets it, before any sequence is registered.
        self.lookahead = 0
        self._inputs = inputs
        self._blocks = np.zeros((inputs.capacity, _FIRST_WIDTH), np.int32)
        self._tables: dict[int, BlockTable] = {}

    @property
    def usage(self) -> float:
        """The share of the blocks that sequences hold."""
        return 1 - self.allocator.available / self.allocator.block_count

    @property
    def vacancies(self) -> int:
        """How many more sequences could be opened, if there were blocks for their tokens."""
        return self._inputs.capacity

    def num_uncomputed(self, seqs: Ints) -> Ints:
        """While a sequence decodes this is 1: its last token has not been through the model."""
        return self._inputs.lengths[seqs] - self.num_computed[seqs]

    def register(self, seq: int, cache_salt: str) -> None:
        """Gives a new sequence an empty table."""
        self._tables[seq] = BlockTable(cache_salt, lookahead=self.lookahead)

    def limit_reuse(self, seq: int, tokens: int | None) -> None:
        """Lets a sequence take at most `tokens` from the prefix cache. None lifts the limit."""
        self._tables[seq].max_reused = tokens

    def open(self, seq: int, headroom: int = 0) -> bool:
        """Gives an empty table room for its tokens, starting from their longest cached prefix.

        It fails, changing nothing, unless `headroom` blocks would be left.
        """
        return self._open(seq, headroom, self._cached_blocks(seq))

    def _open(self, seq: int, headroom: int, hits: int) -> bool:
        table = self._tables[seq]
        if not self.allocator.open(table, self._inputs.tokens(seq), headroom, hits):
            return False
        self.num_computed[seq] = table.computed
        self._mirror(seq)
        return True

    def catch_up(self, seq: int) -> int:
        """Takes the blocks of its prefix that others have cached since. Returns the tokens saved."""
        return self._catch_up(seq, self._cached_blocks(seq))

    def _cached_blocks(self, seq: int) -> int:
        """Returns how many leading blocks a sequence has computed, or could take from the cache."""
        table = self._tables[seq]
        # The allocator hears only of commits that fill a block, so its count may be lower.
        table.computed = int(self.num_computed[seq])
        return self.allocator.cached_blocks(table, self._inputs.tokens(seq))

    def _catch_up(self, seq: int, hits: int) -> int:
        table = self._tables[seq]
        computed = table.computed
        self.allocator.catch_up(table, self._inputs.tokens(seq), hits)
        taken = slice(computed // BLOCK_SLOTS, table.computed // BLOCK_SLOTS)
        self._blocks[seq, taken] = table.blocks[taken]
        self.num_computed[seq] = table.computed
        return table.computed - computed

    def _digest(self, seq: int, index: int) -> bytes:
        return self._tables[seq].digest(self._inputs.tokens(seq), index)

    def next_digest(self, seq: int) -> bytes | None:
        """Sequences for which this is equal are about to compute the same block."""
        return self._tables[seq].next_digest(self._inputs.tokens(seq))

    def release(self, seq: int) -> None:
        """Frees a sequence's blocks. Its full ones stay in the prefix cache."""
        self.allocator.close(self._tables[seq])
        self.num_blocks[seq] = 0
        self.num_computed[seq] = 0

    def grow(self, seqs: Ints, slots: Ints) -> Bools:
        """Makes room for `slots` in each sequence, in order, and returns which of them have it."""
        has_room = blocks_for_each(slots) <= self.num_blocks[seqs]
        short = (~has_room).nonzero()[0]
        for index, seq, wanted in zip(
            short, seqs[short].tolist(), slots[short].tolist(), strict=True
        ):
            if self.allocator.grow(self._tables[seq], wanted):
                self._mirror(seq)
                has_room[index] = True
        return has_room

    def grow_towards(self, seqs: Ints, slots: Ints) -> Ints:
        """Makes room for as many of `slots` as fit in each sequence, and returns how many that is."""
        reached = slots.copy()
        for index in (~self.grow(seqs, slots)).nonzero()[0]:
            one = slice(index, index + 1)
            reached[index] = min(slots[index], self.reachable_slots(int(seqs[index])))
            self.grow(seqs[one], reached[one])
        return reached

    def reachable_slots(self, seq: int) -> int:
        """Returns the most slots that a sequence could grow to now."""
        return self.allocator.reachable(self._tables[seq])

    def trim(self, seqs: Ints) -> None:
        """Frees the blocks that these sequences hold only for guesses."""
        needed = blocks_for_each(self._inputs.lengths[seqs])
        for seq in seqs[self.num_blocks[seqs] > needed].tolist():
            table = self._tables[seq]
            self.allocator.shrink(table, int(self._inputs.lengths[seq]))
            self.num_blocks[seq] = len(table.blocks)

    def mark_computed(self, seqs: Ints, num_computed: Ints) -> None:
        """Records how many leading tokens are cached. Blocks that are now full can be shared."""
        filled = num_computed // BLOCK_SLOTS > self.num_computed[seqs] // BLOCK_SLOTS
        self.num_computed[seqs] = num_computed
        for seq, count in zip(seqs[filled].tolist(), num_computed[filled].tolist(), strict=True):
            self.allocator.commit(self._tables[seq], self._inputs.tokens(seq), count)

    def slot_mapping(self, seqs: Ints, slots: Ints) -> Ints:
        """Returns where the given slots of the sequences lie in the whole cache."""
        blocks, offsets = np.divmod(slots, BLOCK_SLOTS)
        mapping: Ints = self._blocks[seqs, blocks].astype(np.int64) * BLOCK_SLOTS + offsets
        return mapping

    def moves(self, seqs: Ints, from_slots: Ints, to_slots: Ints) -> tuple[Ints, Ints]:
        """Returns the arguments of `Runner.move_slots` that move these slots within their sequences."""
        return self.slot_mapping(seqs, from_slots), self.slot_mapping(seqs, to_slots)

    def keep_paths(self, seqs: Ints, nodes: Ints, counts: Ints) -> None:
        """Notes that each sequence's last pass accepted the first `counts` of its row of `nodes`."""

    def for_launch(self, seqs: Ints, batch: Batch) -> Batch:
        """Completes a batch. Unlike `batch`, it must be called once for each pass that is launched."""
        return batch

    def batch(
        self, seqs: Ints, trunk_rows: Ints, trees: PackedTrees, num_cached: Ints | None = None
    ) -> Batch:
        """Lays out a pass: each sequence's next `trunk_rows` committed tokens, then its guesses.

        The first `num_cached` guesses of each tree are in the cache already, from an earlier pass.
        No row's logits are wanted yet.
        """
        computed = self.num_computed[seqs]
        num_cached = np.zeros_like(seqs) if num_cached is None else num_cached
        query_lens = trunk_rows + trees.sizes - num_cached
        owners, offsets = spread(query_lens)
        guess_offsets = offsets - trunk_rows[owners]
        is_guess = guess_offsets >= 0
        positions = computed[owners] + offsets * ~is_guess
        token_ids = self._inputs.token_ids[seqs[owners], positions * ~is_guess]
        if len(trees.token_ids):
            guess_owners = owners[is_guess]
            nodes = (starts_of(trees.sizes) + num_cached)[guess_owners] + guess_offsets[is_guess]
            token_ids[is_guess] = trees.token_ids[nodes]
            positions[is_guess] += trunk_rows[guess_owners] + trees.depths[nodes]
        return Batch(
            token_ids=token_ids,
            positions=positions,
            query_lens=query_lens,
            first_slots=computed + num_cached,
            trees=trees,
            block_tables=self._blocks[seqs, : self.num_blocks[seqs].max()],
            seqs=seqs,
        )

    def check_integrity(self) -> None:
        """Raises unless the array, the tables and the allocator all agree."""
        self.allocator.check_integrity(self._tables.values())
        for seq, table in self._tables.items():
            if self._blocks[seq, : self.num_blocks[seq]].tolist() != table.blocks:
                raise AssertionError("the array of blocks differs from a table")

    def _mirror(self, seq: int) -> None:
        """Copies a table's new blocks into the array."""
        blocks = self._tables[seq].blocks
        if len(blocks) > self._blocks.shape[1]:
            self._blocks = widened(self._blocks, len(blocks), self._inputs.rows_in_use)
        known = self.num_blocks[seq]
        self._blocks[seq, known : len(blocks)] = blocks[known:]
        self.num_blocks[seq] = len(blocks)
