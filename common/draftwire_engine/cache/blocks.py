"""Hands out cache blocks, and keeps finished prefixes for reuse. It holds no tensors."""

from __future__ import annotations

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

BLOCK_SLOTS = 16


def blocks_for(slots: int) -> int:
    return -(-slots // BLOCK_SLOTS)


@dataclass(eq=False)
class BlockTable:
    """One sequence's part of the cache. Its tokens may only grow."""

    salt: str = ""
    blocks: list[int] = field(default_factory=list)
    computed: int = 0  # leading slots that hold the keys and values of committed tokens
    _digests: list[bytes] = field(default_factory=list)

    def digest(self, token_ids: Sequence[int], index: int) -> bytes:
        """Names block `index` by the salt and every token up to its end."""
        while len(self._digests) <= index:
            start = len(self._digests) * BLOCK_SLOTS
            before = self._digests[-1] if start else hashlib.sha256(self.salt.encode()).digest()
            tokens = array("i", token_ids[start : start + BLOCK_SLOTS]).tobytes()
            self._digests.append(hashlib.sha256(before + tokens).digest())
        return self._digests[index]


class BlockAllocator:
    def __init__(self, block_count: int) -> None:
        self.block_count = block_count
        self._users = [0] * block_count
        self._empty = list(reversed(range(block_count)))  # a stack, so that few pages are touched
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unused, the oldest first
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def open(self, table: BlockTable, token_ids: Sequence[int], headroom: int = 0) -> bool:
        """Gives an empty table room for `token_ids`, starting from their longest cached prefix.

        Fails, changing nothing, unless `headroom` blocks would be left.
        """
        hits = []
        for index in range((len(token_ids) - 1) // BLOCK_SLOTS):  # the last token's row must run
            block = self._block_of.get(table.digest(token_ids, index))
            if block is None:
                break
            hits.append(block)
        needed = blocks_for(len(token_ids)) - sum(self._users[block] > 0 for block in hits)
        if needed + headroom > self.available:
            return False
        for block in hits:
            self._users[block] += 1
            self._idle.pop(block, None)
        table.blocks, table.computed = hits, len(hits) * BLOCK_SLOTS
        return self.grow(table, len(token_ids))

    def reachable(self, table: BlockTable) -> int:
        """The most slots that `table` could grow to now."""
        return (len(table.blocks) + self.available) * BLOCK_SLOTS

    def grow(self, table: BlockTable, slots: int) -> bool:
        """Makes room for `slots`, or fails and changes nothing."""
        if slots > self.reachable(table):
            return False
        while len(table.blocks) < blocks_for(slots):
            table.blocks.append(self._take())
        return True

    def commit(self, table: BlockTable, token_ids: Sequence[int], computed: int) -> None:
        """Records that the first `computed` of `token_ids` are cached; their full blocks can be shared."""
        for index in range(table.computed // BLOCK_SLOTS, computed // BLOCK_SLOTS):
            digest, block = table.digest(token_ids, index), table.blocks[index]
            if self._block_of.setdefault(digest, block) == block:
                self._digest_of[block] = digest
        table.computed = computed

    def shrink(self, table: BlockTable, slots: int) -> None:
        """Returns the blocks past `slots`, the last first, so that a prefix outlives its endings."""
        while len(table.blocks) > blocks_for(slots):
            block = table.blocks.pop()
            self._users[block] -= 1
            if self._users[block]:
                continue
            if block in self._digest_of:
                self._idle[block] = None
            else:
                self._empty.append(block)
        table.computed = min(table.computed, slots)

    def close(self, table: BlockTable) -> None:
        self.shrink(table, 0)

    def _take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._digest_of.pop(block)]
        self._users[block] = 1
        return block

    def check_integrity(self, tables: Iterable[BlockTable]) -> None:
        """Raises unless every block is free, or held by exactly those of `tables` that list it."""
        held = Counter(block for table in tables for block in table.blocks)
        if held != {block: users for block, users in enumerate(self._users) if users}:
            raise AssertionError("the blocks' user counts differ from the tables")
        if sorted([*held, *self._empty, *self._idle]) != list(range(self.block_count)):
            raise AssertionError("a block is lost or listed twice")
        if {block: digest for digest, block in self._block_of.items()} != self._digest_of:
            raise AssertionError("the prefix index is inconsistent")
