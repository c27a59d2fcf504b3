"""N-gram prompt lookup: guesses that the text repeats what followed the same ending before."""

from __future__ import annotations

import numpy as np

from draftwire_accept import InputBatch
from draftwire_accept.ragged import Ints, spread
from draftwire_speculation.calibration import LONGEST_MATCH
from draftwire_speculation.guess_trees import GuessTrees
from draftwire_speculation.proposer import ProposalContext

_NGRAM_LENGTHS = (6, 3, 2, 1)
_LONGEST_NGRAM = max(_NGRAM_LENGTHS)
# 32 MiB, which holds most n-grams of a million tokens. Past that, new ones push old ones out.
_TABLE_BITS = 23
_TOKENS_INDEXED_AT_ONCE = 1 << 16


class LookupProposer:
    """Keeps one hash table for all sequences, from an n-gram to the position after its last use.

    The table stores no keys. Every position that it gives is checked against the sequence's own
    tokens, so a collision can lose a guess but never shows one request another's text.
    """

    def __init__(self, inputs: InputBatch) -> None:
        self._inputs = inputs
        self._positions = np.zeros(1 << _TABLE_BITS, np.int32)
        self._num_indexed = np.zeros(inputs.capacity, np.int64)
        # A hash is the top bits of a sum of random multiples. [tokens, n-grams], with zeros for the
        # tokens that lie before an n-gram.
        random = np.random.default_rng(0)
        shape = (_LONGEST_NGRAM, len(_NGRAM_LENGTHS))
        is_in_ngram = np.arange(_LONGEST_NGRAM, 0, -1)[:, None] <= _NGRAM_LENGTHS
        self._multipliers = (random.integers(1 << 63, size=shape) * 2 + 1) * is_in_ngram
        self._offsets = random.integers(1 << 63, size=(inputs.capacity, shape[1])) * 2

    def add_sequence(self, seq: int, context: ProposalContext) -> bool:
        self._num_indexed[seq] = 1
        return True

    def remove_sequence(self, seq: int) -> None:
        """Its entries stay until they are overwritten, which is harmless."""

    def propose(self, trees: GuessTrees, nodes: Ints) -> None:
        seqs = trees.nodes.trees[nodes]
        self._index_new_tokens(seqs)
        endings = trees.endings(nodes, LONGEST_MATCH)
        positions, match_lengths = self.find(seqs, endings)
        found = match_lengths.nonzero()[0]
        if len(found):
            token_ids, sizes = self._continue(trees, nodes[found], endings[found], positions[found])
            trees.add_continuations(nodes[found], token_ids, sizes, match_lengths[found])

    def _continue(
        self, trees: GuessTrees, nodes: Ints, endings: Ints, positions: Ints
    ) -> tuple[Ints, Ints]:
        """Returns the text from each position on, and how much of it there is.

        Past the committed tokens it runs through the node's own path, and then repeats from the start.
        """
        seqs = trees.nodes.trees[nodes]
        depths = trees.nodes.depths[nodes]
        longest = trees.max_depths[seqs].max()
        num_committed = self._inputs.lengths[seqs] - positions
        periods = (num_committed + depths)[:, None]
        offsets = np.arange(longest) % periods
        is_committed = offsets < num_committed[:, None]
        committed = self._inputs.token_ids[
            seqs[:, None], positions[:, None] + offsets * is_committed
        ]
        from_the_end = np.maximum(offsets - periods, -LONGEST_MATCH)
        guessed = endings[np.arange(len(nodes))[:, None], from_the_end]
        sizes = np.where(depths <= LONGEST_MATCH, longest, np.minimum(num_committed, longest))
        return np.where(is_committed, committed, guessed), sizes

    def find(self, seqs: Ints, endings: Ints) -> tuple[Ints, Ints]:
        """Returns the position that follows each ending's longest match, and that match's length.

        `endings` is [seqs, LONGEST_MATCH] token ids. The length is 0 where nothing matches.
        """
        positions = self._positions[self._hash(seqs, endings[:, -_LONGEST_NGRAM:])]
        # A position past the end is another sequence's, and 0 has nothing before it to match.
        positions[positions >= self._inputs.lengths[seqs, None]] = 0
        earlier = self._inputs.tokens_before(seqs[:, None], positions, LONGEST_MATCH)
        is_equal = (earlier == endings[:, None]) & (earlier >= 0)
        match_lengths = np.logical_and.accumulate(is_equal[:, :, ::-1], axis=2).sum(axis=2)
        best = (np.arange(len(seqs)), match_lengths.argmax(axis=1))
        return positions[best], match_lengths[best]

    def _index_new_tokens(self, seqs: Ints) -> None:
        lengths = self._inputs.lengths
        behind = seqs[self._num_indexed[seqs] < lengths[seqs]]
        if not len(behind):
            return
        behind = np.unique(behind)
        owners, offsets = spread(lengths[behind] - self._num_indexed[behind])
        for start in range(0, len(owners), _TOKENS_INDEXED_AT_ONCE):
            chunk = slice(start, start + _TOKENS_INDEXED_AT_ONCE)
            owner_seqs = behind[owners[chunk]]
            positions = self._num_indexed[owner_seqs] + offsets[chunk]
            ngrams = self._inputs.tokens_before(owner_seqs, positions, _LONGEST_NGRAM)
            self._positions[self._hash(owner_seqs, ngrams)] = positions[:, None]
        self._num_indexed[behind] = lengths[behind]

    def _hash(self, seqs: Ints, endings: Ints) -> Ints:
        """Returns [seqs, n-grams] places in the table. The arithmetic wraps around by design."""
        sums = endings @ self._multipliers + self._offsets[seqs]
        places: Ints = (sums >> (64 - _TABLE_BITS)) & ((1 << _TABLE_BITS) - 1)
        return places
