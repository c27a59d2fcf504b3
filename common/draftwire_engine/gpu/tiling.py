"""How attention's work is divided between a GPU's programs.

A tile is a few consecutive rows of one sequence. A tile with a long context is split: each split takes
every n-th step of the slots, and has programs of its own. Tiles and splits are the same in every layer.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch

from draftwire_accept.ragged import Bools, Ints, spread, starts_of
from draftwire_engine.batch import Batch
from draftwire_engine.cache.spec import CacheSpec, PagedKVSpec
from draftwire_engine.devices import is_gpu

# The most splits of one tile. With a single key head, that still fills 304 compute units.
MAX_SPLITS = 512
# With a second program, a compute unit has work while the first waits for memory.
_PROGRAMS_PER_COMPUTE_UNIT = 2
# Batch-invariant attention splits every tile this often. More would serve one long stream better, but
# every row of a prefill writes and reads this many partial results.
_INVARIANT_SPLITS = 8
# Triton's interpreter is slow, so it gets only enough programs to exercise the splits.
_INTERPRETER_PROGRAMS = 4
_INTERPRETER_INVARIANT_SPLITS = 2
# A sequence that adds this many rows, and has no tree, gets prefill tiles.
MIN_PREFILL_ROWS = 32

# `tl.dot` takes no smaller dimension.
_MIN_DOT_SIZE = 16
# This keeps a program within Instinct's 64 KiB of shared memory.
_KEY_BYTES_PER_STEP = 16 << 10


@dataclass(frozen=True)
class TileKind:
    """One of the two sizes of tile. Each has a launch of its own."""

    rows: int
    # A split has at least this many slots, or merging it would cost more than it saves.
    min_split_slots: int
    # The most slots, queries and bytes of queries that one program holds. With these, nothing spills,
    # and an Instinct's compute unit usually has the registers for two programs.
    max_step: int
    max_lanes: int
    max_query_bytes: int


# A usual window of guesses fits in one tile, with its root. Decoding is bound by reading the cache.
DECODE = TileKind(rows=8, min_split_slots=64, max_step=64, max_lanes=64, max_query_bytes=16 << 10)
# Prefill is bound by arithmetic, so a key is used for as many queries as the registers hold.
PREFILL = TileKind(
    rows=128, min_split_slots=1024, max_step=32, max_lanes=128, max_query_bytes=32 << 10
)


def dot_size(size: int) -> int:
    """Rounds `size` up to a power of two that `tl.dot` takes."""
    return max(_MIN_DOT_SIZE, 1 << (size - 1).bit_length())


@dataclass(frozen=True)
class ProgramShape:
    """What one program of a layer holds. A lane is one row's query under one head."""

    layer: PagedKVSpec
    kind: TileKind

    @property
    def group(self) -> int:
        """The number of query heads that share a key head."""
        return self.layer.num_heads // self.layer.num_kv_heads

    @property
    def key_widths(self) -> tuple[int, int]:
        """A key is read as two powers of two, so that 576 is not padded to 1,024. The second may be 0."""
        first = dot_size(self.layer.key_dim // 2 + 1)
        rest = self.layer.key_dim - first
        return first, dot_size(rest) if rest > 0 else 0

    @property
    def _head_bytes(self) -> int:
        width = max(self.key_widths[0], dot_size(self.layer.value_dim))
        return width * self.layer.dtype.itemsize

    def _scaled(self, limit: int) -> int:
        """The limits are for 16 bits. Products in float32 take many more registers on NVIDIA."""
        return limit * torch.bfloat16.itemsize // self.layer.dtype.itemsize

    @property
    def lanes(self) -> int:
        fitting = min(
            self._scaled(self.kind.max_lanes), self.kind.max_query_bytes // self._head_bytes
        )
        return dot_size(min(self.kind.rows * self.group, fitting))

    @property
    def step(self) -> int:
        """The number of slots that a program reads at a time."""
        return dot_size(
            min(_KEY_BYTES_PER_STEP // self._head_bytes, self._scaled(self.kind.max_step))
        )

    def programs_for(self, rows: int) -> int:
        """Returns how many programs share the queries of `rows` rows under one key head."""
        return -(-rows * self.group // self.lanes)


class Tiles(NamedTuple):
    """The tiles of one kind in a batch, before they are split."""

    owners: Ints  # each one's sequence
    first_rows: Ints
    row_counts: Ints
    splits: Ints


@dataclass(frozen=True)
class Tiling:
    """Cuts a model's batches into tiles, and splits those until they fill the device."""

    # How many splits of each kind of tile fill the device.
    decode_splits: int
    prefill_splits: int
    # If not 0, attention is batch-invariant, and every tile is a decoding tile with this many splits.
    invariant_splits: int = 0

    @classmethod
    def of(cls, spec: CacheSpec, device: torch.device, invariant: bool = False) -> Self:
        """With `invariant`, a row's output has the same bits in any batch, chunk or tree."""
        programs = _INTERPRETER_PROGRAMS
        invariant_splits = _INTERPRETER_INVARIANT_SPLITS
        if is_gpu(device):
            compute_units = torch.cuda.get_device_properties(device).multi_processor_count
            programs = _PROGRAMS_PER_COMPUTE_UNIT * compute_units
            invariant_splits = _INVARIANT_SPLITS
        return cls.for_programs(spec, programs, invariant_splits if invariant else 0)

    @classmethod
    def for_programs(cls, spec: CacheSpec, programs: int, invariant_splits: int = 0) -> Self:
        """Returns the tiling for a device that runs so many programs at once."""

        def splits_to_fill(kind: TileKind, rows: int) -> int:
            programs_per_split = min(
                layer.num_kv_heads * ProgramShape(layer, kind).programs_for(rows)
                for layer in spec.layers.values()
            )
            return -(-programs // programs_per_split)

        return cls(
            splits_to_fill(DECODE, 1), splits_to_fill(PREFILL, PREFILL.rows), invariant_splits
        )

    @property
    def invariant(self) -> bool:
        return self.invariant_splits > 0

    def cut(self, batch: Batch, with_prefill: bool) -> dict[TileKind, Tiles]:
        """Returns the batch's tiles. A kind that it has none of may be left out."""
        is_prefill = (batch.query_lens >= MIN_PREFILL_ROWS) & (batch.trees.sizes == 0)
        is_prefill &= with_prefill and not self.invariant
        tiles = {DECODE: self._cut(batch, ~is_prefill, DECODE, self.decode_splits)}
        if is_prefill.any():
            tiles[PREFILL] = self._cut(batch, is_prefill, PREFILL, self.prefill_splits)
        return tiles

    def _cut(self, batch: Batch, is_chosen: Bools, kind: TileKind, total_splits: int) -> Tiles:
        owners, numbers = spread(-(-batch.query_lens // kind.rows) * is_chosen)
        offsets = numbers * kind.rows
        row_counts = np.minimum(batch.query_lens[owners] - offsets, kind.rows)
        if self.invariant:
            splits = np.full(len(owners), self.invariant_splits)
        else:
            # Splits go by context, so that one long stream does not hold up many short ones.
            contexts = batch.first_slots[owners] + offsets + row_counts
            shares = contexts * total_splits // max(contexts.sum(), 1)
            useful = np.minimum(-(-contexts // kind.min_split_slots), MAX_SPLITS)
            splits = np.maximum(np.minimum(shares, useful), 1)
        return Tiles(owners, starts_of(batch.query_lens)[owners] + offsets, row_counts, splits)

    def bounds(self, rows: int, with_prefill: bool) -> tuple[int, int, int]:
        """Returns the most decoding splits, prefill splits and partial results of any `rows` rows."""
        if self.invariant:
            return rows * self.invariant_splits, 0, rows * self.invariant_splits
        # A tile has one split, or its share of the total. Only the second kind has partial results.
        decode = rows - 1 + self.decode_splits
        partials = min(rows, DECODE.rows) * self.decode_splits
        if not with_prefill:
            return decode, 0, partials
        prefill = rows // MIN_PREFILL_ROWS + self.prefill_splits
        return decode, prefill, partials + min(rows, PREFILL.rows) * self.prefill_splits
