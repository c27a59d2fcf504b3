"""A ragged batch: the rows that several sequences add in one forward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from draftwire_engine.cache.blocks import BLOCK_SLOTS, blocks_for


@dataclass(frozen=True)
class Segment:
    """One sequence's new rows, which fill consecutive slots from `first_slot` on.

    A sequence's slots hold a linear trunk, and then a tree of guesses. Node i of the tree lies in
    slot `trunk + i`, attends to the trunk and its ancestors, and takes its position from its depth.
    Earlier passes may already have computed the first nodes.
    """

    # The sequence's block table.
    blocks: Sequence[int]
    first_slot: int
    token_ids: Sequence[int]
    # The parent of each node in the whole tree, with -1 for the trunk's last token.
    parents: Sequence[int] = ()
    # The new rows whose logits are wanted, in ascending order.
    logits_indices: Sequence[int] = ()

    @property
    def end_slot(self) -> int:
        return self.first_slot + len(self.token_ids)

    @property
    def trunk(self) -> int:
        """The number of slots before the tree."""
        return self.end_slot - len(self.parents)

    def check_blocks(self) -> None:
        """Raises if the block table is too short. Native kernels would write out of bounds."""
        if self.end_slot > len(self.blocks) * BLOCK_SLOTS:
            raise ValueError("a segment's rows run past its blocks")

    def node_positions(self) -> list[int]:
        """Returns the position of each node in the whole tree."""
        positions: list[int] = []
        for parent in self.parents:
            positions.append(positions[parent] + 1 if parent >= 0 else self.trunk)
        return positions

    def positions(self) -> list[int]:
        """Returns the position of each new row."""
        trunk = self.trunk
        cached_nodes = max(0, self.first_slot - trunk)
        return [*range(self.first_slot, trunk), *self.node_positions()[cached_nodes:]]


def synthetic_segment(
    rows: int,
    vocab_size: int,
    *,
    context: int = 0,
    as_guesses: bool = False,
    all_logits: bool = True,
) -> Segment:
    """Returns `rows` made-up rows behind `context` cached tokens, for timing or sizing a pass.

    With `as_guesses`, the rows after the first are a chain of guesses. Without `all_logits`, only
    the last row gets logits. The pass overwrites the cache's first blocks, so they must be unused.
    """
    return Segment(
        blocks=range(blocks_for(context + rows)),
        first_slot=context,
        # The tokens vary, so that a mixture of experts reads as many experts as it would in use.
        token_ids=[row % vocab_size for row in range(rows)],
        parents=range(-1, rows - 2) if as_guesses else (),
        logits_indices=range(rows) if all_logits else (rows - 1,),
    )


class Batch:
    """The input of one forward pass: segments laid end to end, with no padding."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self.token_ids: list[int] = []
        self.positions: list[int] = []
        self.logits_indices: list[int] = []
        for segment in segments:
            self.logits_indices += (len(self.token_ids) + row for row in segment.logits_indices)
            self.token_ids += segment.token_ids
            self.positions += segment.positions()
