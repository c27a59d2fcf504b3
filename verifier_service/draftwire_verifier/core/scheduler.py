"""Decides which rows run in the next pass. It holds no tensors, does no I/O and reads no clock."""

from __future__ import annotations

from bisect import bisect_right, insort_left, insort_right
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from draftwire_accept.ragged import NO_INTS, Bools, Floats, Ints, PackedTrees, starts_of
from draftwire_engine.batch import Batch
from draftwire_engine.block_tables import BlockTables
from draftwire_speculation.forest import MAX_NODES, Forest, Source, likeliest_first, ranks_within
from draftwire_speculation.pricing import best_size
from draftwire_verifier.core.cost_model import CostModel
from draftwire_verifier.core.prompt_logprobs import PromptScorer
from draftwire_verifier.core.records import Admission, StepOutput
from draftwire_verifier.core.sequences import AUTOMATIC, Sequences, Status

# A new or cancelled request waits for the running pass, so no pass is planned to take longer.
_LONGEST_PASS_SECONDS = 2.0
# Beside decoding requests, a pass with prefill takes at most this many of their passes.
_PREFILL_STALL_PASSES = 4.0
_MIN_PREFILL_ROWS = 16


@dataclass(frozen=True)
class Plan:
    """One pass. Each scheduled sequence has rows for committed tokens, and then for its guesses."""

    seqs: Ints
    trunk_rows: Ints
    do_sample: Bools  # its rows reach its last committed token, so it gets new tokens
    guesses: PackedTrees

    @property
    def is_decoding_only(self) -> bool:
        return int(self.trunk_rows.sum()) == np.count_nonzero(self.do_sample)

    @property
    def num_rows(self) -> int:
        return int(self.trunk_rows.sum()) + len(self.guesses.token_ids)

    def only(self, index: int) -> Plan:
        """Returns the plan of one of its sequences alone."""
        one = slice(index, index + 1)
        guesses = PackedTrees.of([self.guesses.tree(index)])
        return Plan(self.seqs[one], self.trunk_rows[one], self.do_sample[one], guesses)


