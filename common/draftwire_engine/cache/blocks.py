"""The block allocator of the paged cache, with prefix caching. It holds no tensors."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from draftwire_accept.ragged import Ints
from draftwire_engine.cache.pool import BlockPool

# The number of tokens in a block. kBlockSlots in cpu/csrc/kernels.h must equal it.
BLOCK_SLOTS = 16
# What a table lists in place of the blocks that have fallen out of a window.
NULL_BLOCK = 0

TokenIds = Sequence[int] | Ints


def blocks_for(slots: int) -> int:
    """Returns the number of blocks that `slots` tokens need."""
    return -(-slots // BLOCK_SLOTS)


@dataclass(eq=False)
class BlockTable:
    """The blocks of one sequence. It remembers their hashes, so the sequence may only grow."""

    # Only sequences with the same salt share cached prefixes.
    salt: str = ""
    blocks: list[int] = field(default_factory=list)
    # The number of leading slots that hold the keys and values of committed tokens.
    computed: int = 0
    # If set, the logits of the rows from here on are needed, so they do not come from the cache.
    max_reused: int | None = None
    # A block's hash covers this many tokens past its end, if what it caches depends on them.
    lookahead: int = 0
    _digests: list[bytes] = field(default_factory=list)

    def reusable_blocks(self, token_ids: TokenIds) -> int:
        """Returns how many blocks may come from the cache. The last token's logits are always needed."""
        tokens = len(token_ids) - 1 if self.max_reused is None else self.max_reused
        return tokens // BLOCK_SLOTS

    def digest(self, token_ids: TokenIds, index: int) -> bytes:
        """Returns the hash of block `index`, which covers the salt and every token up to its end."""
        while len(self._digests) <= index:
            start = len(self._digests) * BLOCK_SLOTS
            parent = self._digests[-1] if start else hashlib.sha256(self.salt.encode()).digest()
            end = start + BLOCK_SLOTS + self.lookahead
            tokens = np.asarray(token_ids[start:end], np.int32).tobytes()
            self._digests.append(hashlib.sha256(parent + tokens).digest())
        return self._digests[index]

    def digests(self, token_ids: TokenIds, count: int) -> list[bytes]:
        """Returns the hashes of the first `count` blocks."""
        if count:
            self.digest(token_ids, count - 1)
        return self._digests[:count]

    def next_digest(self, token_ids: TokenIds) -> bytes | None:
        """Returns the hash of the first block that is not yet computed, if that could be shared."""
        index = self.computed // BLOCK_SLOTS
        return self.digest(token_ids, index) if index < self.reusable_blocks(token_ids) else None


class BlockAllocator(BlockPool):
    """Fills block tables, and shares the full blocks of a common prefix between sequences."""

    def cached_blocks(self, table: BlockTable, token_ids: TokenIds) -> int:
        """Returns how many leading blocks the table has computed, or could take from the cache."""
        count = table.computed // BLOCK_SLOTS
        reusable = table.reusable_blocks(token_ids)
        while count < reusable and table.digest(token_ids, count) in self._block_of:
            count += 1
        return count

    def open(
        self, table: BlockTable, token_ids: TokenIds, headroom: int = 0, hits: int | None = None
    ) -> bool:
        """Gives an empty table room for `token_ids`, starting from `hits` cached blocks, or all.

        Returns False, and changes nothing, unless `headroom` blocks would be left.
        """
        hits = self.cached_blocks(table, token_ids) if hits is None else hits
        digests = table.digests(token_ids, hits)
        needed = blocks_for(len(token_ids)) - self.count_in_use(digests)
        if needed + headroom > self.available:
            return False
        table.blocks = [self.share(digest) for digest in digests]
        table.computed = hits * BLOCK_SLOTS
        return self.grow(table, len(token_ids))

    def catch_up(self, table: BlockTable, token_ids: TokenIds, hits: int) -> None:
        """Swaps an open table's blocks, up to `hits`, for those that others have computed meanwhile."""
        for index in range(table.computed // BLOCK_SLOTS, hits):
            self.free(table.blocks[index])
            table.blocks[index] = self.share(table.digest(token_ids, index))
            table.computed = (index + 1) * BLOCK_SLOTS

    def reachable(self, table: BlockTable) -> int:
        """Returns the most slots that `table` could grow to now."""
        return (len(table.blocks) + self.available) * BLOCK_SLOTS

    def grow(self, table: BlockTable, slots: int) -> bool:
        """Makes room for `slots`, or returns False and changes nothing."""
        if slots > self.reachable(table):
            return False
        while len(table.blocks) < blocks_for(slots):
            table.blocks.append(self.take())
        return True

    def commit(self, table: BlockTable, token_ids: TokenIds, computed: int) -> None:
        """Records that the first `computed` of `token_ids` are cached, and shares their full blocks."""
        for index in range(table.computed // BLOCK_SLOTS, computed // BLOCK_SLOTS):
            digest = table.digest(token_ids, index)
            if not self.name(table.blocks[index], digest):
                self.take_over_name(table.blocks[index], digest)
        table.computed = computed

    def shrink(self, table: BlockTable, slots: int) -> None:
        """Frees the blocks past `slots`, the last first, so that a prefix is evicted after its endings."""
        while len(table.blocks) > blocks_for(slots):
            self.free(table.blocks.pop())
        table.computed = min(table.computed, slots)

    def close(self, table: BlockTable) -> None:
        self.shrink(table, 0)

    def check_integrity(self, tables: Iterable[BlockTable]) -> None:
        """Raises unless every block is free, or held by exactly those of `tables` that list it."""
        self.check_holders(block for table in tables for block in table.blocks)
