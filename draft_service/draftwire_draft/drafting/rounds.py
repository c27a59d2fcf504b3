"""The drafter's three jobs: a round of windows, a chunk of prefill, and a step ahead of the verifier."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from draftwire_accept.ragged import NO_INTS, Bools, Floats, Ints
from draftwire_draft.drafting import shaping
from draftwire_draft.drafting.policy import Policy
from draftwire_draft.drafting.proposers import Proposers
from draftwire_draft.drafting.sender import WindowSender
from draftwire_draft.drafting.streams import Status, Streams
from draftwire_speculation.pricing import FEW_STREAMS, PRICED_GUESSES
from draftwire_speculation.proposers.draft_model import DraftModelProposer

# A fixed window holds up the others of its round for this many steps. It then goes on by itself.
_STEPS_TOGETHER = 8
# The most steps that any one window gets.
_MAX_STEPS = 32
# On shared cores, a pass is waited for until it has taken this many times what it should.
_PASS_SLACK = 1.5
# A window that is drafted ahead leaves once the pass has less than this many steps to go.
_STEPS_OF_MARGIN = 1.7
# A step behind another group's pass delays nothing, so this share of its time is not counted. The rest
# is, or rounds would grow to fill the pass, and the groups would never merge again.
_HIDDEN_DISCOUNT = 0.75


class Rounds:
    """For each job, one method says which requests need it, and another does it."""

    def __init__(
        self,
        streams: Streams,
        proposers: Proposers,
        policy: Policy,
        sender: WindowSender,
        draft_ahead: str,
        clock: Callable[[], float],
    ) -> None:
        self._streams = streams
        self._proposers = proposers
        self._trees = proposers.trees
        self._model = proposers.model
        self._policy = policy
        self._sender = sender
        self._draft_ahead = draft_ahead
        self._clock = clock

    def follow_verdicts(
        self, seqs: Ints, needs_window: Bools, pass_seconds: float, received: float
    ) -> None:
        """Gives requests their status after a verdict."""
        streams = self._streams
        # One that no longer wants guesses gets a last, empty window, which ends its waits.
        takes_part = streams.wants_guesses[seqs] | (streams.max_waits[seqs] > 0)
        streams.status[seqs[needs_window]] = int(Status.NEEDS_WINDOW)
        streams.status[seqs[~takes_part]] = int(Status.UNASSISTED)
        streams.model_steps[seqs] = 0
        takes_turns = np.count_nonzero(streams.uses_model) > len(seqs)
        turn_ends = received + pass_seconds - self._policy.round_trip.value
        streams.turn_ends[seqs] = turn_ends * (takes_turns and not streams.shares_hardware[seqs[0]])
        streams.pass_ends[seqs] = 0
        streams.ahead_until[seqs] = 0

        # The others' next pass has begun already, with a window that was sent earlier.
        under_way = seqs[takes_part & ~needs_window]
        if len(under_way):
            guesses, _, _ = self._windows_of(under_way)
            self._expect_pass(under_way, guesses, received - self._policy.round_trip.value)

    def due(self) -> Ints:
        """Returns the requests to draft for now. Only a fixed window waits for the model's prefill."""
        due = self._streams.with_status(Status.NEEDS_WINDOW)
        if self._model and self._streams.is_fixed(due).any():
            fixed = due[self._streams.is_fixed(due)]
            return np.setdiff1d(due, self._far_behind(self._model, fixed), assume_unique=True)
        return due

    def hold_seconds(self, due: Ints) -> float:
        """Returns how long to wait for a pass that is running on the same cores.

        Drafting beside it would slow both, and the streams would go on taking turns where they could
        share each pass.
        """
        streams = self._streams
        waits_for_model = streams.shares_hardware[due] & streams.uses_model[due]
        if not (waits_for_model.any() and streams.max_waits[due].any()) or self._policy.is_far(due):
            return 0.0
        verifying = streams.with_status(Status.VERIFYING)
        in_flight = verifying[
            streams.shares_hardware[verifying] & (streams.max_waits[verifying] > 0)
        ]
        slack = (_PASS_SLACK - 1) * streams.pass_seconds[due[0], 0]
        return max(0.0, streams.pass_ends[in_flight].max(initial=-slack) + slack - self._clock())

    def draft(self, due: Ints) -> None:
        """One round: grows the trees while that pays, and sends each request its window."""
        started = self._clock()
        guessing = due[self._streams.wants_guesses[due]]
        self._proposers.propose_from_text(guessing)
        if self._model:
            unfinished = self._grow(self._model, self._level_with(self._model, guessing))
            due = np.setdiff1d(due, unfinished, assume_unique=True) if len(unfinished) else due
        self._sender.unreported_seconds += self._clock() - started
        if len(due):
            self._send_windows(due, started)

    def _grow(self, model: DraftModelProposer, seqs: Ints) -> Ints:
        """Steps the model while a step is worth its time. Returns the fixed windows that need more."""
        if not len(seqs):
            return NO_INTS
        trees = self._trees
        costs = self._streams.window_costs
        max_depths = np.minimum(trees.max_depths[seqs], model.max_depths(seqs))
        # The first step is always taken, since it is what measures acceptance.
        must_measure = ~self._proposers.is_copying(seqs)
        for steps_taken in itertools.count():
            started = self._clock()
            acceptance = self._policy.acceptance.value
            nodes, gains = shaping.next_growth(
                trees.nodes, trees.sizes, costs, seqs, max_depths, must_measure, acceptance
            )
            if not self._is_worth_a_step(seqs, gains, steps_taken):
                break
            growing = seqs[gains > 0]
            if len(finished := self._step(model, growing, nodes, started)):
                is_finished = np.isin(seqs, finished)
                max_depths[is_finished] = 0
                must_measure[is_finished] = False
        return seqs[(gains > 0) & self._streams.is_fixed(seqs)]

    def _is_worth_a_step(self, seqs: Ints, gains: Floats, steps_taken: int) -> bool:
        """Returns whether a fixed window is short, or the others gain more than all lose by waiting."""
        streams = self._streams
        fixed_sizes = streams.fixed_sizes[seqs]
        if np.count_nonzero(fixed_sizes):
            short = seqs[(gains > 0) & (fixed_sizes > 0)]
            if len(short) and (
                not steps_taken or streams.model_steps[short].min() < _STEPS_TOGETHER
            ):
                return True
            gains = np.where(fixed_sizes > 0, 0, gains)
        seconds = self._policy.step_seconds(max(1, int(np.count_nonzero(gains))))
        hidden_seconds = min(max(streams.turn_ends[seqs[0]] - self._clock(), 0.0), seconds)
        delay = seconds - _HIDDEN_DISCOUNT * hidden_seconds
        return bool(sum(gains.tolist()) > delay * sum(streams.tokens_per_second[seqs].tolist()))

    def _step(self, model: DraftModelProposer, seqs: Ints, nodes: Ints, started: float) -> Ints:
        """Expands `nodes` with the model. Returns those of their `seqs` that can take no more steps."""
        streams = self._streams
        is_usual = max(model.tables.num_uncomputed(seqs).tolist()) <= PRICED_GUESSES
        model.propose(self._trees, nodes)
        self._proposers.propose_from_text(seqs)
        streams.model_steps[seqs] += 1
        if len(without_room := nodes[~self._trees.nodes["expanded"][nodes]]):
            streams.model_steps[self._trees.seqs_of(without_room)] = _MAX_STEPS
        elif is_usual:
            self._policy.observe_step(len(seqs), self._clock() - started)
        return seqs[streams.model_steps[seqs] >= _MAX_STEPS]

    def _windows_of(self, seqs: Ints) -> tuple[Ints, Floats, Floats]:
        trees = self._trees
        return shaping.windows_of(trees.nodes, trees.sizes, self._streams.window_costs, seqs)

    def _send_windows(self, seqs: Ints, round_started: float) -> None:
        streams = self._streams
        guesses, expected_tokens, surpluses = self._windows_of(seqs)
        max_waits = self._policy.max_waits(seqs, expected_tokens)
        self._sender.send(seqs, guesses, max_waits, is_awaited=streams.max_waits[seqs] > 0)
        streams.status[seqs] = int(Status.VERIFYING)

        now = self._clock()
        self._expect_pass(seqs, guesses, now)
        if (drafted := streams.model_steps[seqs] > 0).any():
            waited = now - round_started + self._policy.round_trip.value
            worth = surpluses - streams.tokens_per_second[seqs] * waited
            self._policy.worth_of_waiting.add(float(worth[drafted].mean()))

    def _expect_pass(self, seqs: Ints, nodes: Ints, sent_at: float) -> None:
        """Notes that a pass is verifying `nodes`, and until when the model can work ahead of it."""
        streams = self._streams
        shaping.mark_in_pass(self._trees.nodes, self._trees.sizes, seqs, nodes)
        streams.has_sent_ahead[seqs] = False
        mean_size = min(round(len(nodes) / len(seqs)), PRICED_GUESSES)
        streams.pass_ends[seqs] = sent_at + streams.pass_seconds[seqs, mean_size]

        round_trip = self._policy.round_trip.value
        if self._draft_ahead == "on":
            streams.ahead_until[seqs] = np.inf
        elif self._draft_ahead == "auto" and self._may_draft_ahead(seqs):
            # It is free on the draft's own hardware, and on shared cores until the pass begins.
            streams.ahead_until[seqs] = np.where(
                streams.shares_hardware[seqs],
                sent_at + round_trip / 2,
                streams.pass_ends[seqs] + round_trip,
            )

    def _may_draft_ahead(self, seqs: Ints) -> bool:
        """A step ahead must not hold up a group that is taking turns with these requests."""
        streams = self._streams
        if len(streams.seq_of) > FEW_STREAMS:
            return False
        return len(seqs) >= int(np.count_nonzero(streams.uses_model)) or self._policy.is_far(seqs)

    def behind(self) -> Ints:
        """Returns the requests whose tokens the model must prefill, those with the fewest first."""
        model = self._model
        if model is None:
            return NO_INTS
        streams = self._streams
        seqs: Ints = streams.uses_model.nonzero()[0]
        allowed = np.where(streams.have_status(seqs, Status.STARTING), 1, model.chunk_rows)
        seqs = seqs[model.tables.num_uncomputed(seqs) > allowed]
        if not len(seqs):
            return seqs
        seqs = self._proposers.reserve(model, seqs[~self._proposers.is_copying(seqs)])
        # The prefix cache may have had them, and a later one may have taken an earlier one's blocks.
        uncomputed = model.tables.num_uncomputed(seqs) * (model.tables.num_blocks[seqs] > 0)
        order = uncomputed.argsort(kind="stable")
        return seqs[order[uncomputed[order] > 1]]

    def prefill(self, seqs: Ints) -> None:
        assert self._model
        streams = self._streams
        is_beside_target = streams.shares_hardware[seqs] & streams.have_status(
            seqs, Status.STARTING
        )
        self._model.prefill(self._proposers.reserve(self._model, seqs), bool(is_beside_target[0]))

    def _far_behind(self, model: DraftModelProposer, seqs: Ints) -> Ints:
        """Returns those of `seqs` that use the model, and need more than a chunk of prefill."""
        seqs = seqs[self._streams.uses_model[seqs] & ~self._proposers.is_copying(seqs)]
        seqs = self._proposers.reserve(model, seqs)
        return seqs[model.tables.num_uncomputed(seqs) > model.chunk_rows]

    def _level_with(self, model: DraftModelProposer, seqs: Ints) -> Ints:
        """Returns those of `seqs` that use the model, and whose new tokens fit into a step."""
        seqs = seqs[self._streams.uses_model[seqs] & (self._trees.max_depths[seqs] > 0)]
        seqs = self._proposers.reserve(model, seqs)
        return seqs[model.tables.num_uncomputed(seqs) <= model.chunk_rows]

    def open_to_drafting_ahead(self) -> Ints:
        """Returns the requests for which one more step would end before their verdicts come."""
        streams = self._streams
        seqs = (streams.ahead_until > self._clock()).nonzero()[0]
        if self._model is None or not len(seqs):
            return NO_INTS
        step_ends = self._clock() + self._policy.step_seconds(len(seqs))
        seqs = seqs[(streams.ahead_until[seqs] > step_ends) & (streams.probe_rounds[seqs] == 0)]
        return self._level_with(self._model, seqs)

    def draft_ahead(self, seqs: Ints) -> None:
        """Takes one step below the likely outcomes of the running pass, and sends what will help."""
        model = self._model
        assert model
        streams = self._streams
        started = self._clock()
        seqs = self._proposers.reserve(model, seqs)
        trees = self._trees
        max_depths = np.minimum(trees.max_depths[seqs], model.max_depths(seqs))
        nodes = shaping.ahead_growth(trees.nodes, trees.sizes, seqs, max_depths)
        sizes_before = trees.sizes[seqs]
        if len(nodes):
            model.propose(trees, nodes)
            self._proposers.propose_from_text(seqs)
        has_grown = trees.sizes[seqs] > sizes_before
        streams.ahead_until[seqs[~has_grown]] = 0
        now = self._clock()
        self._sender.unreported_seconds += now - started

        # A window saves a wait only if all that share the pass have one, or if the trip is long.
        if len(seqs) and (
            len(streams.seq_of) == 1 or self._draft_ahead == "on" or self._policy.is_far(seqs)
        ):
            deadline = streams.pass_ends[seqs] - _STEPS_OF_MARGIN * self._policy.step_seconds(
                len(seqs)
            )
            # Over a short trip, a second window would only get in the verdict's way.
            may_send = ~streams.has_sent_ahead[seqs] | self._policy.is_far(seqs)
            self._send_ahead(seqs[may_send & ((now > deadline) | ~has_grown)])

    def _send_ahead(self, seqs: Ints) -> None:
        if not len(seqs):
            return
        streams = self._streams
        streams.has_sent_ahead[seqs] = True
        trees = self._trees
        worth_of_waiting = self._policy.worth_of_waiting.value
        nodes = shaping.ahead_windows(
            trees.nodes, trees.sizes, streams.window_costs, seqs, worth_of_waiting
        )
        if not trees.nodes["offered"][nodes].all():
            self._sender.send(seqs, nodes, streams.max_waits[seqs], np.zeros(len(seqs), bool))
