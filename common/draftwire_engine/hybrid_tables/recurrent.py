"""Block tables for a model that mixes attention with gated delta nets."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from draftwire_accept import InputBatch
from draftwire_accept.ragged import Bools, Ints
from draftwire_engine.batch import Batch
from draftwire_engine.block_tables import BlockTables
from draftwire_engine.cache.blocks import BLOCK_SLOTS
from draftwire_engine.cache.pool import BlockPool
from draftwire_engine.cache.sizing import SidePools
from draftwire_engine.cache.states import NO_STATE, WRITES, StateAccess
from draftwire_engine.hybrid_tables.records import Records


class _Save(NamedTuple):
    """A copy of a state that a pass is writing. Nobody may use it before that pass has succeeded."""

    seq: int
    state: int
    position: int
    # The tokens that the sequence has computed once the pass has succeeded.
    num_computed: int


class RecurrentTables(BlockTables):
    """Also gives each open sequence a state, and each of its guesses a record.

    A state cannot be cut back, so a cached prefix counts only as far as a saved state. The states
    that no sequence needs hold those, each named like the block that it follows. A pass saves one at
    the last block boundary that it crosses, in place of the sequence's previous one. Three are left
    in the end: at the reply's last boundary, at the prompt's, and where the prompt left a prefix
    that was cached but had no state.
    """

    passes_can_repeat = False

    def __init__(self, block_count: int, inputs: InputBatch, pools: SidePools) -> None:
        super().__init__(block_count, inputs)
        self.state_pool = BlockPool(pools.states)
        self.records = Records(pools.records, inputs)
        self._own_states = np.full(inputs.capacity, NO_STATE)
        # The state that a sequence's next pass starts from: its own, a saved one, or none.
        self._sources = np.full(inputs.capacity, NO_STATE)
        # The last boundary at which a save was due, and the end of the prefix that had no state.
        self._last_boundaries = np.zeros(inputs.capacity, np.int64)
        self._branch_points = np.zeros(inputs.capacity, np.int64)
        self._saves: list[_Save] = []
        # The saved state that each sequence will replace, unless another has found a use for it.
        self._latest_saved: dict[int, bytes] = {}
        self._replaceable: set[bytes] = set()

    @property
    def usage(self) -> float:
        return max(super().usage, 1 - self.state_pool.available / self.state_pool.block_count)

    @property
    def vacancies(self) -> int:
        return self.state_pool.available

    def open(self, seq: int, headroom: int = 0) -> bool:
        if not self.vacancies:
            return False
        num_blocks = self._blocks_with_state(seq)
        # Its own state must not take the place of the saved one.
        if num_blocks and self.state_pool.available == 1:
            num_blocks *= self.state_pool.count_in_use([self._digest(seq, num_blocks - 1)])
        if not self._open(seq, headroom, num_blocks):
            return False
        self._start_from(seq, num_blocks)
        self._own_states[seq] = self.state_pool.take()
        return True

    def catch_up(self, seq: int) -> int:
        num_blocks = self._blocks_with_state(seq)
        if not num_blocks:
            return 0
        self._start_from(seq, num_blocks)
        return self._catch_up(seq, num_blocks)

    def _blocks_with_state(self, seq: int) -> int:
        """Returns the longest cached prefix that the sequence lacks and that has a state, or 0."""
        cached = self._cached_blocks(seq)
        computed = int(self.num_computed[seq]) // BLOCK_SLOTS
        if cached > computed:
            self._branch_points[seq] = cached * BLOCK_SLOTS
        for num_blocks in range(cached, computed, -1):
            if self.state_pool.has(self._digest(seq, num_blocks - 1)):
                return num_blocks
        return 0

    def _start_from(self, seq: int, num_blocks: int) -> None:
        """Has the sequence's next pass start from the state that was saved after `num_blocks`."""
        self._let_go_of_source(seq)
        self._last_boundaries[seq] = num_blocks * BLOCK_SLOTS
        if num_blocks:
            digest = self._digest(seq, num_blocks - 1)
            self._sources[seq] = self.state_pool.share(digest)
            self._replaceable.discard(digest)

    def _let_go_of_source(self, seq: int) -> None:
        if self._sources[seq] not in (NO_STATE, self._own_states[seq]):
            self.state_pool.free(int(self._sources[seq]))
        self._sources[seq] = NO_STATE

    def release(self, seq: int) -> None:
        super().release(seq)
        self._let_go_of_source(seq)
        self._branch_points[seq] = 0
        if self._own_states[seq] == NO_STATE:
            return
        self.state_pool.free(int(self._own_states[seq]))
        self._own_states[seq] = NO_STATE
        self.records.release(seq)
        self._replaceable.discard(self._latest_saved.pop(seq, b""))
        for save in [save for save in self._saves if save.seq == seq]:
            self._saves.remove(save)
            self.state_pool.free(save.state)

    def grow(self, seqs: Ints, slots: Ints) -> Bools:
        has_room = super().grow(seqs, slots)
        num_nodes = (slots - self._inputs.lengths[seqs]) * has_room
        return has_room & self.records.grow(seqs, num_nodes)

    def reachable_slots(self, seq: int) -> int:
        num_nodes = self.records.num_nodes[seq] + self.records.available
        return min(super().reachable_slots(seq), int(self._inputs.lengths[seq] + num_nodes))

    def keep_paths(self, seqs: Ints, nodes: Ints, counts: Ints) -> None:
        self.records.keep_paths(seqs, nodes, counts)

    def for_launch(self, seqs: Ints, batch: Batch) -> Batch:
        path_lens = self.records.path_lens[seqs]
        path_records, node_records = self.records.use(seqs, batch.trees.sizes)
        ends = batch.trunks
        starts = np.minimum(batch.first_slots, ends) - path_lens
        sources = self._sources[seqs]
        own_states = self._own_states[seqs]
        destinations = np.full((len(seqs), WRITES), NO_STATE)
        destinations[:, -1] = np.where(ends > starts, own_states, NO_STATE)
        write_steps = (ends - starts)[:, None].repeat(WRITES, axis=1)

        # The same prompt could not use a state after its last token, whose logits it needs.
        boundaries = (ends - (ends >= self._inputs.lengths[seqs])) // BLOCK_SLOTS * BLOCK_SLOTS
        for index in (boundaries > self._last_boundaries[seqs]).nonzero()[0].tolist():
            saves = self._plan_saves(int(seqs[index]), int(boundaries[index]), int(ends[index]))
            for write, save in enumerate(saves):
                destinations[index, write] = save.state
                write_steps[index, write] = save.position - starts[index]

        # This comes last, so that no state is both read and overwritten by this pass.
        for seq in seqs[sources != own_states].tolist():
            self._let_go_of_source(seq)
        self._sources[seqs] = own_states
        access = StateAccess(
            sources, destinations, write_steps, path_lens, path_records, node_records
        )
        return replace(batch, states=access)

    def _plan_saves(self, seq: int, boundary: int, end: int) -> list[_Save]:
        """Takes states for the saves of a pass that ends at `end`, as far as there are any."""
        branch_point = int(self._branch_points[seq])
        crosses_branch = self._last_boundaries[seq] < branch_point < boundary
        self._last_boundaries[seq] = boundary
        if (previous := self._latest_saved.pop(seq, b"")) in self._replaceable:
            self._replaceable.remove(previous)
            self.state_pool.discard(previous)
        positions = [branch_point, boundary] if crosses_branch else [boundary]
        positions = positions[: self.state_pool.available]
        saves = [_Save(seq, self.state_pool.take(), position, end) for position in positions]
        self._saves += saves
        return saves

    def mark_computed(self, seqs: Ints, num_computed: Ints) -> None:
        super().mark_computed(seqs, num_computed)
        saves = self._saves
        self._saves = []
        for save in saves:
            if self.num_computed[save.seq] >= save.num_computed:
                self._publish(save)
            else:
                self._saves.append(save)

    def _publish(self, save: _Save) -> None:
        seq = save.seq
        digest = self._digest(seq, save.position // BLOCK_SLOTS - 1)
        prompt_boundary = (self._inputs.prompt_lengths[seq] - 1) // BLOCK_SLOTS * BLOCK_SLOTS
        is_kept = save.position in (prompt_boundary, self._branch_points[seq])
        if self.state_pool.name(save.state, digest) and not is_kept:
            self._latest_saved[seq] = digest
            self._replaceable.add(digest)
        self.state_pool.free(save.state)

    def check_integrity(self) -> None:
        super().check_integrity()
        self.records.check_integrity()
        shared = self._sources[self._sources != self._own_states]
        held = [*self._own_states.tolist(), *shared.tolist(), *(save.state for save in self._saves)]
        self.state_pool.check_holders(state for state in held if state != NO_STATE)
