"""Guesses with a small model that shares the target's tokenizer."""

from __future__ import annotations

import statistics
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from draftwire_accept import InputBatch
from draftwire_accept.input_batch import Masks, SamplingBatch
from draftwire_accept.ragged import Ints, PackedTrees, starts_of
from draftwire_engine.batch import Batch, synthetic_segment
from draftwire_engine.devices import share_of_threads
from draftwire_engine.hybrid_tables import tables_for
from draftwire_engine.runner import PendingPass, Runner
from draftwire_speculation.forest import MAX_NODES
from draftwire_speculation.guess_trees import MAX_BRANCHES, GuessTrees
from draftwire_speculation.jit import kernel
from draftwire_speculation.nodes import Nodes
from draftwire_speculation.proposer import ProposalContext
from draftwire_speculation.proposers.grammar import GrammarStates

# A prefill chunk holds up the other streams for about this many steps.
_STEPS_A_PREFILL_CHUNK = 8
_MIN_CHUNK_ROWS = 32
MAX_CHUNK_ROWS = 1024
_TIMING_REPEATS = 3
# Beside the target's prefill, the draft's takes this share of its threads.
_SHARED_PREFILL_THREADS = 0.25
# A node's cache offset while a step is being laid out.
_NEEDS_SLOT = -2


class DraftModelProposer:
    """Expands nodes of all sequences in one pass, over a KV cache of its own.

    Only committed tokens stay in that cache. Accepted guesses are computed again with the next step,
    where a few more rows cost little, so the cache can never be stale.
    """

    def __init__(self, runner: Runner, inputs: InputBatch) -> None:
        self.runner = runner
        self.tables = tables_for(runner.cache, inputs)
        self._inputs = inputs
        self._grammars = GrammarStates(inputs)
        self._vocab_sizes = np.zeros(inputs.capacity, np.int64)

        rows = min(_MIN_CHUNK_ROWS, runner.model.context_length, self.tables.total_slots)
        self.step_seconds = self._time(1)
        self.row_seconds = max(self._time(rows) - self.step_seconds, 1e-6) / rows
        affordable_rows = int(_STEPS_A_PREFILL_CHUNK * self.step_seconds / self.row_seconds)
        most_rows = min(MAX_CHUNK_ROWS, self.tables.max_chunk_rows)
        self.chunk_rows = min(max(affordable_rows, _MIN_CHUNK_ROWS), most_rows)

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
        """Returns the depth of the deepest guess that the model's context allows; at most 0 if none."""
        return self.runner.model.context_length - self._inputs.lengths[seqs]

    def prefill(self, seqs: Ints, beside_target: bool) -> None:
        """Computes one chunk of committed tokens, for as many of `seqs` as it holds.

        A sequence's last token is left for the step that needs its logits.
        """
        wanted = self.tables.num_uncomputed(seqs) - 1
        rows = np.clip(self.chunk_rows - starts_of(wanted), 0, wanted)
        computed = self.tables.num_computed[seqs]
        rows = self.tables.grow_towards(seqs, computed + rows) - computed
        seqs = seqs[rows > 0]
        rows = rows[rows > 0]
        if not len(seqs):
            return
        batch = self.tables.batch(seqs, rows, PackedTrees.empty(len(seqs)))
        with share_of_threads(_SHARED_PREFILL_THREADS) if beside_target else nullcontext():
            self._launch(seqs, batch).result()
        self.tables.mark_computed(seqs, self.tables.num_computed[seqs] + rows)

    def propose(self, trees: GuessTrees, nodes: Ints) -> None:
        """Runs one step, which ranks what follows `nodes` and any of their ancestors not yet ranked.

        `nodes` must be sorted by sequence, and the committed tokens must have their blocks. A sequence
        with no room for its guesses is left as it is.
        """
        step = self._lay_out_step(trees, nodes)
        if step is not None:
            logits, sampling, rows = self._run(step, self._masks(trees, step))
            ranking = self.runner.backend.rank_batch(logits, sampling, rows, MAX_BRANCHES)
            trees.add_candidates(step.ranked, *ranking)

    def _lay_out_step(self, trees: GuessTrees, nodes: Ints) -> Step | None:
        """Gives `nodes` their slots, in the sequences that have room. Returns None if none has."""
        while len(nodes):
            step = Step(*_lay_out(trees.nodes, trees.sizes, nodes))
            slots = self._inputs.lengths[step.seqs] + step.sizes
            has_room = self.tables.grow(step.seqs, slots) & (step.sizes <= MAX_NODES)
            if has_room.all():
                return step
            # The slots that were handed out will never be filled.
            for seq in step.seqs.tolist():
                trees.tree(seq)["cache_offset"] = -1
            nodes = nodes[np.isin(trees.seqs_of(nodes), step.seqs[has_room])]
        return None

    def _run(
        self, step: Step, masks: Masks, unread_token_ids: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, SamplingBatch, Ints]:
        """Runs a step's pass, and returns what ranking takes: the logits, the batch, and their rows."""
        seqs = step.seqs
        packed = PackedTrees(step.sizes, step.token_ids, step.parents, step.depths)
        trunk_rows = self.tables.num_uncomputed(seqs)
        batch = self.tables.batch(seqs, trunk_rows, packed, step.num_cached)
        if unread_token_ids is not None:
            batch = replace(batch, unread_token_ids=unread_token_ids)
        pending = self._launch(seqs, batch.with_logits_for(step.ranked_owners, step.ranked_offsets))

        # The targets' vocabularies differ only during a rollout.
        vocab_size = min(self._vocab_sizes[seqs].min(), self.runner.model.vocab_size)
        sampling = self._inputs.describe(seqs, packed, vocab_size, masks)
        rows = sampling.first_rows[step.ranked_owners] + 1 + step.ranked_offsets

        logits = pending.result().logits_for(vocab_size)
        if trunk_rows.any():
            self.tables.mark_computed(seqs, self._inputs.lengths[seqs])
        return logits, sampling, rows

    def _launch(self, seqs: Ints, batch: Batch) -> PendingPass:
        # Any id will do for one that only the target has, since a draft cannot change the output.
        batch.token_ids[:] %= self.runner.model.vocab_size
        return self.runner.launch(self.tables.for_launch(seqs, batch))

    def _masks(self, trees: GuessTrees, step: Step) -> dict[int, dict[int, bytes]]:
        masks: dict[int, dict[int, bytes]] = {}
        if not self._grammars:
            return masks
        ranked = zip(step.ranked, step.ranked_owners, step.ranked_offsets, strict=True)
        for node, owner, offset in ranked:
            seq = int(step.seqs[owner])
            if seq in self._grammars:
                mask = self._grammars.after(seq, trees.path_to(node)).mask()
                masks.setdefault(int(owner), {})[int(offset)] = mask
        return masks


