"""Shares out the records that guesses leave in a recurrent model. It holds no tensors."""

from __future__ import annotations

import numpy as np

from draftwire_accept import InputBatch
from draftwire_accept.ragged import Bools, Ints, spread, widened

_FIRST_WIDTH = 16
_MOVED = -1


class Records:
    """Lists the records of each sequence: those of its nodes, and those of its accepted path.

    The nodes' records last until the tree is replaced, so that a draft can grow it over several
    passes. The path's last until the sequence's next pass has replayed them.
    """

    def __init__(self, count: int, inputs: InputBatch) -> None:
        self.available = count
        self.num_nodes = np.zeros(inputs.capacity, np.int64)
        self.path_lens = np.zeros(inputs.capacity, np.int64)
        self._inputs = inputs
        # What each sequence last asked for, which may be the nodes of several passes to come.
        self._wanted_nodes = np.zeros(inputs.capacity, np.int64)
        # A stack of the first `available`, so that few pages are ever touched.
        self._free = np.arange(count)[::-1].copy()
        self._nodes = np.zeros((inputs.capacity, _FIRST_WIDTH), np.int32)
        self._paths = np.zeros((inputs.capacity, _FIRST_WIDTH), np.int32)

    def grow(self, seqs: Ints, num_nodes: Ints) -> Bools:
        """Makes room for `num_nodes` in each sequence, in order, and returns which of them have it."""
        self._wanted_nodes[seqs] = num_nodes
        wanted = np.maximum(num_nodes - self.num_nodes[seqs], 0)
        has_room = np.ones(len(seqs), bool)
        if not wanted.any():
            return has_room
        if wanted.sum() > self.available:
            left = self.available
            for index, count in enumerate(wanted.tolist()):
                has_room[index] = count <= left
                left -= count * int(has_room[index])
            wanted *= has_room
        self._nodes = widened(self._nodes, int(num_nodes.max()), self._inputs.rows_in_use)
        owners, offsets = spread(wanted)
        self.available -= len(owners)
        taken = self._free[self.available : self.available + len(owners)]
        self._nodes[seqs[owners], self.num_nodes[seqs][owners] + offsets] = taken
        self.num_nodes[seqs] += wanted
        return has_room

    def use(self, seqs: Ints, tree_sizes: Ints) -> tuple[Ints, Ints]:
        """Returns the records of a pass: the paths', and the nodes'. It frees the paths and old nodes."""
        if (tree_sizes > self.num_nodes[seqs]).any():
            raise ValueError("a sequence's guesses run past its records")
        paths = _listed(self._paths, seqs, self.path_lens[seqs])
        self._give_back(paths)
        self.path_lens[seqs] = 0
        self._shrink(seqs, np.clip(self._wanted_nodes[seqs], tree_sizes, self.num_nodes[seqs]))
        return paths, _listed(self._nodes, seqs, tree_sizes)

    def keep_paths(self, seqs: Ints, nodes: Ints, counts: Ints) -> None:
        """Makes a path of each sequence's first `counts` of `nodes`, and frees its other nodes."""
        owners, depths = spread(counts)
        accepted = (seqs[owners], nodes[owners, depths])
        self._paths = widened(self._paths, nodes.shape[1], self._inputs.rows_in_use)
        self._paths[seqs[owners], depths] = self._nodes[accepted]
        self._nodes[accepted] = _MOVED
        self.path_lens[seqs] = counts
        self._shrink(seqs, np.zeros_like(seqs))

    def release(self, seq: int) -> None:
        self._wanted_nodes[seq] = 0
        self.use(np.array([seq]), np.zeros(1, np.int64))

    def check_integrity(self) -> None:
        """Raises unless every record is free, or listed once."""
        seqs = np.arange(self._inputs.capacity)
        paths = _listed(self._paths, seqs, self.path_lens)
        nodes = _listed(self._nodes, seqs, self.num_nodes)
        records = np.concatenate((paths, nodes, self._free[: self.available]))
        if not np.array_equal(np.sort(records), np.arange(len(self._free))):
            raise AssertionError("a record is lost or listed twice")

    def _shrink(self, seqs: Ints, num_nodes: Ints) -> None:
        owners, offsets = spread(self.num_nodes[seqs] - num_nodes)
        records = self._nodes[seqs[owners], num_nodes[owners] + offsets]
        self._give_back(records[records != _MOVED])
        self.num_nodes[seqs] = num_nodes

    def _give_back(self, records: Ints) -> None:
        self._free[self.available : self.available + len(records)] = records
        self.available += len(records)


def _listed(table: Ints, seqs: Ints, counts: Ints) -> Ints:
    """Returns the first `counts` entries of these sequences' rows, end to end."""
    owners, offsets = spread(counts)
    entries: Ints = table[seqs[owners], offsets]
    return entries
