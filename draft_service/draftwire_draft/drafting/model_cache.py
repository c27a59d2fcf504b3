"""Shares out the draft model's KV cache, and prefills it."""

from __future__ import annotations

import numpy as np

from draftwire_accept.ragged import NO_INTS, Ints
from draftwire_draft.drafting.proposers import Proposers
from draftwire_draft.drafting.streams import Status, Streams
from draftwire_engine.block_tables import blocks_for_each
from draftwire_speculation.proposers.draft_model import DraftModelProposer

# The blocks that a request leaves free for guesses when it takes its share of the cache.
_TREE_BLOCKS = 2


class ModelCache:
    """Gives blocks to the requests that use the model. One that finds no room goes without the model.

    The `reserve` methods may take blocks from requests that are still starting or not using the model.
    """

    def __init__(self, model: DraftModelProposer, proposers: Proposers, streams: Streams) -> None:
        self.model = model
        self._tables = model.tables
        self._proposers = proposers
        self._streams = streams

    def reserve_for_step(self, seqs: Ints) -> Ints:
        """Returns those of `seqs` that use the model, and whose new tokens fit into one forward pass."""
        can_guess = self._streams.uses_model[seqs] & (self._proposers.trees.max_depths[seqs] > 0)
        seqs = self.reserve(seqs[can_guess])
        return seqs[self._tables.num_uncomputed(seqs) <= self.model.chunk_rows]

    def reserve_for_prefill(self, seqs: Ints) -> Ints:
        """Returns those of `seqs` whose tokens the model must prefill, those with the fewest first."""
        seqs = self._in_need_of_prefill(seqs[self._streams.uses_model[seqs]])
        if not len(seqs):
            return NO_INTS
        seqs = self.reserve(seqs[~self._proposers.is_copying(seqs)])
        # The prefix cache may have had their tokens.
        seqs = self._in_need_of_prefill(seqs)
        return seqs[self._tables.num_uncomputed(seqs).argsort(kind="stable")]

    def _in_need_of_prefill(self, seqs: Ints) -> Ints:
        """A request that is decoding brings up to a chunk of tokens along with its next step."""
        is_starting = self._streams.have_status(seqs, Status.STARTING)
        allowed = np.where(is_starting, 1, self.model.chunk_rows)
        in_need: Ints = seqs[self._tables.num_uncomputed(seqs) > allowed]
        return in_need

    def prefill(self, seqs: Ints) -> None:
        """Computes one chunk of their tokens."""
        is_starting = self._streams.have_status(seqs, Status.STARTING)
        is_beside_target = self._streams.shares_hardware[seqs] & is_starting
        self.model.prefill(self.reserve(seqs), bool(is_beside_target[0]))

    def reserve(self, seqs: Ints) -> Ints:
        """Gives the committed tokens their blocks, and returns those of `seqs` that got them."""
        tables = self._tables
        lengths = self._streams.inputs.lengths
        missing = blocks_for_each(lengths[seqs]) - tables.num_blocks[seqs]
        is_roomy = tables.allocator.available >= _TREE_BLOCKS * len(seqs)
        if is_roomy and missing.max(initial=0) <= 0 and not tables.grows_during_prefill:
            return seqs
        is_starting = self._streams.have_status(seqs, Status.STARTING)
        self._free_blocks(np.maximum(missing + _TREE_BLOCKS, 0)[~is_starting])
        would_open = ~is_starting & (tables.num_blocks[seqs] == 0)
        would_open &= missing + _TREE_BLOCKS <= tables.allocator.available
        self._free_vacancies(int(np.count_nonzero(would_open)))

        slots = lengths[seqs]
        if tables.grows_during_prefill:
            slots = np.minimum(slots, tables.num_computed[seqs] + 1)
        has_room = tables.num_blocks[seqs] > 0
        has_room[has_room] = tables.grow(seqs[has_room], slots[has_room])
        for index in (~has_room).nonzero()[0]:
            seq = int(seqs[index])
            self._release(seq)
            # One that is starting leaves more, or it would return at once after giving way.
            headroom = 2 * _TREE_BLOCKS + 1 if is_starting[index] else _TREE_BLOCKS
            has_room[index] = tables.open(seq, headroom)
        return seqs[has_room]

    def _free_blocks(self, wanted: Ints) -> None:
        """Frees idle requests' blocks, for as many of the `wanted` amounts as they can cover."""
        allocator = self._tables.allocator
        if allocator.available >= wanted.sum():
            return
        idle = self._idle()
        # Nobody gives way to a request that would still not fit.
        totals = np.sort(wanted).cumsum()
        within_reach = allocator.available + self._tables.num_blocks[idle].sum()
        count = totals[totals <= within_reach].max(initial=0)
        for seq in idle.tolist():
            if allocator.available >= count:
                break
            self._release(seq)

    def _free_vacancies(self, count: int) -> None:
        """Frees idle requests' windows or recurrent states, until `count` others could have one."""
        if self._tables.vacancies >= count:
            return
        for seq in self._idle().tolist():
            self._release(seq)
            if self._tables.vacancies >= count:
                break

    def _idle(self) -> Ints:
        """Returns the requests that hold blocks and may have to give way, the youngest first."""
        streams = self._streams
        holders = (self._tables.num_blocks > 0).nonzero()[0]
        idle = holders[streams.have_status(holders, Status.STARTING) | ~streams.uses_model[holders]]
        # Request ids rise.
        youngest_first: Ints = idle[(-streams.request_ids[idle]).argsort()]
        return youngest_first

    def _release(self, seq: int) -> None:
        self._tables.release(seq)
        self._proposers.trees.tree(seq)["cache_offset"] = -1
