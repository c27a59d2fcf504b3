"""The state of every request that the drafter guesses for, as arrays indexed by `seq`."""

from __future__ import annotations

import enum

import numpy as np

from draftwire_accept import InputBatch
from draftwire_accept.ragged import Bools, Ints
from draftwire_draft.drafting.records import DraftRequest
from draftwire_speculation.forest import MAX_NODES
from draftwire_speculation.pricing import PRICED_GUESSES, Outlook


class Status(enum.IntEnum):
    """A request's life in the drafter.

        add ─▶ STARTING ─▶ NEEDS_WINDOW ◀─▶ VERIFYING
                                ▲
                                └─▶ UNASSISTED

    Each verdict gives a request one of the last three statuses. Its end makes it FREE.
    """

    FREE = 0  # no request has this index
    STARTING = 1  # the verifier has not committed its first token yet
    NEEDS_WINDOW = 2  # the verifier has no usable guess for it
    VERIFYING = 3  # the verifier has its window
    UNASSISTED = 4  # no guess is worth a row now, so the drafter only records its tokens


class Streams:
    """Holds the requests' tokens, limits and prices. Their guesses are in `GuessTrees`."""

    def __init__(self, capacity: int, max_depth: int | None = None) -> None:
        self._max_depth = min(max_depth or MAX_NODES, MAX_NODES)
        self.inputs = InputBatch(capacity)
        self.seq_of: dict[int, int] = {}  # by request id
        self.status = np.zeros(capacity, np.int8)

        # What the request brought.
        self.request_ids = np.zeros(capacity, np.int64)
        self.verifiers = np.zeros(capacity, np.int64)
        self.max_lengths = np.zeros(capacity, np.int64)
        self.fixed_sizes = np.zeros(capacity, np.int64)  # max_draft_tokens; 0 if it is automatic
        self.model_fits = np.zeros(capacity, bool)
        self.reads_text = np.zeros(capacity, bool)  # a proposer other than the model can guess
        self.shares_hardware = np.zeros(capacity, bool)

        # What its verifier's last outlook said. Column n is for a window of n guesses.
        self.step_seconds = np.zeros((capacity, PRICED_GUESSES + 1))
        self.window_costs = np.zeros((capacity, MAX_NODES + 1))  # in tokens
        self.tokens_per_second = np.zeros(capacity)

        # What the policy has decided.
        self.wants_guesses = np.zeros(capacity, bool)
        self.uses_model = np.zeros(capacity, bool)
        self.probe_rounds = np.zeros(capacity, np.int64)  # left, of a trial of the model
        self.model_waits = np.zeros(capacity)  # its max_wait while it uses the model

        # Its current window.
        self.max_waits = np.zeros(capacity)  # as the verifier last heard it
        self.steps_left = np.zeros(capacity, np.int64)  # that the model may still spend on it
        self.hidden_until = np.zeros(capacity)  # when another group's pass stops hiding its delay
        self.pass_ends = np.zeros(capacity)  # when a later window would miss the next pass
        self.ahead_until = np.zeros(capacity)  # until when it may be drafted ahead
        self.has_sent_ahead = np.zeros(capacity, bool)

    def add(self, request: DraftRequest) -> int:
        seq = self.inputs.add(request.sampling_params, request.token_ids, request.prompt_length)
        self.seq_of[request.request_id] = seq
        self.status[seq] = Status.STARTING
        self.request_ids[seq] = request.request_id
        self.verifiers[seq] = request.verifier
        self.max_lengths[seq] = request.max_length
        self.model_fits[seq] = request.model_fits
        self.shares_hardware[seq] = request.shares_hardware
        self.max_waits[seq] = request.max_wait
        self.probe_rounds[seq] = 0
        self.pass_ends[seq] = 0
        self.ahead_until[seq] = 0

        # A fixed window's guesses are free up to its size, and out of the question beyond it.
        fixed_size = request.max_draft_tokens or 0
        self.fixed_sizes[seq] = fixed_size
        self.window_costs[seq] = np.where(np.arange(MAX_NODES + 1) <= fixed_size, 0, np.inf)
        return seq

    def remove(self, seq: int) -> None:
        self.inputs.remove(seq)
        del self.seq_of[int(self.request_ids[seq])]
        self.status[seq] = Status.FREE
        self.uses_model[seq] = False
        self.ahead_until[seq] = 0

    def with_status(self, status: Status) -> Ints:
        return np.flatnonzero(self.status == int(status))

    def using_model(self) -> Ints:
        return self.uses_model.nonzero()[0]

    def have_status(self, seqs: Ints, status: Status) -> Bools:
        # NumPy compares with an enum five times more slowly than with an int.
        matches: Bools = self.status[seqs] == int(status)
        return matches

    def is_fixed(self, seqs: Ints) -> Bools:
        """Returns which requests chose their own window size."""
        is_fixed: Bools = self.fixed_sizes[seqs] > 0
        return is_fixed

    def max_depths(self, seqs: Ints) -> Ints:
        """Returns the depth of the deepest useful guess. The target adds a token of its own."""
        room = self.max_lengths[seqs] - self.inputs.lengths[seqs] - 1
        longest_chains = np.maximum(self.fixed_sizes[seqs], PRICED_GUESSES)
        depths: Ints = np.minimum(room, np.minimum(longest_chains, self._max_depth))
        return depths

    def set_prices(self, seqs: Ints, outlook: Outlook) -> None:
        self.step_seconds[seqs] = outlook.step_seconds
        self.tokens_per_second[seqs] = outlook.tokens_per_second
        automatic = seqs[~self.is_fixed(seqs)]
        costs = outlook.window_costs
        self.window_costs[automatic, : len(costs)] = costs