class Step(NamedTuple):
    """The layout of one step. Each sequence's guesses lie in the slots after its committed tokens."""

    seqs: Ints
    sizes: Ints  # for each sequence, its guesses in the cache after this step
    num_cached: Ints  # and before it
    token_ids: Ints  # of those guesses, as in `PackedTrees`
    parents: Ints
    depths: Ints
    ranked: Ints  # the nodes whose logits are wanted
    ranked_owners: Ints  # their indices in `seqs`
    ranked_offsets: Ints  # their slots among the guesses, or -1 for a root


@kernel
def _lay_out(
    nodes: Nodes, tree_sizes: Ints, wanted: Ints
) -> tuple[Ints, Ints, Ints, Ints, Ints, Ints, Ints, Ints, Ints]:
    """Gives the `wanted` nodes and their ancestors slots in the cache, and returns a `Step`'s fields."""
    width = len(nodes) // len(tree_sizes)
    seqs, sizes, num_cached, guesses, ranked, ranked_owners = [
        [0 for _ in range(0)] for _ in range(6)
    ]
    for node in wanted:
        if not seqs or seqs[-1] != node // width:
            seqs.append(node // width)
        while nodes[node]["parent"] >= 0 and nodes[node]["cache_offset"] == -1:
            nodes[node]["cache_offset"] = _NEEDS_SLOT
            node = nodes[node]["parent"]

    for owner, seq in enumerate(seqs):
        tree = range(seq * width, seq * width + tree_sizes[seq])
        size = 0
        for node in tree:
            size += nodes[node]["cache_offset"] >= 0
        num_cached.append(size)
        for node in tree:
            is_new = nodes[node]["cache_offset"] == _NEEDS_SLOT
            if is_new:
                nodes[node]["cache_offset"] = size
                size += 1
            if (is_new or node == seq * width) and not nodes[node]["expanded"]:
                ranked.append(node)
                ranked_owners.append(owner)
        sizes.append(size)
        first = len(guesses)
        for _ in range(size):
            guesses.append(0)
        for node in tree:
            if nodes[node]["cache_offset"] >= 0:
                guesses[first + nodes[node]["cache_offset"]] = node

    return (
        np.array(seqs),
        np.array(sizes),
        np.array(num_cached),
        np.array([nodes[guess]["token_id"] for guess in guesses]),
        np.array([nodes[nodes[guess]["parent"]]["cache_offset"] for guess in guesses]),
        np.array([nodes[guess]["depth"] - 1 for guess in guesses]),
        np.array(ranked),
        np.array(ranked_owners),
        np.array([nodes[node]["cache_offset"] for node in ranked]),
    )
