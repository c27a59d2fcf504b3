"""A pool of numbered blocks with reference counts and a prefix index. It holds no tensors."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterable


class BlockPool:
    """Hands out blocks, and finds those whose contents have been named by a prefix's digest.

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

    def has(self, digest: bytes) -> bool:
        return digest in self._block_of

    def count_in_use(self, digests: Iterable[bytes]) -> int:
        """Returns how many of these cached blocks can be shared without lowering `available`."""
        return sum(self._ref_counts[self._block_of[digest]] > 0 for digest in digests)

    def take(self) -> int:
        """Allocates an empty block, or else evicts the least recently used one."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._digest_of.pop(block)]
        self._ref_counts[block] = 1
        return block

    def share(self, digest: bytes) -> int:
        """Returns the block of that name, which the caller must free."""
        block = self._block_of[digest]
        self._ref_counts[block] += 1
        self._evictable.pop(block, None)
        return block

    def free(self, block: int) -> None:
        self._ref_counts[block] -= 1
        if self._ref_counts[block]:
            return
        if block in self._digest_of:
            self._evictable[block] = None
        else:
            self._empty.append(block)

    def name(self, block: int, digest: bytes) -> bool:
        """Lets others find a block in use. Returns False if another block has that name already."""
        if self._block_of.setdefault(digest, block) != block:
            return False
        self._digest_of[block] = digest
        return True

    def take_over_name(self, block: int, digest: bytes) -> None:
        """Names a block, in place of any unused copy of it.

        The copy is older, so it would be evicted first, and cut off every block that follows it.
        """
        self.discard(digest)
        self.name(block, digest)

    def discard(self, digest: bytes) -> None:
        """Empties the block of that name at once, if it is still cached and nobody is using it."""
        block = self._block_of.get(digest)
        if block is not None and block in self._evictable:
            del self._evictable[block], self._block_of[digest], self._digest_of[block]
            self._empty.append(block)

    def check_holders(self, held_blocks: Iterable[int]) -> None:
        """Raises unless every block is free, or in use exactly as often as it is listed."""
        held = Counter(held_blocks)
        if held != {block: count for block, count in enumerate(self._ref_counts) if count}:
            raise AssertionError("the blocks' reference counts differ from the tables")
        if sorted([*held, *self._empty, *self._evictable]) != list(range(self.block_count)):
            raise AssertionError("a block is lost or listed twice")
        if {block: digest for digest, block in self._block_of.items()} != self._digest_of:
            raise AssertionError("the prefix index is inconsistent")
