"""History lookup: guesses that a reply repeats an earlier reply under the same cache salt."""

from __future__ import annotations

import hashlib
import secrets

import numpy as np

from draftwire_accept import InputBatch
from draftwire_accept.ragged import Ints
from draftwire_speculation.forest import Source
from draftwire_speculation.guess_trees import GuessTrees
from draftwire_speculation.jit import IntTable, Positions, inner, kernel
from draftwire_speculation.proposer import ProposalContext
from draftwire_speculation.tree_kernels import LONGEST_MATCH

# Among millions of tokens, a match of under four is mostly chance.
_NGRAM_LENGTHS = (16, 8, 4)
# A token begins three n-grams, so with five slots few entries are pushed out before their text is.
_SLOTS_PER_TOKEN = 5
# A token has its id, its owner and its share of the hash table.
_BYTES_PER_TOKEN = 4 + 8 + 4 * _SLOTS_PER_TOKEN
# The owner of an unused position, and of the gap after each reply.
_NOBODY = 0
# 2**64 divided by the golden ratio, as a signed number. Products wrap around by design.
_HASH_FACTOR = -7046029254386353131


class ReplyHistory:
    """A suffix index of the latest replies, in a fixed amount of memory.

    The replies lie end to end in a ring, where new ones overwrite the oldest. A hash table leads from
    an n-gram to the position after its last use. The table stores no keys, and is never cleaned: each
    position that it gives is checked against the ring's tokens and their owners. So a collision or a
    stale entry can lose a guess, but never gives one owner another's text.
    """

    def __init__(self, max_bytes: int) -> None:
        capacity = max_bytes // _BYTES_PER_TOKEN
        self._token_ids = np.zeros(capacity, np.int32)
        self._owners = np.full(capacity, _NOBODY, np.int64)
        self._table = np.zeros(capacity * _SLOTS_PER_TOKEN, np.int32)
        self._end = 0

    @property
    def nbytes(self) -> int:
        return self._token_ids.nbytes + self._owners.nbytes + self._table.nbytes

    def add(self, owner: int, token_ids: Ints) -> None:
        """Stores a text. Of one that is longer than the ring, only the end is kept."""
        capacity = len(self._token_ids)
        token_ids = token_ids[-(capacity - 1) :]
        start = self._end if self._end + len(token_ids) < capacity else 0
        end = start + len(token_ids)
        self._token_ids[start:end] = token_ids
        self._owners[start:end] = owner
        self._owners[end] = _NOBODY
        self._end = end + 1
        _index(self._table, self._token_ids, owner, start, end)

    def look_up(self, owners: Ints, suffixes: IntTable, count: int) -> tuple[IntTable, Ints, Ints]:
        """Returns up to `count` tokens that followed each suffix, how many, and the match's length."""
        return _look_up(self._table, self._token_ids, self._owners, owners, suffixes, count)


class HistoryProposer:
    """Records each reply when its request leaves the drafter, and proposes from those recorded."""

    def __init__(self, inputs: InputBatch, max_bytes: int) -> None:
        self.history = ReplyHistory(max_bytes)
        self._inputs = inputs
        self._owners = np.full(inputs.capacity, _NOBODY, np.int64)
        # With a secret key, nobody can search for a salt that has the same owner as another.
        self._key = secrets.token_bytes(16)

    def add_sequence(self, seq: int, context: ProposalContext) -> bool:
        # During a rollout, one model's ids may be past the end of another's vocabulary.
        name = f"{context.vocab_size}:{context.cache_salt}".encode()
        digest = hashlib.blake2b(name, digest_size=8, key=self._key).digest()
        self._owners[seq] = int.from_bytes(digest, signed=True) | 1
        return True

    def remove_sequence(self, seq: int) -> None:
        owner = int(self._owners[seq])
        self._owners[seq] = _NOBODY
        token_ids = self._inputs.tokens(seq)
        prompt_length = int(self._inputs.prompt_lengths[seq])
        if owner != _NOBODY and len(token_ids) > prompt_length:
            # The end of the prompt is kept too, so that the reply's first tokens can be found.
            self.history.add(owner, token_ids[max(0, prompt_length - LONGEST_MATCH) :])

    def propose(self, trees: GuessTrees, nodes: Ints) -> None:
        seqs = trees.seqs_of(nodes)
        token_ids, counts, match_lengths = self.history.look_up(
            self._owners[seqs],
            trees.suffixes(nodes, LONGEST_MATCH),
            int(trees.max_depths[seqs].max()),
        )
        trees.add_continuations(nodes, token_ids, counts, match_lengths, Source.HISTORY)


@inner
def _slot(table: Positions, owner: int, token_ids: Ints, end: int, length: int) -> int:
    """Returns where in the table an owner's n-gram before `end` belongs."""
    state = (owner + length) * _HASH_FACTOR
    for index in range(end - length, end):
        state = (state ^ (state >> 29) ^ token_ids[index]) * _HASH_FACTOR
    return (state >> 24) % len(table)


@kernel
def _index(table: Positions, token_ids: Positions, owner: int, start: int, end: int) -> None:
    for position in range(start + 1, end):
        for length in _NGRAM_LENGTHS:
            if length <= position - start:
                table[_slot(table, owner, token_ids, position, length)] = position


@inner
def _match_length(
    token_ids: Positions, owners: Ints, position: int, owner: int, suffix: Ints
) -> int:
    """Returns how many of the owner's tokens before `position` agree with the end of `suffix`."""
    if owners[position] != owner:
        return 0
    length = 0
    while length < min(position, len(suffix)):
        index = position - 1 - length
        if owners[index] != owner or token_ids[index] != suffix[-1 - length]:
            break
        length += 1
    return length


@kernel
def _look_up(
    table: Positions,
    token_ids: Positions,
    owners: Ints,
    askers: Ints,
    suffixes: IntTable,
    count: int,
) -> tuple[IntTable, Ints, Ints]:
    continuations = np.zeros((len(askers), count), np.int64)
    counts = np.zeros(len(askers), np.int64)
    match_lengths = np.zeros(len(askers), np.int64)
    for row, owner in enumerate(askers):
        suffix = suffixes[row]
        for ngram_length in _NGRAM_LENGTHS:
            position = table[_slot(table, owner, suffix, len(suffix), ngram_length)]
            length = _match_length(token_ids, owners, position, owner, suffix)
            if length < ngram_length:
                continue
            match_lengths[row] = length
            # Every reply is followed by a gap, so this stays within the ring.
            while counts[row] < count and owners[position + counts[row]] == owner:
                continuations[row, counts[row]] = token_ids[position + counts[row]]
                counts[row] += 1
            break
    return continuations, counts, match_lengths
