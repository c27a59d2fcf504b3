"""The trees of a whole batch as flat arrays, so that no operation loops over streams or nodes."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from draftwire_accept.ragged import NO_INTS, Bools, Floats, Ints, PackedTrees, spread, starts_of

MAX_NODES = 256
"""The most guesses in one window."""


class Source(enum.IntEnum):
    """What proposed a guess. The values are those of `draftwire.v1.GuessSource`.

    A guess that several sources make counts for the first to make it, and the draft service's come
    before the head's. So each source is credited with what it adds.
    """

    OTHER = 0  # a drafter that does not say
    HEAD = 1
    DRAFT_MODEL = 2
    LOOKUP = 3
    PREDICTION = 4
    GRAMMAR = 5
    HISTORY = 6

    @property
    def label(self) -> str:
        """Its name in metrics, traces and replies."""
        return self.name.lower()


def along_paths(
    parents: Ints, values: NDArray[Any], operation: np.ufunc, identity: float
) -> NDArray[Any]:
    """Combines each node's value with those of all its ancestors, as in a product or a sum.

    It jumps pointers: each round doubles how far up a value reaches, so depth d takes log d rounds.
    """
    # Index -1, the parent of a top node, reads the last element, which changes nothing.
    combined = np.empty(len(values) + 1, values.dtype)
    combined[:-1] = values
    combined[-1] = identity
    reach = np.concatenate((parents, (-1,)))
    while reach.max() >= 0:
        combined = operation(combined, combined[reach])
        reach = reach[reach]
    return combined[:-1]


def ranks_within(groups: Ints) -> Ints:
    """Numbers the elements of each group from 0. `groups` must be sorted."""
    return np.arange(len(groups)) - groups.searchsorted(groups)


def likeliest_first(groups: Ints, probabilities: Floats) -> Ints:
    """Returns the order that sorts by group, and then by falling probability.

    The sort is stable, so a parent stays ahead of a child that is just as likely.
    """
    return (groups - 0.5 * probabilities).argsort(kind="stable")


@dataclass
class Forest:
    """Any number of trees of guessed tokens. Every array has one element for each node.

    The trees' nodes may be interleaved, but a parent always comes before its children.
    """

    tree_ids: Ints  # which tree the node is in
    parents: Ints  # an index into these arrays, or -1 for a top node
    token_ids: Ints
    depths: Ints  # 0 for a top node
    p_given_parent: Floats  # the probability that the node is accepted if its parent is
    sources: Ints = field(default_factory=lambda: NO_INTS)  # values of `Source`; OTHER if left out

    def __post_init__(self) -> None:
        if not len(self.sources):
            self.sources = np.zeros(len(self.tree_ids), np.int64)

    def __len__(self) -> int:
        return len(self.tree_ids)

    @staticmethod
    def empty() -> Forest:
        return Forest(NO_INTS, NO_INTS, NO_INTS, NO_INTS, np.zeros(0))

    @staticmethod
    def unpack(
        sizes: Ints, token_ids: Ints, parents: Ints, p_given_parent: Floats, sources: Ints = NO_INTS
    ) -> Forest:
        """Reads trees that lie end to end, with parents numbered within each tree."""
        trees, _ = spread(sizes)
        parents = np.where(parents < 0, -1, parents + starts_of(sizes)[trees])
        depths = along_paths(parents, np.ones(len(parents), np.int64), np.add, 0) - 1
        return Forest(trees, parents, token_ids, depths, p_given_parent, sources)

    def pack(self, num_trees: int) -> PackedTrees:
        """The reverse of `unpack`. The nodes must be sorted by tree."""
        if np.count_nonzero(
            self.depths != np.where(self.parents < 0, 0, self.depths[self.parents] + 1)
        ):
            raise ValueError("a guess has lost its parent")
        sizes = np.bincount(self.tree_ids, minlength=num_trees)
        parents = np.where(self.parents < 0, -1, self.parents - starts_of(sizes)[self.tree_ids])
        return PackedTrees(sizes, self.token_ids, parents, self.depths, self.sources)

    def p_path(self) -> Floats:
        """Returns the probability that each node is accepted, together with all its ancestors.

        No node's is above its parent's, so the likeliest nodes always form trees. A verified guess
        that had lost its parent would put wrong tokens in the output.
        """
        products = along_paths(self.parents, self.p_given_parent, np.multiply, 1)
        # A parent's and its child's factors are grouped differently, and so are rounded differently.
        return along_paths(self.parents, products, np.minimum, 1)

    def take(self, nodes: Ints) -> Self:
        """Returns a forest of these nodes, in this order. A node that loses its parent is a top node."""
        taken = type(self)(**{name: column[nodes] for name, column in vars(self).items()})
        new_index = np.full(len(self) + 1, -1)
        new_index[nodes] = np.arange(len(nodes))
        taken.parents = new_index[taken.parents]
        return taken

    def keep(self, kept: Bools) -> Self:
        return self if kept.all() else self.take(kept.nonzero()[0])

    def extend(self, added: Self) -> None:
        """Appends nodes. Their parents must already be numbered as they will be in this forest."""
        for name, column in vars(added).items():
            setattr(self, name, np.concatenate((getattr(self, name), column)))

    def agrees_with(self, paths: Ints, lengths: Ints) -> Bools:
        """Returns which nodes lie on their tree's path, or below its end.

        `paths` is [trees, longest] token ids, of which each tree has its first `lengths`.
        """
        expected = paths[self.tree_ids, np.minimum(self.depths, paths.shape[1] - 1)]
        agrees = (self.depths >= lengths[self.tree_ids]) | (self.token_ids == expected)
        return along_paths(self.parents, agrees, np.logical_and, True)

    def follow(self, committed: Ints, counts: Ints) -> Self:
        """Returns what is left below each tree's committed tokens: nothing if they leave the tree.

        `committed` is [trees, longest] token ids, of which each tree has its first `counts`.
        """
        below = self.agrees_with(committed, counts) & (self.depths >= counts[self.tree_ids])
        left = self.take(below.nonzero()[0])
        left.depths -= counts[left.tree_ids]
        return left
