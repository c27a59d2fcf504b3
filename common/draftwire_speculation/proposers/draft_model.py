"""Guesses with a small model that shares the target's tokenizer."""

from __future__ import annotations

import statistics
from collections.abc import Callable

import numpy as np
import torch

from draftwire_accept import InputBatch
from draftwire_accept.ragged import Bools, Ints, PackedTrees, starts_of
from draftwire_engine.batch import Batch, synthetic_segment
from draftwire_engine.block_tables import BlockTables
from draftwire_engine.runner import PendingPass, Runner
from draftwire_speculation.forest import MAX_NODES, ranks_within
from draftwire_speculation.guess_trees import MAX_BRANCHES, GuessTrees, Nodes
from draftwire_speculation.proposer import ProposalContext
from draftwire_speculation.proposers.grammar import GrammarStates

# A prefill chunk holds up the other streams for about this many steps.
_STEPS_A_PREFILL_CHUNK = 8
_MIN_CHUNK_ROWS = 32
_MAX_CHUNK_ROWS = 1024
_TIMING_REPEATS = 5
# Beside the target's prefill, the draft's takes this share of its threads. Two full teams on the same
# cores would spend their time slices waiting at barriers.
_SHARED_PREFILL_THREADS = 0.25


class DraftModelProposer:
    """Expands nodes of all sequences in one pass, over a KV cache of its own.

    Only committed tokens stay in that cache. Accepted guesses are computed again with the next step,
    where a few more rows cost little, so the cache can never be stale.
    """

    def __init__(self, runner: Runner, inputs: InputBatch) -> None:
        self.runner = runner
        self.tables = BlockTables(runner.cache.block_count, inputs)
        self._inputs = inputs
        self._grammars = GrammarStates(inputs)
        self._vocab_sizes = np.zeros(inputs.capacity, np.int64)

        rows = min(_MIN_CHUNK_ROWS, runner.model.context_length, self.tables.total_slots)
        self.step_seconds = self._time(1)
        self.row_seconds = max(self._time(rows) - self.step_seconds, 1e-6) / rows
        affordable_rows = int(_STEPS_A_PREFILL_CHUNK * self.step_seconds / self.row_seconds)
        self.chunk_rows = min(max(affordable_rows, _MIN_CHUNK_ROWS), _MAX_CHUNK_ROWS)

    def _time(self, rows: int) -> float:
        segment = synthetic_segment(rows, self.runner.model.vocab_size, all_logits=False)
        return statistics.median(self.runner.time_pass([segment]) for _ in range(_TIMING_REPEATS))

    def add_sequence(self, seq: int, context: ProposalContext) -> bool:
        self.tables.register(seq, context.cache_salt)
        self._grammars.add(seq, context.grammar)
        self._vocab_sizes[seq] = context.vocab_size
        return True

    def remove_sequence(self, seq: int) -> None:
        self.tables.release(seq)
        self._grammars.remove(seq)

    def max_depths(self, seqs: Ints) -> Ints:
        """Returns the depth of the deepest node that fits the model's context; negative if none does."""
        return self.runner.model.context_length - self._inputs.lengths[seqs] - 1

    def prefill(self, seqs: Ints, beside_target: bool) -> None:
        """Computes one chunk of committed tokens, for as many of `seqs` as it holds.

        A sequence's last token is left for the step that needs its logits.
        """
        wanted = self.tables.num_uncomputed(seqs) - 1
        rows = np.clip(self.chunk_rows - starts_of(wanted), 0, wanted)
        seqs = seqs[rows > 0]
        rows = rows[rows > 0]
        if not len(seqs):
            return
        batch = self.tables.batch(seqs, rows, PackedTrees.empty(len(seqs)))
        threads = torch.get_num_threads()
        if beside_target:
            torch.set_num_threads(max(1, int(threads * _SHARED_PREFILL_THREADS)))
        try:
            self._launch(batch).result()
        finally:
            torch.set_num_threads(threads)
        self.tables.commit(seqs, self.tables.num_computed[seqs] + rows)

    def propose(
        self, trees: GuessTrees, nodes: Ints, meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        """Runs one step, which ranks what follows `nodes` and any of their ancestors not yet ranked.

        The committed tokens must have their blocks. A sequence with no room for its guesses is left
        as it is. `meanwhile` runs while the device does, and may add guesses.
        """
        forest = trees.nodes
        is_wanted = _with_ancestors(forest, nodes)
        is_guess = forest.parents >= 0
        is_cached = forest.cache_offsets >= 0
        seqs = self._with_room(
            forest, np.unique(forest.trees[nodes]), is_guess & (is_wanted | is_cached)
        )
        in_step = trees.of(seqs)
        ranked = (in_step & is_wanted & ~forest.expanded).nonzero()[0]
        if not len(ranked):
            return
        ranked = ranked[forest.trees[ranked].argsort(kind="stable")]

        # The new guesses take the slots behind those of this round's earlier steps.
        guesses = (in_step & is_guess & (is_wanted | is_cached)).nonzero()[0]
        slot_order = np.where(is_cached[guesses], forest.cache_offsets[guesses], MAX_NODES)
        guesses = guesses[np.lexsort((slot_order, forest.trees[guesses]))]
        owners = seqs.searchsorted(forest.trees[guesses])
        num_cached = np.bincount(owners[is_cached[guesses]], minlength=len(seqs))
        forest.cache_offsets[guesses] = ranks_within(owners)
        packed = PackedTrees(
            sizes=np.bincount(owners, minlength=len(seqs)),
            token_ids=forest.token_ids[guesses],
            parents=forest.cache_offsets[forest.parents[guesses]],
            depths=forest.depths[guesses] - 1,
        )

        # A root's offset is -1, which is also the number of its row among the tree's.
        ranked_owners = seqs.searchsorted(forest.trees[ranked])
        ranked_offsets = forest.cache_offsets[ranked]
        batch = self.tables.batch(seqs, self.tables.num_uncomputed(seqs), packed, num_cached)
        pending = self._launch(batch.with_logits_for(ranked_owners, ranked_offsets))
        # The targets' vocabularies differ only during a rollout.
        vocab_size = min(self._vocab_sizes[seqs].min(), self.runner.model.vocab_size)
        masks = self._masks(trees, ranked, ranked_owners)
        sampling = self._inputs.describe(seqs, packed, vocab_size, masks)
        rows = sampling.first_rows[ranked_owners] + 1 + ranked_offsets
        meanwhile()

        logits = pending.result().logits[:, :vocab_size]
        self.tables.commit(seqs, self._inputs.lengths[seqs])
        token_ids, logprobs = self.runner.backend.rank_batch(logits, sampling, rows, MAX_BRANCHES)
        trees.add_candidates(ranked, token_ids, logprobs)

    def _with_room(self, forest: Nodes, seqs: Ints, needs_slot: Bools) -> Ints:
        """Grows the sequences' blocks for their guesses, and returns those that got enough."""
        counts = np.bincount(forest.trees[needs_slot], minlength=self._inputs.capacity)[seqs]
        within_limit = counts <= MAX_NODES
        seqs = seqs[within_limit]
        return seqs[self.tables.grow(seqs, self._inputs.lengths[seqs] + counts[within_limit])]

    def _launch(self, batch: Batch) -> PendingPass:
        # Any id will do for one that only the target has, since a draft cannot change the output.
        batch.token_ids[batch.token_ids >= self.runner.model.vocab_size] = 0
        return self.runner.launch(batch)

    def _masks(self, trees: GuessTrees, nodes: Ints, owners: Ints) -> dict[int, dict[int, bytes]]:
        masks: dict[int, dict[int, bytes]] = {}
        if not self._grammars:
            return masks
        for node, owner in zip(nodes.tolist(), owners.tolist(), strict=True):
            seq = int(trees.nodes.trees[node])
            if seq in self._grammars:
                mask = self._grammars.after(seq, trees.path_to(node)).mask()
                masks.setdefault(owner, {})[int(trees.nodes.cache_offsets[node])] = mask
        return masks


def _with_ancestors(forest: Nodes, nodes: Ints) -> Bools:
    """Marks `nodes`, and their ancestors up to the first that is cached."""
    is_marked = np.zeros(len(forest), bool)
    while len(nodes):
        is_marked[nodes] = True
        nodes = forest.parents[nodes]
        nodes = nodes[(nodes >= 0) & (forest.cache_offsets[nodes] < 0)]
    return is_marked
