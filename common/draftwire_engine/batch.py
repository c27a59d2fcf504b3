"""A ragged batch: the rows that several sequences add in one forward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Segment:
    """One sequence's new rows, which fill consecutive slots from `first_slot` on.

    The slots hold a linear trunk and then a tree: node i lies in slot `trunk + i`, sees the trunk
    and its ancestors, and takes its position from its depth. Earlier passes may have computed the
    first nodes.
    """

    blocks: Sequence[int]
    first_slot: int
    token_ids: Sequence[int]
    parents: Sequence[int] = ()  # the whole tree's, -1 for the trunk's last token
    logits_indices: Sequence[int] = ()  # the rows whose logits are wanted, ascending

    @property
    def end_slot(self) -> int:
        return self.first_slot + len(self.token_ids)

    @property
    def trunk(self) -> int:
        return self.end_slot - len(self.parents)

    def node_positions(self) -> list[int]:
        nodes: list[int] = []
        for parent in self.parents:
            nodes.append(nodes[parent] + 1 if parent >= 0 else self.trunk)
        return nodes

    def positions(self) -> list[int]:
        trunk = self.trunk
        return [
            *range(self.first_slot, trunk),
            *self.node_positions()[max(0, self.first_slot - trunk) :],
        ]


class Batch:
    """Segments laid end to end."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self.token_ids: list[int] = []
        self.positions: list[int] = []
        self.logits_indices: list[int] = []
        for segment in segments:
            self.logits_indices += (len(self.token_ids) + row for row in segment.logits_indices)
            self.token_ids += segment.token_ids
            self.positions += segment.positions()
