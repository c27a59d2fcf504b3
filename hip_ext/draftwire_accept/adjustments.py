"""The tokens whose logits a request adjusts: those that it penalises, biases or masks."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftwire_accept import records
from draftwire_accept.ragged import NO_INTS, Ints

_TOKEN_BITS = 32
_TOKEN_MASK = (1 << _TOKEN_BITS) - 1


def token_keys(seqs: Ints | int, token_ids: Ints) -> Ints:
    """Returns one integer for each pair, which sorts by sequence and then by token."""
    keys: Ints = (np.asarray(seqs, np.int64) << _TOKEN_BITS) | token_ids
    return keys


def key_ranges(keys: Ints, seqs: Ints | int, end_token: int = _TOKEN_MASK) -> tuple[Any, Any]:
    """Returns where each sequence's part of the sorted `keys` begins and ends."""
    first = np.asarray(seqs, np.int64) << _TOKEN_BITS
    return keys.searchsorted(first), keys.searchsorted(first + end_token)


class Adjustments:
    """One table of entries for a whole batch, in the form that the kernels read.

    It is sorted by sequence and token, and it lasts from step to step: a step only counts its new
    tokens, so penalties cost the same at any length of output.
    """

    def __init__(self) -> None:
        self.entries: NDArray[Any] = np.zeros(0, records.ENTRY)
        self._keys = NO_INTS

    def ranges(self, seqs: Ints, vocab_size: int) -> tuple[Ints, Ints]:
        """Returns where each sequence's entries begin and end. A draft may lack the highest ids."""
        return key_ranges(self._keys, seqs, vocab_size)

    def locate(self, seqs: Ints | int, token_ids: Ints) -> Ints:
        """Returns the index of each token's entry. One that is missing is added, with no effect yet."""
        keys = token_keys(seqs, token_ids)
        places = self._keys.searchsorted(keys)
        is_missing = self._keys.searchsorted(keys, side="right") == places
        if not is_missing.any():
            return places
        new_keys = np.unique(keys[is_missing])
        new_entries = np.zeros(len(new_keys), records.ENTRY)
        new_entries["token"] = new_keys & _TOKEN_MASK
        before = self._keys.searchsorted(new_keys)
        self._keys = np.insert(self._keys, before, new_keys)
        self.entries = _insert_records(self.entries, before, new_entries)
        return self._keys.searchsorted(keys)

    def flag(self, seq: int, token_ids: Ints, flag: int) -> None:
        places = self.locate(seq, token_ids)
        self.entries["flags"][places] |= flag

    def set_bias(self, seq: int, token_ids: Ints, biases: list[float]) -> None:
        places = self.locate(seq, token_ids)
        self.entries["bias"][places] = biases

    def count_output(self, seqs: Ints, token_ids: Ints) -> None:
        places = self.locate(seqs, token_ids)
        np.add.at(self.entries["output_count"], places, 1)

    def remove(self, seq: int) -> None:
        start, end = key_ranges(self._keys, seq)
        if start < end:
            self._keys = np.delete(self._keys, slice(start, end))
            self.entries = np.delete(self.entries, slice(start, end))


def _insert_records(table: NDArray[Any], before: Ints, added: NDArray[Any]) -> NDArray[Any]:
    """`np.insert`, on the records as plain bytes. Field by field, it takes ten times as long."""
    opaque = np.dtype((np.void, table.itemsize))
    return np.insert(table.view(opaque), before, added.view(opaque)).view(table.dtype)
