"""The state of every request in the engine, as arrays indexed by `seq`."""

from __future__ import annotations

import enum
from dataclasses import replace

import numpy as np

from draftwire_accept import InputBatch
from draftwire_accept.input_batch import Masks
from draftwire_accept.ragged import Bools, Floats, Ints, PackedTrees
from draftwire_engine.grammar import Grammar
from draftwire_speculation.forest import Forest
from draftwire_speculation.merging import merge
from draftwire_speculation.windows import Windows
from draftwire_verifier.core.records import FinishReason, NewRequest
from draftwire_verifier.core.token_rules import TokenRules

AUTOMATIC = -1
"""In `max_draft_tokens`: the cost model sizes the request's windows."""


class Status(enum.IntEnum):
    """A request's life in the verifier.

        add ─▶ QUEUED ─▶ PREFILLING ─▶ AWAITING_WINDOW ◀─▶ READY ─▶ FREE
                 ▲                            │              │
                 └───────── preempted ────────┴──────────────┘

    A pass that commits tokens leaves a request READY if usable guesses remain or it wants none, and
    AWAITING_WINDOW otherwise. With a max_wait of zero it waits for no time, so it decodes in that status.
    A request that is cancelled or fails becomes FREE from any status.
    """

    FREE = 0  # no request has this index
    QUEUED = 1  # it holds no blocks
    PREFILLING = 2  # its tokens go through the model in chunks
    AWAITING_WINDOW = 3  # it sits passes out, until a window comes or max_wait is up
    READY = 4  # it is in the next pass