class Scheduler:
    """Admits requests in order, gives each decoding one a row, and spends the rest of the pass.

    Both the queue and the running requests are ordered by priority, and then from oldest to youngest.
    """

    def __init__(
        self,
        sequences: Sequences,
        tables: BlockTables,
        cost_model: CostModel,
        max_running: int,
        max_rows: int,
    ) -> None:
        self.sequences = sequences
        self.tables = tables
        self.prompt_scorer = PromptScorer(self.tables)
        self.cost_model = cost_model
        self.max_running = max_running
        self.queued: deque[int] = deque()
        self.running = NO_INTS
        self._priority_of = sequences.priorities.item
        self._max_rows = max_rows

    def add(self, seq: int, cache_salt: str) -> None:
        self.tables.register(seq, cache_salt)
        insort_right(self.queued, seq, key=self._priority_of)

    def remove(self, seq: int) -> None:
        if self.sequences.status[seq] == Status.QUEUED:
            self.queued.remove(seq)
        self.running = self.running[self.running != seq]
        self.tables.release(seq)
        self.prompt_scorer.remove(seq)
        self.sequences.remove(seq)

    def ready(self, now: float) -> Ints:
        """Returns the decoding requests that are not waiting for a window."""
        is_decoding = ~self.sequences.have_status(self.running, Status.PREFILLING)
        is_ready: Bools = is_decoding & (self.sequences.wait_left(self.running, now) == 0)
        return self.running[is_ready]

    @property
    def has_prefill(self) -> bool:
        return bool(self.sequences.have_status(self.running, Status.PREFILLING).any())

    @property
    def is_steady(self) -> bool:
        """Whether all running requests are decoding, and no other can be admitted."""
        return not (self.has_prefill or (self.queued and len(self.running) < self.max_running))

    def batch_for(self, plan: Plan) -> Batch:
        batch = self.tables.batch(plan.seqs, plan.trunk_rows, plan.guesses)
        batch = batch.with_logits_for_trees(plan.do_sample)
        return self.prompt_scorer.with_prompt_logits(batch, plan.seqs, plan.trunk_rows)

    def schedule_ahead(self, decoding: Ints) -> Plan | None:
        """Plans a pass while one of other requests runs, or none if that would need a preemption."""
        if not self.tables.grow(decoding, self.sequences.inputs.lengths[decoding]).all():
            return None
        do_sample = np.ones(len(decoding), bool)
        guesses = self._choose_guesses(decoding, do_sample, rows_taken=len(decoding))
        return Plan(decoding, np.ones_like(decoding), do_sample, guesses)

    def schedule(self, decoding: Ints, now: float, output: StepOutput) -> Plan | None:
        """Plans a pass for `decoding` and any prefill, or none if there is nothing to run.

        It notes in `output` which requests it admits and preempts.
        """
        decoding = self._make_room_to_decode(decoding, output)
        self._admit(now, output)
        prefilling, chunks = self._chunk_prefill(rows_taken=len(decoding))
        seqs = np.concatenate((decoding, prefilling))
        if not len(seqs):
            return None
        trunk_rows = np.concatenate((np.ones_like(decoding), chunks))
        do_sample = trunk_rows == self.tables.num_uncomputed(seqs)
        guesses = self._choose_guesses(seqs, do_sample, rows_taken=int(trunk_rows.sum()))
        return Plan(seqs, trunk_rows, do_sample, guesses)

    def plans_to_retry(self, plan: Plan, output: StepOutput) -> Iterator[Plan]:
        """Yields the passes that redo one request's part of a failed pass. Run each before the next.

        The failure may have left a recurrent state half advanced. The request then computes its
        tokens again, from its last saved state.
        """
        tables = self.tables
        if tables.passes_can_repeat:
            yield plan
            return
        seqs = plan.seqs
        seq = int(seqs[0])
        end = tables.num_computed[seq] + plan.trunk_rows[0]
        tables.release(seq)
        if not tables.open(seq):
            self._preempt(seq, output)
        while seq in self.running and (computed := int(tables.num_computed[seq])) < end:
            rows = np.array([min(end - computed, self._prefill_budget(0, 0, computed))])
            rows = self.prompt_scorer.limit_rows(seqs, rows)
            yield Plan(seqs, rows, rows == tables.num_uncomputed(seqs), PackedTrees.empty(1))

    def _make_room_to_decode(self, decoding: Ints, output: StepOutput) -> Ints:
        """Gives each request a slot for its next row. If the cache is full, the last in order gives way."""
        tables = self.tables
        seqs = self.running if tables.grows_during_prefill else decoding
        if tables.grow(seqs, tables.num_computed[seqs] + 1).all():
            return decoding
        tables.trim(self.running)
        while not tables.grow(seqs, tables.num_computed[seqs] + 1).all():
            last = int(self.running[-1])
            self._preempt(last, output)
            seqs = seqs[seqs != last]
            decoding = decoding[decoding != last]
        return decoding

    def _preempt(self, seq: int, output: StepOutput) -> None:
        """The request resumes later by prefilling its prompt and output again."""
        self.running = self.running[self.running != seq]
        self.tables.release(seq)
        insort_left(self.queued, seq, key=self._priority_of)
        self.sequences.status[seq] = Status.QUEUED
        self.sequences.preemptions[seq] += 1
        output.preempted.append(int(self.sequences.request_ids[seq]))

    def _admit(self, now: float, output: StepOutput) -> None:
        sequences = self.sequences
        while self.queued and len(self.running) < self.max_running:
            seq = self.queued[0]
            # Each running request keeps a spare block, or this one would be preempted at once.
            if not self.tables.open(seq, headroom=len(self.running)):
                self.tables.trim(self.running)
                if not self.tables.open(seq, headroom=len(self.running)):
                    return
            place = bisect_right(self.running, self._priority_of(seq), key=self._priority_of)
            self.running = np.insert(self.running, place, self.queued.popleft())
            sequences.status[seq] = Status.PREFILLING
            sequences.count_cached(seq, int(self.tables.num_computed[seq]))
            request_id = int(sequences.request_ids[seq])
            output.admitted.append(Admission(request_id, now, int(sequences.cached_tokens[seq])))

    def _chunk_prefill(self, rows_taken: int) -> tuple[Ints, Ints]:
        """Returns the requests that prefill in this pass, and their rows.

        Short prompts go first, but the oldest request keeps half of the rows, so none starves.
        """
        prefilling = self.running[self.sequences.have_status(self.running, Status.PREFILLING)]
        if not len(prefilling):
            return NO_INTS, NO_INTS
        num_decoding = len(self.running) - len(prefilling)
        prefilling = self._one_for_each_prefix(prefilling)
        context = int(self.tables.num_computed[prefilling].max())
        budget = self._prefill_budget(num_decoding, rows_taken, context)

        uncomputed = self.tables.num_uncomputed(prefilling)
        uncomputed = self.prompt_scorer.limit_rows(prefilling, uncomputed)
        rows = np.zeros_like(uncomputed)
        rows[0] = min(uncomputed[0], budget // 2)
        shortest_first = uncomputed.argsort(kind="stable")
        wanted = (uncomputed - rows)[shortest_first]
        rows[shortest_first] += np.clip(budget - rows[0] - starts_of(wanted), 0, wanted)
        computed = self.tables.num_computed[prefilling]
        rows = self.tables.grow_towards(prefilling, computed + rows) - computed
        return prefilling[rows > 0], rows[rows > 0]

    def _one_for_each_prefix(self, prefilling: Ints) -> Ints:
        """Of requests that would compute the same block, one goes on. The rest take it from the cache."""
        for seq in prefilling.tolist():
            self.sequences.count_cached(seq, self.tables.catch_up(seq))
        # The one that goes on is the one that would get rows first.
        urgency = self.tables.num_uncomputed(prefilling)
        urgency[0] = 0
        chosen: dict[bytes | int, int] = {}
        for index in urgency.argsort(kind="stable").tolist():
            chosen.setdefault(self.tables.next_digest(int(prefilling[index])) or index, index)
        return prefilling[sorted(chosen.values())]

    def _prefill_budget(self, num_decoding: int, rows_taken: int, context: int) -> int:
        """Returns how many rows the pass can spend on prefill, behind `context` cached tokens."""
        seconds = _LONGEST_PASS_SECONDS
        if num_decoding:
            decoding_seconds = self.cost_model.pass_seconds(num_decoding)
            seconds = min(seconds, _PREFILL_STALL_PASSES * decoding_seconds)
        rows_left = self._max_rows - rows_taken
        affordable = self.cost_model.prefill_rows_within(seconds, rows_left, rows_taken, context)
        return min(max(affordable, _MIN_PREFILL_ROWS), rows_left)

    def _choose_guesses(self, seqs: Ints, do_sample: Bools, rows_taken: int) -> PackedTrees:
        """Spends the rows that are left on the likeliest nodes of all windows."""
        windows = self.sequences.guesses()
        if not len(windows):
            return PackedTrees.empty(len(seqs))
        index_in_pass = np.full(self.sequences.inputs.capacity, -1)
        index_in_pass[seqs[do_sample]] = do_sample.nonzero()[0]
        owners = index_in_pass[windows.tree_ids]
        # The target adds a token of its own, so a deeper guess could not become output.
        room = self.sequences.max_lengths - self.sequences.inputs.lengths - 1
        usable = ((owners >= 0) & (windows.depths < room[windows.tree_ids])).nonzero()[0]

        p_paths = windows.p_path()
        chosen = self._within_budget(windows, usable, p_paths, rows_taken)
        chosen = chosen[np.lexsort((chosen, -p_paths[chosen], owners[chosen]))]
        chosen = self._within_cache(seqs, chosen, owners[chosen])
        guesses = windows.take(chosen)
        guesses.tree_ids = owners[chosen]
        return guesses.pack(len(seqs))

    def _within_budget(
        self, windows: Forest, nodes: Ints, p_paths: Floats, rows_taken: int
    ) -> Ints:
        """Takes the guesses that requests asked for, and then those that are worth their rows."""
        sequences = self.sequences
        limit = self._max_rows
        if len(self.running) > 1 and self.cost_model.pass_seconds(limit) > _LONGEST_PASS_SECONDS:
            # One request's huge window must not stall the others.
            limit = max(rows_taken, self.cost_model.rows_within(_LONGEST_PASS_SECONDS, limit))
        seqs = windows.tree_ids[nodes]
        is_priced = sequences.has_probabilities[seqs] | (windows.sources[nodes] == int(Source.HEAD))
        is_priced &= sequences.max_draft_tokens[seqs] == AUTOMATIC

        asked_for = self._asked_for(windows.tree_ids, nodes[~is_priced], p_paths)[
            : limit - rows_taken
        ]
        rows_taken += len(asked_for)
        priced = nodes[is_priced]
        priced = priced[(-p_paths[priced]).argsort(kind="stable")][: limit - rows_taken]
        seconds = self.cost_model.pass_seconds(rows_taken + np.arange(len(priced) + 1))
        rate = len(self.running) * self.cost_model.tokens_per_second(len(self.running))
        count = best_size(p_paths[priced], rate * (seconds - seconds[0]))
        return np.concatenate((asked_for, priced[:count]))

    def _asked_for(self, trees: Ints, nodes: Ints, p_paths: Floats) -> Ints:
        """Cuts each window to its max_draft_tokens, and orders all their nodes for a fair share."""
        if not len(nodes):
            return nodes
        nodes = nodes[likeliest_first(trees[nodes], p_paths[nodes])]
        ranks = ranks_within(trees[nodes])
        limits = self.sequences.max_draft_tokens[trees[nodes]]
        kept: Bools = (limits == AUTOMATIC) | (ranks < limits)
        order: Ints = np.lexsort((ranks[kept], -p_paths[nodes[kept]]))
        return nodes[kept][order]

    def _within_cache(self, seqs: Ints, nodes: Ints, owners: Ints) -> Ints:
        """Gives the guesses slots, and drops those that find none. Guesses never preempt a request."""
        lengths = self.sequences.inputs.lengths[seqs]
        # A window and the head's guesses together may be more than one verdict can report.
        counts = np.minimum(np.bincount(owners, minlength=len(seqs)), MAX_NODES)
        counts = self.tables.grow_towards(seqs, (lengths + counts) * (counts > 0)) - lengths
        has_slot: Bools = ranks_within(owners) < counts[owners]
        return nodes[has_slot]
