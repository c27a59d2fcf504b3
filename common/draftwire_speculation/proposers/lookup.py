"""N-gram prompt lookup: guesses that the text repeats what followed the same suffix before."""

from __future__ import annotations

import numpy as np

from draftwire_accept import InputBatch
from draftwire_accept.ragged import Ints
from draftwire_speculation.forest import Source
from draftwire_speculation.guess_trees import GuessTrees
from draftwire_speculation.jit import IntTable, Positions, TokenTable, inner, kernel
from draftwire_speculation.nodes import Nodes
from draftwire_speculation.proposer import ProposalContext
from draftwire_speculation.tree_kernels import LONGEST_MATCH

_NGRAM_LENGTHS = (6, 3, 2, 1)
# 32 MiB, which holds most n-grams of a million tokens. Past that, new ones push old ones out.
_TABLE_BITS = 23
# 2**64 divided by the golden ratio, as a signed number. Products wrap around by design.
_HASH_FACTOR = -7046029254386353131


class LookupProposer:
    """Keeps one hash table for all sequences, from an n-gram to the position after its last use.

    The table stores no keys. Every position that it gives is checked against the sequence's own
    tokens, so a collision can lose a guess but never shows one request another's text.
    """

    def __init__(self, inputs: InputBatch) -> None:
        self._inputs = inputs
        self._table = np.zeros(1 << _TABLE_BITS, np.int32)
        self._num_indexed = np.zeros(inputs.capacity, np.int64)

    def add_sequence(self, seq: int, context: ProposalContext) -> bool:
        self._num_indexed[seq] = 0
        return True

    def remove_sequence(self, seq: int) -> None:
        """Does nothing. The sequence's entries stay until they are overwritten, which is harmless."""

    def propose(self, trees: GuessTrees, nodes: Ints) -> None:
        inputs = self._inputs
        token_ids, counts, match_lengths = _look_up(
            self._table,
            self._num_indexed,
            inputs.token_ids,
            inputs.lengths,
            trees.nodes,
            trees.max_depths,
            nodes,
            trees.suffixes(nodes, LONGEST_MATCH),
        )
        trees.add_continuations(nodes, token_ids, counts, match_lengths, Source.LOOKUP)


@inner
def _place(seq: int, token_ids: Ints, end: int, length: int) -> int:
    """Returns where in the table the n-gram before `end` belongs."""
    state = (seq * 8 + length) * _HASH_FACTOR
    for index in range(end - length, end):
        state = (state ^ (state >> 29) ^ token_ids[index]) * _HASH_FACTOR
    return (state >> (64 - _TABLE_BITS)) & ((1 << _TABLE_BITS) - 1)


@inner
def _longest_match(table: Positions, seq: int, text: Ints, suffix: Ints) -> tuple[int, int]:
    """Returns the position after the longest match of `suffix` in `text`, and that match's length."""
    best_position = best_length = 0
    for ngram_length in _NGRAM_LENGTHS:
        position = table[_place(seq, suffix, len(suffix), ngram_length)]
        # A position past the end is another sequence's.
        limit = min(position, len(suffix)) if position < len(text) else 0
        length = 0
        while length < limit and text[position - 1 - length] == suffix[-1 - length]:
            length += 1
        if length > best_length:
            best_position = position
            best_length = length
    return best_position, best_length


@kernel
def _look_up(
    table: Positions,
    num_indexed: Ints,
    token_ids: TokenTable,
    lengths: Ints,
    nodes: Nodes,
    max_depths: Ints,
    last_nodes: Ints,
    suffixes: IntTable,
) -> tuple[IntTable, Ints, Ints]:
    """Returns the text that follows each suffix's match, how much there is, and the match's length."""
    width = len(nodes) // len(lengths)
    longest = 0
    for last_node in last_nodes:
        longest = max(longest, max_depths[last_node // width])
    continuations = np.zeros((len(last_nodes), longest), np.int64)
    counts = np.zeros(len(last_nodes), np.int64)
    match_lengths = np.zeros(len(last_nodes), np.int64)

    for row, last_node in enumerate(last_nodes):
        seq = last_node // width
        text = token_ids[seq, : lengths[seq]]
        for position in range(num_indexed[seq], len(text)):
            for ngram_length in _NGRAM_LENGTHS:
                if ngram_length <= position:
                    table[_place(seq, text, position, ngram_length)] = position
        num_indexed[seq] = len(text)

        position, match_lengths[row] = _longest_match(table, seq, text, suffixes[row])
        # Past the committed tokens the text runs through the node's own path, and then repeats.
        depth = nodes[last_node]["depth"]
        num_committed = len(text) - position
        period = num_committed + depth
        counts[row] = longest if depth <= suffixes.shape[1] else min(num_committed, longest)
        for index in range(counts[row] if match_lengths[row] else 0):
            offset = index % period
            is_committed = offset < num_committed
            continuations[row, index] = (
                text[position + offset] if is_committed else suffixes[row, offset - period]
            )
    return continuations, counts, match_lengths
