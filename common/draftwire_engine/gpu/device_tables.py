"""Block tables that stay on the device, so that a pass uploads only the entries that changed."""

from __future__ import annotations

import numpy as np
import torch

from draftwire_accept.ragged import Ints
from draftwire_engine.batch import Batch
from draftwire_engine.devices import pinned_for

# 64 MiB, which holds 2,048 sequences of 128K tokens.
_CAPACITY = 1 << 24


class DeviceBlockTables:
    """Holds a row for each `seq` in `entries`, whose address never changes.

    A copy on the host says what the device holds, and each batch is compared with it. So nobody has to
    report a change, and rows can be widened at any time.
    """

    def __init__(self, device: torch.device, capacity: int = _CAPACITY) -> None:
        """`capacity` is a power of two."""
        self.entries = torch.zeros(capacity, dtype=torch.int32, device=device)
        self._copy = np.zeros(capacity, np.int32)
        self._width = 1

    def update(self, batch: Batch) -> Ints | None:
        """Uploads what is new in the batch's tables. Returns where each starts, or None if too large."""
        tables = batch.block_tables
        sequences, width = tables.shape
        seqs = np.arange(sequences) if batch.seqs is None else batch.seqs
        rows = int(seqs.max(initial=0)) + 1
        if width > self._width or rows * self._width > len(self._copy):
            self._width = 1 << max(width - 1, 0).bit_length()
        if rows * self._width > len(self._copy):
            return None

        starts: Ints = seqs * self._width
        changed = np.flatnonzero(self._copy.reshape(-1, self._width)[seqs, :width] != tables)
        if len(changed):
            owners, columns = np.divmod(changed, width)
            changes = np.stack((starts[owners] + columns, tables[owners, columns])).astype(np.int32)
            device = self.entries.device
            on_device = pinned_for(device, torch.from_numpy(changes)).to(device, non_blocking=True)
            self.entries[on_device[0]] = on_device[1]
            self._copy[changes[0]] = changes[1]
        return starts
