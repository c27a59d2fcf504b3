"""A tree of guessed tokens, and its form on the wire."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from draftwire.errors import InvalidFieldError
from draftwire.v1.verifier_pb2 import Window

MAX_NODES = 256


@dataclass(frozen=True)
class Tree:
    """Nodes in an order that puts parents first. The root is -1, and holds no guess."""

    token_ids: Sequence[int] = ()
    parents: Sequence[int] = ()
    confidences: Sequence[float] = ()  # the chance of a node given its parent; may be empty

    def __len__(self) -> int:
        return len(self.token_ids)

    @classmethod
    def from_window(cls, window: Window) -> Tree:
        """Checks the window's shape. Its ids and position are for the receiver to check."""
        count = len(window.token_ids)
        if count > MAX_NODES:
            raise InvalidFieldError(
                "window.token_ids", f"has {count} nodes; the limit is {MAX_NODES}"
            )
        for name, values in (("parents", window.parents), ("confidences", window.confidences)):
            if len(values) not in (0, count):
                raise InvalidFieldError(
                    f"window.{name}", f"has {len(values)} values for {count} nodes"
                )
        parents = list(window.parents or range(-1, count - 1))
        for node, parent in enumerate(parents):
            if not -1 <= parent < node:
                raise InvalidFieldError(
                    "window.parents", f"node {node} has parent {parent}, not -1 or an earlier node"
                )
        if len(set(zip(parents, window.token_ids, strict=True))) < count:
            raise InvalidFieldError("window.token_ids", "two siblings have the same token")
        if not all(0 <= confidence <= 1 for confidence in window.confidences):
            raise InvalidFieldError("window.confidences", "each must be from 0 to 1")
        return cls(list(window.token_ids), parents, list(window.confidences))

    def to_window(self, position: int) -> Window:
        return Window(
            position=position,
            token_ids=self.token_ids,
            parents=self.parents,
            confidences=self.confidences,
        )

    def depths(self) -> list[int]:
        """For each node, how many guesses come before it."""
        depths: list[int] = []
        for parent in self.parents:
            depths.append(depths[parent] + 1 if parent >= 0 else 0)
        return depths

    def chances(self) -> list[float]:
        """For each node, the chance that it is accepted; 1 where there are no confidences."""
        chances: list[float] = []
        for node, parent in enumerate(self.parents):
            confidence = self.confidences[node] if self.confidences else 1.0
            chances.append(confidence * (chances[parent] if parent >= 0 else 1.0))
        return chances

    def subtree(self, nodes: Iterable[int], root: int = -1) -> Tree:
        """Those of `nodes` that hang from `root` through others of them."""
        renumbered = {root: -1}
        for node in sorted(nodes):
            if self.parents[node] in renumbered:
                renumbered[node] = len(renumbered) - 1
        kept = list(renumbered)[1:]
        return Tree(
            [self.token_ids[node] for node in kept],
            [renumbered[self.parents[node]] for node in kept],
            [self.confidences[node] for node in kept] if self.confidences else (),
        )

    def follow(self, committed: Sequence[int]) -> Tree:
        """What is left below the committed tokens: nothing if they leave the tree."""
        if not committed or not self:
            return self
        children = {
            edge: n for n, edge in enumerate(zip(self.parents, self.token_ids, strict=True))
        }
        reached = -1
        for token in committed:
            if (reached, token) not in children:
                return Tree()
            reached = children[reached, token]
        return self.subtree(range(reached + 1, len(self)), reached)


def worthwhile(chances: Sequence[float], seconds: Sequence[float], tokens_per_second: float) -> int:
    """How many nodes to verify: the count whose expected tokens most exceed the worth of its time.

    `chances` falls, and `seconds[n]` is the time of a pass with n nodes. Every count is tried,
    because that time is not linear: it is flat while memory limits a pass, and steps at each tile.
    """
    best_count, best_surplus, expected = 0, 0.0, 0.0
    for count, (chance, cost) in enumerate(zip(chances, seconds[1:], strict=False), start=1):
        expected += chance
        surplus = expected - tokens_per_second * (cost - seconds[0])
        if surplus > best_surplus:
            best_count, best_surplus = count, surplus
    return best_count
