"""The growing trees of guesses for a batch of sequences, which all proposers add to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from draftwire_accept import InputBatch
from draftwire_accept.ragged import NO_INTS, Bools, Floats, Ints, spread
from draftwire_speculation import calibration
from draftwire_speculation.calibration import Calibration
from draftwire_speculation.forest import Forest, likeliest_first, ranks_within

MAX_BRANCHES = 8
"""How many candidates a model gives for each node."""

# A continuation ends where its path becomes less likely than this.
_NEGLIGIBLE = 0.004
# The probability of a guess that must not be sent. Its descendants come out negligible too.
_NEVER = 0.0


@dataclass
class Nodes(Forest):
    """A forest with one tree for each sequence, numbered by its `seq`.

    A tree's only top node is its root, the last committed token. All other nodes are guesses.
    """

    features: Floats  # [nodes, NUM_FEATURES], the evidence for the node's token
    p_paths: Floats  # the probability that the node is accepted, with all its ancestors
    match_lengths: Ints  # of the earlier text that suggests the token; 0 if none does
    expanded: Bools  # a model has ranked the tokens that may follow it
    looked_up: Bools  # the proposers that read text have been asked what may follow it
    forbidden: Bools  # the request's grammar does not allow it
    offered: Bools  # it is in the newest window that was sent
    in_pass: Bools  # the running pass is expected to verify it
    cache_offsets: Ints  # its slot in the draft model's cache, after the committed tokens; or -1


def _new_nodes(
    trees: Ints, parents: Ints, token_ids: Ints, depths: Ints, features: Floats
) -> Nodes:
    count = len(trees)
    expanded, looked_up, forbidden, offered, in_pass = np.zeros((5, count), bool)
    return Nodes(
        trees=trees,
        parents=parents,
        token_ids=token_ids,
        depths=depths,
        p_given_parent=np.ones(count),
        features=features,
        p_paths=np.ones(count),
        match_lengths=np.zeros(count, np.int64),
        expanded=expanded,
        looked_up=looked_up,
        forbidden=forbidden,
        offered=offered,
        in_pass=in_pass,
        cache_offsets=np.full(count, -1),
    )


def _new_roots(seqs: Ints, token_ids: Ints) -> Nodes:
    features = np.zeros((len(seqs), calibration.NUM_FEATURES))
    return _new_nodes(seqs, np.full(len(seqs), -1), token_ids, np.zeros_like(seqs), features)


class GuessTrees:
    """Holds the guesses for the sequences of `inputs`, and keeps their probabilities current.

    A node is known by its index in `nodes`. Adding guesses keeps every index, while `advance` and
    `remove` renumber the nodes.
    """

    def __init__(self, inputs: InputBatch, max_branches: int = MAX_BRANCHES) -> None:
        self.inputs = inputs
        self.nodes = _new_roots(NO_INTS, NO_INTS)
        self.calibration = Calibration()
        # By seq: a deeper guess could not become output, or would not be sent.
        self.max_depths = np.zeros(inputs.capacity, np.int64)
        self._max_branches = max_branches

    def of(self, seqs: Ints) -> Bools:
        """Returns which nodes belong to these sequences."""
        wanted = np.zeros(self.inputs.capacity, bool)
        wanted[seqs] = True
        return wanted[self.nodes.trees]

    def roots(self, seqs: Ints) -> Ints:
        """Returns each sequence's root. A sequence with no tree gets one."""
        tops = (self.nodes.parents < 0).nonzero()[0]
        root_of = np.full(self.inputs.capacity, -1)
        root_of[self.nodes.trees[tops]] = tops
        treeless = seqs[root_of[seqs] < 0]
        if len(treeless):
            root_of[treeless] = len(self.nodes) + np.arange(len(treeless))
            last_tokens = self.inputs.token_ids[treeless, self.inputs.lengths[treeless] - 1]
            self.nodes.extend(_new_roots(treeless, last_tokens))
        return root_of[seqs]

    def remove(self, seqs: Ints) -> None:
        self.nodes = self.nodes.keep(~self.of(seqs))

    def can_grow(self, nodes: Ints) -> Bools:
        """Returns which of `nodes` could be followed by a guess that becomes output."""
        seqs = self.nodes.trees[nodes]
        has_room = self.nodes.depths[nodes] < self.max_depths[seqs]
        return has_room & ~self.inputs.ends_with(seqs, self.nodes.token_ids[nodes])

    def path_to(self, node: int) -> list[int]:
        """Returns the guessed tokens from the root down to `node`."""
        path = []
        while self.nodes.parents[node] >= 0:
            path.append(int(self.nodes.token_ids[node]))
            node = self.nodes.parents[node]
        return path[::-1]

    def endings(self, nodes: Ints, count: int) -> Ints:
        """Returns [nodes, count]: the last tokens of the text that ends at each node, -1 before it."""
        seqs = self.nodes.trees[nodes]
        depths = self.nodes.depths[nodes]
        endings = self.inputs.tokens_before(seqs, self.inputs.lengths[seqs] + depths, count)
        for steps_up in range(min(count, depths.max())):
            guessed = depths > steps_up
            endings[guessed, -1 - steps_up] = self.nodes.token_ids[nodes[guessed]]
            nodes = self.nodes.parents[nodes]
        return endings

    def add_candidates(self, parents: Ints, token_ids: Ints, noisy_logprobs: Floats) -> None:
        """Adds a model's ranking of what follows each of `parents`.

        Both arrays are [parents, candidates], the best first. -inf marks a candidate that is missing.
        """
        nodes = self.nodes
        nodes.expanded[parents] = True
        is_new = np.isfinite(noisy_logprobs)

        # Children that the text proposers have added keep their subtrees, and get the new evidence.
        row_of = np.full(len(nodes) + 1, -1)
        row_of[parents] = np.arange(len(parents))
        matched = (row_of[nodes.parents] >= 0).nonzero()[0]
        if len(matched):
            rows = row_of[nodes.parents[matched]]
            is_same = (token_ids[rows] == nodes.token_ids[matched, None]) & is_new[rows]
            # One that the model did not rank is taken to be a little worse than its last candidate.
            unranked = noisy_logprobs[rows, -1] - 1
            logprobs = np.where(is_same, noisy_logprobs[rows], unranked[:, None]).max(axis=1)
            features = calibration.candidate_features(logprobs, is_same[:, 0])
            nodes.features[matched] = calibration.with_matches(
                features, nodes.match_lengths[matched]
            )
            same_rows, same_ranks = is_same.nonzero()
            is_new[rows[same_rows], same_ranks] = False

        rows, ranks = is_new.nonzero()
        above = parents[rows]
        features = calibration.candidate_features(noisy_logprobs[is_new], ranks == 0)
        nodes.extend(
            _new_nodes(
                nodes.trees[above], above, token_ids[is_new], nodes.depths[above] + 1, features
            )
        )
        self.rescore()

    def add_continuations(
        self, parents: Ints, token_ids: Ints, sizes: Ints, match_lengths: Ints
    ) -> None:
        """Adds a chain below each of `parents`: text that followed a match of `match_lengths` tokens.

        `token_ids` is [parents, longest], of which each chain has its first `sizes`. A chain is left
        out if another proposer has had a match at least as long at that node.
        """
        nodes = self.nodes
        sizes = np.minimum(sizes, self.max_depths[nodes.trees[parents]] - nodes.depths[parents])
        sizes[self._merge_with_children(parents, token_ids[:, 0], match_lengths)] = 0

        chains, offsets = spread(sizes)
        lengths = match_lengths[chains] + offsets
        features = calibration.match_features(lengths)
        p_given_parent = np.zeros(token_ids.shape)
        p_given_parent[chains, offsets] = self.calibration.p_given_parent(
            features, np.arange(len(chains))
        )
        # Nothing follows a token that ends the request.
        ends = self.inputs.ends_with(nodes.trees[parents[chains]], token_ids[chains, offsets])
        if ends.any():
            is_cut = ends & (offsets + 1 < token_ids.shape[1])
            p_given_parent[chains[is_cut], offsets[is_cut] + 1] = 0
        p_paths = nodes.p_paths[parents, None] * p_given_parent.cumprod(axis=1)
        kept = p_paths[chains, offsets] >= _NEGLIGIBLE

        chains = chains[kept]
        offsets = offsets[kept]
        above = parents[chains]
        added = _new_nodes(
            trees=nodes.trees[above],
            parents=np.where(offsets == 0, above, len(nodes) - 1 + np.arange(len(chains))),
            token_ids=token_ids[chains, offsets],
            depths=nodes.depths[above] + 1 + offsets,
            features=features[kept],
        )
        added.match_lengths = lengths[kept]
        # Only the end of a chain needs another look.
        added.looked_up[:-1] = offsets[1:] > 0
        nodes.extend(added)
        self.rescore()

    def add_listed_continuations(
        self, continuations: Sequence[tuple[int, Sequence[int], int]]
    ) -> None:
        """Adds continuations that are given as (node, token ids, match length)."""
        if not continuations:
            return
        nodes, chains, match_lengths = zip(*continuations, strict=True)
        sizes = np.array([len(chain) for chain in chains])
        token_ids = np.zeros((len(chains), sizes.max()), np.int64)
        for row, chain in enumerate(chains):
            token_ids[row, : len(chain)] = chain
        self.add_continuations(np.array(nodes), token_ids, sizes, np.array(match_lengths))

    def _merge_with_children(self, parents: Ints, token_ids: Ints, match_lengths: Ints) -> Ints:
        """Credits matches to children that exist. Returns the matches that need no chain of their own."""
        nodes = self.nodes
        row_of = np.full(len(nodes) + 1, -1)
        row_of[parents] = np.arange(len(parents))
        children = (row_of[nodes.parents] >= 0).nonzero()[0]
        if not len(children):
            return NO_INTS
        rows = row_of[nodes.parents[children]]
        is_same = nodes.token_ids[children] == token_ids[rows]
        is_outmatched = nodes.match_lengths[children] >= match_lengths[rows]

        improved = is_same & ~is_outmatched
        credited = children[improved]
        lengths = match_lengths[rows[improved]]
        nodes.match_lengths[credited] = lengths
        nodes.features[credited] = np.where(
            nodes.expanded[nodes.parents[credited], None],
            calibration.with_matches(nodes.features[credited], lengths),
            calibration.match_features(lengths),
        )
        return rows[is_same | is_outmatched]

    def forbid(self, nodes: Ints) -> None:
        """Keeps guesses, and all below them, out of every window."""
        self.nodes.forbidden[nodes] = True
        self.rescore()

    def rescore(self) -> None:
        """Computes every node's probability from the evidence for it and for its siblings."""
        nodes = self.nodes
        # A forbidden guess takes no probability from its siblings, and neither does a root.
        groups = np.where(nodes.forbidden, 0, nodes.parents + 1)
        p_given_parent = self.calibration.p_given_parent(nodes.features, groups)
        p_given_parent[nodes.parents < 0] = 1
        p_given_parent[nodes.forbidden] = _NEVER
        if self._max_branches < MAX_BRANCHES:
            order = likeliest_first(groups, p_given_parent)
            is_extra = (ranks_within(groups[order]) >= self._max_branches) & (groups[order] > 0)
            p_given_parent[order[is_extra]] = _NEVER
        nodes.p_given_parent = p_given_parent
        nodes.p_paths = nodes.p_path()

    def advance(self, seqs: Ints, counts: Ints) -> Bools:
        """Moves each root past the last `counts` tokens of its sequence, which were just committed.

        Returns, for each of those tokens that the model had ranked, whether its first choice was
        right. A guess teaches whether or not it reached the verifier in time: late is not wrong.
        """
        nodes = self.nodes
        advances = np.zeros(self.inputs.capacity, np.int64)
        advances[seqs] = counts
        moves = advances[nodes.trees]
        if not moves.any():
            return np.zeros(0, bool)

        # A path begins with the old root, so the new root lies at the depth of `counts`.
        paths = np.zeros((self.inputs.capacity, counts.max() + 1), np.int64)
        paths[seqs] = self.inputs.tokens_from(
            seqs, self.inputs.lengths[seqs] - counts - 1, paths.shape[1]
        )
        agrees = nodes.agrees_with(paths, np.where(advances > 0, advances + 1, 0))
        is_passed = agrees & (nodes.depths < moves)
        first_was_right = self._learn(is_passed, agrees)

        self.nodes = nodes.take((agrees & ~is_passed).nonzero()[0])
        moved = advances[self.nodes.trees]
        self.nodes.depths -= moved
        self.nodes.cache_offsets[moved > 0] = -1
        self.rescore()
        return first_was_right

    def _learn(self, is_passed: Bools, was_chosen: Bools) -> Bools:
        """Learns from the children of the nodes that the committed tokens have passed."""
        nodes = self.nodes
        guesses = (is_passed[nodes.parents] & (nodes.parents >= 0) & ~nodes.forbidden).nonzero()[0]
        features = nodes.features[guesses]
        self.calibration.learn(
            features, nodes.parents[guesses], was_chosen[guesses], max(1, int(is_passed.sum()))
        )
        return was_chosen[guesses[features[:, calibration.IS_FIRST] > 0]]
