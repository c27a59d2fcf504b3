"""The growing trees of guesses for a batch of sequences, which all proposers add to."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from draftwire_accept import InputBatch
from draftwire_accept.ragged import Bools, Floats, Ints
from draftwire_speculation import jit, tree_kernels
from draftwire_speculation.calibration import STARTING_WEIGHTS
from draftwire_speculation.forest import Source
from draftwire_speculation.nodes import NODE, Nodes

MAX_BRANCHES = 8
"""How many candidates a model gives for each node."""

# A tree holds this many nodes, which is four times the largest window. Further guesses are dropped.
_WIDTH = 1024
# The trees know this many of the ids that end a request. A guess behind another only wastes its row.
_MAX_ENDING_IDS = 8


class GuessTrees:
    """Holds a tree for each sequence of `inputs`, and keeps the guesses' probabilities current.

    A node is known by its index in `nodes`. Adding guesses keeps every index, while `advance`
    renumbers a tree's nodes. The probabilities come from the model in `calibration`.
    """

    def __init__(self, inputs: InputBatch, max_branches: int = MAX_BRANCHES) -> None:
        jit.compile_kernels()
        self.inputs = inputs
        self.nodes: Nodes = np.zeros(inputs.capacity * _WIDTH, NODE)
        self.sizes = np.zeros(inputs.capacity, np.int64)
        # By seq: a deeper guess could not become output, or would not be sent.
        self.max_depths = np.zeros(inputs.capacity, np.int64)
        self._weights = np.array(STARTING_WEIGHTS)
        self._ending_ids = np.full((inputs.capacity, _MAX_ENDING_IDS), -1)
        # At the highest setting there is no limit, so a guess from text can join all the model's.
        self._max_branches = 0 if max_branches == MAX_BRANCHES else max_branches

    def add_sequence(self, seq: int, ending_ids: Collection[int]) -> None:
        known = sorted(ending_ids)[:_MAX_ENDING_IDS]
        self._ending_ids[seq] = -1
        self._ending_ids[seq, : len(known)] = known
        self.clear(seq)

    def clear(self, seq: int) -> None:
        """Forgets a sequence's guesses."""
        tree_kernels.plant(self.nodes, self.sizes, seq, int(self.inputs.tokens(seq)[-1]))

    @staticmethod
    def seqs_of(nodes: Ints) -> Ints:
        return nodes // _WIDTH

    def indices(self, seq: int) -> range:
        """Returns the nodes of one tree, its root first."""
        return range(seq * _WIDTH, seq * _WIDTH + self.sizes[seq])

    def tree(self, seq: int) -> Nodes:
        """Returns a view of the nodes of one tree."""
        return self.nodes[seq * _WIDTH : seq * _WIDTH + self.sizes[seq]]

    def path_to(self, node: int) -> list[int]:
        """Returns the guessed tokens from the root down to `node`."""
        path: list[int] = self.suffixes(np.array([node]), int(self.nodes["depth"][node]))[
            0
        ].tolist()
        return path

    def suffixes(self, nodes: Ints, count: int) -> Ints:
        """Returns [nodes, count]: the last tokens of the text that ends at each node, -1 before it."""
        inputs = self.inputs
        return tree_kernels.suffixes(self.nodes, inputs.token_ids, inputs.lengths, nodes, count)

    def take_unseen(self, seqs: Ints, is_wanted: Bools, floor: float) -> Ints:
        """Returns the nodes that no text proposer has been asked about, and marks them as asked.

        They can have children, and are at least as likely as `floor`. `is_wanted` goes by `seq`.
        """
        return tree_kernels.take_unseen(
            self.nodes, self.sizes, self.max_depths, seqs, is_wanted, floor
        )

    def add_candidates(self, parents: Ints, token_ids: Ints, noisy_logprobs: Floats) -> None:
        """Adds a model's ranking of what follows each of `parents`.

        Both arrays are [parents, candidates], the best first. -inf marks a candidate that is missing.
        """
        tree_kernels.add_candidates(
            self.nodes,
            self.sizes,
            self._weights,
            self._ending_ids,
            parents,
            token_ids,
            noisy_logprobs,
        )
        self._rescore(parents)

    def add_continuations(
        self, parents: Ints, token_ids: Ints, counts: Ints, match_lengths: Ints, source: Source
    ) -> None:
        """Adds a chain below each of `parents`: text that followed a match of `match_lengths` tokens.

        `token_ids` is [parents, longest], of which each chain has its first `counts`. A chain is left
        out if its match is empty, or another proposer has had one at least as long at that node.
        """
        tree_kernels.add_continuations(
            self.nodes,
            self.sizes,
            self._weights,
            self._ending_ids,
            self.max_depths,
            parents,
            token_ids,
            counts,
            match_lengths,
            int(source),
        )
        self._rescore(parents)

    def add_listed_continuations(
        self, continuations: Sequence[tuple[int, Sequence[int], int]], source: Source
    ) -> None:
        """Adds continuations that are given as (node, token ids, match length)."""
        if not continuations:
            return
        nodes, chains, match_lengths = zip(*continuations, strict=True)
        counts = np.array([len(chain) for chain in chains])
        token_ids = np.zeros((len(chains), counts.max()), np.int64)
        for row, chain in enumerate(chains):
            token_ids[row, : len(chain)] = chain
        self.add_continuations(np.array(nodes), token_ids, counts, np.array(match_lengths), source)

    def forbid(self, nodes: Ints) -> None:
        """Keeps guesses, and all below them, out of every window."""
        self.nodes["forbidden"][nodes] = True
        self._rescore(nodes)

    def advance(self, seqs: Ints, token_ids: Ints, counts: Ints) -> tuple[int, int]:
        """Moves each root past newly committed tokens, and learns from them.

        `token_ids` is [seqs, longest], of which each has its first `counts`. Returns for how many
        tokens the model had ranked candidates, and how often its first choice was right. A guess
        teaches whether or not it reached the verifier in time: late is not wrong.
        """
        return tree_kernels.advance(
            self.nodes, self.sizes, self._weights, seqs, token_ids, counts, self._max_branches
        )

    def _rescore(self, changed: Ints) -> None:
        tree_kernels.rescore(self.nodes, self.sizes, changed, self._max_branches)
