"""Ragged arrays: a list of different length for each sequence of a batch, laid end to end."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]
Bools = NDArray[np.bool_]

NO_INTS: Ints = np.zeros(0, np.int64)


def starts_of(sizes: Ints) -> Ints:
    """Returns where each list begins."""
    starts: Ints = sizes.cumsum() - sizes
    return starts


def spread(sizes: Ints) -> tuple[Ints, Ints]:
    """Returns, for each element, the list that holds it and its offset in that list.

    Sizes [2, 0, 3] give [0, 0, 2, 2, 2] and [0, 1, 0, 1, 2].
    """
    owners = np.arange(len(sizes)).repeat(sizes)
    return owners, np.arange(len(owners)) - starts_of(sizes)[owners]


def padded(values: NDArray[Any], sizes: Ints) -> NDArray[Any]:
    """Returns the lists as the rows of a table, which has at least one column and zeros elsewhere."""
    table = np.zeros((len(sizes), sizes.max(initial=1)), values.dtype)
    table[np.arange(table.shape[1]) < sizes[:, None]] = values
    return table


def unpadded(table: NDArray[Any], sizes: Ints) -> NDArray[Any]:
    """The reverse of `padded`."""
    values: NDArray[Any] = table[np.arange(table.shape[1]) < sizes[:, None]]
    return values


def widened(table: NDArray[Any], columns: int, rows_in_use: int) -> NDArray[Any]:
    """Returns `table`, or a copy with at least `columns` columns. Pages that stay zero cost nothing."""
    if columns <= table.shape[1]:
        return table
    wider = np.zeros((len(table), max(columns, 2 * table.shape[1])), table.dtype)
    wider[:rows_in_use, : table.shape[1]] = table[:rows_in_use]
    return wider


@dataclass(frozen=True)
class PackedTrees:
    """A tree of guessed tokens for each sequence of a batch. A parent comes before its children."""

    sizes: Ints  # [sequences]
    token_ids: Ints  # [nodes]
    parents: Ints  # [nodes], numbered within each tree; -1 is the last committed token
    depths: Ints  # [nodes], how many guesses come before each
    sources: Ints | None = None  # [nodes], what proposed each. Acceptance does not read it.

    @classmethod
    def empty(cls, sequences: int) -> Self:
        return cls(np.zeros(sequences, np.int64), NO_INTS, NO_INTS, NO_INTS)

    @classmethod
    def of(cls, trees: list[tuple[Any, Any]]) -> Self:
        """Packs trees that are given as (token ids, parents)."""
        depths: list[int] = []
        for token_ids, parents in trees:
            first = len(depths)
            for node, (token_id, parent) in enumerate(zip(token_ids, parents, strict=True)):
                if token_id < 0 or not -1 <= parent < node:
                    raise ValueError(f"guess {node} has token {token_id} and parent {parent}")
                depths.append(depths[first + parent] + 1 if parent >= 0 else 0)
        return cls(
            sizes=np.array([len(parents) for _, parents in trees], np.int64),
            token_ids=np.array([t for token_ids, _ in trees for t in token_ids], np.int64),
            parents=np.array([p for _, parents in trees for p in parents], np.int64),
            depths=np.array(depths, np.int64),
        )

    def tree(self, index: int) -> tuple[list[int], list[int]]:
        """Returns one tree's token ids and parents."""
        start = int(self.sizes[:index].sum())
        nodes = slice(start, start + self.sizes[index])
        return self.token_ids[nodes].tolist(), self.parents[nodes].tolist()
