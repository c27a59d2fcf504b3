"""The block allocator of the paged cache, with prefix caching. It holds no tensors."""

from __future__ import annotations

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from draftwire_accept.ragged import Ints

# The number of tokens in a block. kBlockSlots in cpu/csrc/kernels.h must equal it.
BLOCK_SLOTS = 16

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

    def next_digest(self, token_ids: TokenIds) -> bytes | None:
        """Returns the hash of the first block that is not yet computed, if that could be shared."""
        index = self.computed // BLOCK_SLOTS
        return self.digest(token_ids, index) if index < self.reusable_blocks(token_ids) else None


class BlockAllocator:
    """Hands out blocks, and shares the full blocks of a common prefix between sequences.

    A block is in use, evictable (unused, but holding a prefix that may be wanted again), or empty.
    """

    def __init__(self, block_count: int) -> None:
        self.block_count = block_count
        self._ref_counts = [0] * block_count
        # A stack, so that the same blocks are used again and few pages are ever touched.
        self._empty = list(reversed(range(block_count)))
        # The least recently used comes first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        """The number of blocks that no sequence is using."""
        return len(self._empty) + len(self._evictable)

    def open(self, table: BlockTable, token_ids: TokenIds, headroom: int = 0) -> bool:
        """Gives an empty table room for `token_ids`, starting from their longest cached prefix.

        Returns False, and changes nothing, unless `headroom` blocks would be left.
        """
        hits = []
        for index in range(table.reusable_blocks(token_ids)):
            block = self._block_of.get(table.digest(token_ids, index))
            if block is None:
                break
            hits.append(block)
        needed = blocks_for(len(token_ids)) - sum(self._ref_counts[block] > 0 for block in hits)
        if needed + headroom > self.available:
            return False
        for block in hits:
            self._share(block)
        table.blocks = hits
        table.computed = len(hits) * BLOCK_SLOTS
        return self.grow(table, len(token_ids))

    def catch_up(self, table: BlockTable, token_ids: TokenIds) -> None:
        """Swaps an open table's next blocks for any that other sequences have computed meanwhile."""
        while (digest := table.next_digest(token_ids)) and digest in self._block_of:
            index = table.computed // BLOCK_SLOTS
            self._free(table.blocks[index])
            table.blocks[index] = self._share(self._block_of[digest])
            table.computed = (index + 1) * BLOCK_SLOTS

    def reachable(self, table: BlockTable) -> int:
        """Returns the most slots that `table` could grow to now."""
        return (len(table.blocks) + self.available) * BLOCK_SLOTS

    def grow(self, table: BlockTable, slots: int) -> bool:
        """Makes room for `slots`, or returns False and changes nothing."""
        if slots > self.reachable(table):
            return False
        while len(table.blocks) < blocks_for(slots):
            table.blocks.append(self._take())
        return True

    def commit(self, table: BlockTable, token_ids: TokenIds, computed: int) -> None:
        """Records that the first `computed` of `token_ids` are cached, and shares their full blocks."""
        for index in range(table.computed // BLOCK_SLOTS, computed // BLOCK_SLOTS):
            digest = table.digest(token_ids, index)
            block = table.blocks[index]
            if self._block_of.setdefault(digest, block) == block:
                self._digest_of[block] = digest
        table.computed = computed

    def shrink(self, table: BlockTable, slots: int) -> None:
        """Frees the blocks past `slots`, the last first, so that a prefix is evicted after its endings."""
        while len(table.blocks) > blocks_for(slots):
            self._free(table.blocks.pop())
        table.computed = min(table.computed, slots)

    def close(self, table: BlockTable) -> None:
        self.shrink(table, 0)

    def _share(self, block: int) -> int:
        self._ref_counts[block] += 1
        self._evictable.pop(block, None)
        return block

    def _free(self, block: int) -> None:
        self._ref_counts[block] -= 1
        if self._ref_counts[block]:
            return
        if block in self._digest_of:
            self._evictable[block] = None
        else:
            self._empty.append(block)

    def _take(self) -> int:
        """Allocates an empty block, or else evicts the least recently used one."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._digest_of.pop(block)]
        self._ref_counts[block] = 1
        return block

    def check_integrity(self, tables: Iterable[BlockTable]) -> None:
        """Raises unless every block is free, or held by exactly those of `tables` that list it."""
        held = Counter(block for table in tables for block in table.blocks)
        if held != {block: count for block, count in enumerate(self._ref_counts) if count}:
            raise AssertionError("the blocks' reference counts differ from the tables")
        if sorted([*held, *self._empty, *self._evictable]) != list(range(self.block_count)):
            raise AssertionError("a block is lost or listed twice")
        if {block: digest for digest, block in self._block_of.items()} != self._digest_of:
            raise AssertionError("the prefix index is inconsistent")