class Sequences:
    """Holds the requests' tokens, limits and windows. Their cache blocks are the scheduler's."""

    def __init__(self, capacity: int) -> None:
        self.inputs = InputBatch(capacity)
        self.seq_of: dict[int, int] = {}  # by request id
        self.grammars: dict[int, Grammar] = {}  # by seq, in their state after the output
        self.token_rules: dict[int, TokenRules] = {}  # likewise
        self.status = np.zeros(capacity, np.int8)

        # What the request asked for.
        self.request_ids = np.zeros(capacity, np.int64)
        self.max_lengths = np.zeros(capacity, np.int64)
        self.priorities = np.zeros(capacity, np.int64)
        self.max_draft_tokens = np.zeros(capacity, np.int64)
        self.max_waits = np.zeros(capacity)
        self.separate_hardware = np.zeros(capacity, bool)

        # The guesses that are still usable, rooted at each sequence's last token. Trees go by seq.
        self.windows = Forest.empty()
        self.has_probabilities = np.zeros(capacity, bool)
        self.window_ids = np.zeros(capacity, np.uint64)
        self.window_arrivals = np.zeros(capacity)
        self.window_was_late = np.zeros(capacity, bool)
        # The draft head's guesses, rooted likewise. It replaces them after each pass.
        self.head_guesses = Forest.empty()

        # What has happened to it.
        self.last_commits = np.zeros(capacity)  # or its arrival
        self.response_seconds = np.zeros(capacity)  # how long its last window took to come
        self.num_passes = np.zeros(capacity, np.int64)
        self.cached_tokens = np.zeros(capacity, np.int64)
        self.preemptions = np.zeros(capacity, np.int64)

    def add(self, request: NewRequest, grammar: Grammar | None, now: float) -> int:
        seq = self.inputs.add(
            request.sampling_params, request.token_ids, request.prompt_length, request.ending_ids
        )
        self.seq_of[request.request_id] = seq
        if grammar:
            grammar.set_min_tokens(request.grammar_min_tokens, request.sampling_params.stop_ids)
            self.grammars[seq] = grammar
        if request.bad_words or request.thinking_budget:
            output = request.token_ids[request.prompt_length :]
            self.token_rules[seq] = TokenRules(request.bad_words, request.thinking_budget, output)
        self.status[seq] = Status.QUEUED
        self.request_ids[seq] = request.request_id
        self.max_lengths[seq] = request.max_length
        self.priorities[seq] = request.priority
        limit = request.max_draft_tokens
        self.max_draft_tokens[seq] = AUTOMATIC if limit is None else limit
        self.max_waits[seq] = request.max_wait
        self.separate_hardware[seq] = request.separate_hardware
        self.window_ids[seq] = 0
        self.window_arrivals[seq] = np.nan
        self.window_was_late[seq] = False
        self.last_commits[seq] = now
        self.response_seconds[seq] = 0
        self.num_passes[seq] = 0
        self.cached_tokens[seq] = 0
        self.preemptions[seq] = 0
        return seq

    def remove(self, seq: int) -> None:
        self.inputs.remove(seq)
        del self.seq_of[int(self.request_ids[seq])]
        self.grammars.pop(seq, None)
        self.token_rules.pop(seq, None)
        self.status[seq] = Status.FREE
        self.windows = self.windows.keep(self.windows.tree_ids != seq)
        self.head_guesses = self.head_guesses.keep(self.head_guesses.tree_ids != seq)

    def have_status(self, seqs: Ints, status: Status) -> Bools:
        # NumPy compares with an enum five times more slowly than with an int.
        matches: Bools = self.status[seqs] == int(status)
        return matches

    def wait_left(self, seqs: Ints, now: float) -> Floats:
        """Returns for how many more seconds each request sits passes out."""
        left = np.maximum(self.last_commits[seqs] + self.max_waits[seqs] - now, 0)
        return np.where(self.have_status(seqs, Status.AWAITING_WINDOW), left, 0.0)

    def count_cached(self, seq: int, tokens: int) -> None:
        """Counts tokens that came from the prefix cache. A preempted request's own do not count."""
        if tokens and not self.preemptions[seq]:
            total = self.cached_tokens[seq] + tokens
            self.cached_tokens[seq] = min(total, self.inputs.prompt_lengths[seq])

    def stop_waiting(self, request_id: int) -> None:
        if (seq := self.seq_of.get(request_id)) is not None:
            self.max_waits[seq] = 0

    def guesses(self) -> Forest:
        """Returns one tree for each request, of its window and its head's guesses."""
        return merge(self.windows, self.head_guesses)

    def window_sizes(self, seqs: Ints) -> Ints:
        return np.bincount(self.windows.tree_ids, minlength=self.inputs.capacity)[seqs]

    def masks(self, seqs: Ints, guesses: PackedTrees, vocab_size: int) -> Masks:
        """Returns the tokens that grammars and token rules allow at each node of the sequences' windows."""
        masks: dict[int, dict[int, bytes]] = {}
        if self.grammars or self.token_rules:
            for index, seq in enumerate(seqs.tolist()):
                if grammar := self.grammars.get(seq):
                    masks[index] = grammar.masks(*guesses.tree(index))
                if rules := self.token_rules.get(seq):
                    allowed = masks.get(index, {})
                    masks[index] = rules.restrict(allowed, *guesses.tree(index), vocab_size)
        return masks

    def offer_windows(self, windows: Windows, arrived: float) -> None:
        """Replaces windows. A usable one ends a wait, and so does an empty one that is not late."""
        seqs = np.array([self.seq_of.get(request_id, -1) for request_id in windows.request_ids])
        # A request may have ended while its window was on the way.
        is_known = seqs >= 0
        tokens_since = (self.inputs.lengths[seqs] - windows.positions) * is_known
        guesses = windows.guesses.keep(is_known[windows.guesses.tree_ids])
        was_late = (tokens_since > 0) & (np.bincount(guesses.tree_ids, minlength=len(seqs)) > 0)
        if was_late.any():
            longest = min(tokens_since.max(), guesses.depths.max() + 1)
            committed = self.inputs.tokens_from(seqs, windows.positions, longest)
            guesses = guesses.follow(committed, tokens_since)
        self._replace_windows(seqs[is_known], guesses, seqs[guesses.tree_ids])

        seqs = seqs[is_known]
        max_waits = windows.max_waits[is_known]
        self.max_waits[seqs] = np.where(np.isnan(max_waits), self.max_waits[seqs], max_waits)
        self.has_probabilities[seqs] = windows.has_probabilities
        self.window_ids[seqs] = windows.window_id
        self.window_arrivals[seqs] = arrived
        self.window_was_late[seqs] |= was_late[is_known]
        is_answer = (self.window_sizes(seqs) > 0) | (tokens_since[is_known] == 0)
        answered = seqs[is_answer & self.have_status(seqs, Status.AWAITING_WINDOW)]
        self.status[answered] = int(Status.READY)
        self.response_seconds[answered] = arrived - self.last_commits[answered]

    def _replace_windows(self, seqs: Ints, guesses: Forest, guess_seqs: Ints) -> None:
        is_replaced = np.zeros(self.inputs.capacity, bool)
        is_replaced[seqs] = True
        self.windows = self.windows.keep(~is_replaced[self.windows.tree_ids])
        parents = np.where(guesses.parents < 0, -1, guesses.parents + len(self.windows))
        self.windows.extend(replace(guesses, tree_ids=guess_seqs, parents=parents))

    def commit(self, seqs: Ints, token_ids: Ints, counts: Ints, now: float) -> tuple[Ints, Ints]:
        """Appends each request's tokens, up to one that ends it. This is the only place output grows.

        `token_ids` is [seqs, longest], of which each request has its first `counts`. Returns how many
        each took, and its `FinishReason`.
        """
        room = self.max_lengths[seqs] - self.inputs.lengths[seqs]
        counts = np.minimum(counts, room)
        is_ending = self.inputs.ends_with(seqs[:, None], token_ids)
        is_ending &= np.arange(token_ids.shape[1]) < counts[:, None]
        stops = is_ending.any(axis=1)
        counts = np.where(stops, is_ending.argmax(axis=1) + 1, counts)
        reasons = np.where(
            stops, int(FinishReason.STOP), (counts == room) * int(FinishReason.LENGTH)
        )

        self.inputs.append(seqs, token_ids, counts)
        self._advance_constraints(seqs, token_ids, counts)
        self._note_missed_windows(seqs)
        has_guesses = self._follow_windows(seqs, token_ids, counts)
        is_ready = has_guesses | (self.max_draft_tokens[seqs] == 0)
        self.status[seqs] = np.where(is_ready, int(Status.READY), int(Status.AWAITING_WINDOW))
        self.last_commits[seqs] = now
        self.num_passes[seqs] += 1
        return counts, reasons

    def _advance_constraints(self, seqs: Ints, token_ids: Ints, counts: Ints) -> None:
        if self.grammars or self.token_rules:
            for index, seq in enumerate(seqs.tolist()):
                for constraint in (self.grammars.get(seq), self.token_rules.get(seq)):
                    if constraint:
                        constraint.advance(token_ids[index, : counts[index]].tolist())

    def _note_missed_windows(self, seqs: Ints) -> None:
        """A drafter that let the whole wait pass is not waited for as a fast responder again."""
        timed_out = self.have_status(seqs, Status.AWAITING_WINDOW) & (self.max_waits[seqs] > 0)
        self.response_seconds[seqs[timed_out]] = np.inf

    def _follow_windows(self, seqs: Ints, token_ids: Ints, counts: Ints) -> Bools:
        """Moves the windows' roots past the new tokens. Returns which requests have guesses left."""
        if not len(self.windows):
            return np.zeros(len(seqs), bool)
        committed = np.zeros((self.inputs.capacity, token_ids.shape[1]), np.int64)
        committed[seqs] = token_ids
        advances = np.zeros(self.inputs.capacity, np.int64)
        advances[seqs] = counts
        self.windows = self.windows.follow(committed, advances)
        return self.window_sizes(seqs) > 0
