"""The drafter's three jobs: a round of windows, a chunk of prefill, and a step ahead of the verifier."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from draftwire_accept.ragged import NO_INTS, Bools, Ints
from draftwire_draft.drafting import shaping
from draftwire_draft.drafting.policy import Policy
from draftwire_draft.drafting.proposers import Proposers
from draftwire_draft.drafting.sender import WindowSender
from draftwire_draft.drafting.streams import Status, Streams
from draftwire_speculation.pricing import PRICED_GUESSES
from draftwire_speculation.proposers.draft_model import DraftModelProposer

# A fixed window holds up the others of its round for this many steps. It then goes on by itself.
_STEPS_TOGETHER = 8
# The most steps that any one window gets.
_MAX_STEPS = 32
# A round trip that takes more than this share of a pass is a long one.
_LONG_TRIP_SHARE = 0.25
# On shared cores, a pass is waited for until it has taken this many times what it should.
_PASS_SLACK = 1.5
# With more streams, drafting ahead takes more from the front end's core than it gives back.
_MAX_STREAMS_AHEAD = 8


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

    def follow_verdicts(self, seqs: Ints, needs_window: Bools, received: float) -> None:
        """Gives requests their status after a verdict."""
        streams = self._streams
        # One that no longer wants guesses gets a last, empty window, which ends its waits.
        takes_part = streams.wants_guesses[seqs] | (streams.max_waits[seqs] > 0)
        streams.status[seqs[needs_window]] = Status.NEEDS_WINDOW
        streams.status[seqs[~takes_part]] = Status.UNASSISTED
        streams.model_steps[seqs] = 0
        streams.pass_ends[seqs] = 0
        streams.ahead_until[seqs] = 0

        # The others' next pass has begun already, with a window that was sent earlier.
        under_way = np.sort(seqs[takes_part & ~needs_window])
        if len(under_way):
            windows = shaping.windows_of(self._trees, streams, under_way)
            in_pass = windows.nodes[self._trees.nodes.offered[windows.nodes]]
            self._expect_pass(under_way, in_pass, received - self._policy.round_trip.value)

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
        competing = streams.shares_hardware & (streams.max_waits > 0)
        if not (competing[due] & streams.uses_model[due]).any() or self._is_far(due):
            return 0.0
        in_flight = competing & (streams.status == Status.VERIFYING)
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
            self._proposers.propose_from_text(guessing)
        self._sender.unreported_seconds += self._clock() - started
        if len(due):
            self._send_windows(due, started)

    def _grow(self, model: DraftModelProposer, seqs: Ints) -> Ints:
        """Steps the model while a step is worth its time. Returns the fixed windows that need more."""
        streams = self._streams
        policy = self._policy
        rate = streams.tokens_per_second[seqs].sum()
        # The first step is always taken, since it is what measures acceptance.
        roots = self._trees.roots(seqs)
        nodes = roots[~self._trees.nodes.expanded[roots] & ~self._proposers.is_copying(seqs)]
        may_stop = False
        while len(seqs):
            started = self._clock()
            if len(nodes) < len(seqs) or may_stop:
                growth = shaping.next_growth(
                    self._trees, streams, seqs, model.max_depths(seqs), policy.acceptance.value
                )
                is_short = growth.is_growing & streams.is_fixed(seqs)
                insists = is_short & (may_stop * streams.model_steps[seqs] < _STEPS_TOGETHER)
                price = rate * policy.step_seconds(max(1, int(growth.is_growing.sum())))
                pays = growth.gains[~is_short].sum() > price
                if not (len(nodes) or pays or insists.any()):
                    return seqs[is_short]
                nodes = np.union1d(nodes, growth.nodes) if len(nodes) else growth.nodes
            stuck = self._step(model, nodes, started)
            seqs = seqs[(streams.model_steps[seqs] < _MAX_STEPS) & ~stuck[seqs]]
            nodes = NO_INTS
            may_stop = True
        return NO_INTS

    def _step(self, model: DraftModelProposer, nodes: Ints, started: float) -> Bools:
        """Expands `nodes` with the model. Returns, by `seq`, which found no room in its cache."""
        forest = self._trees.nodes
        seqs = np.unique(forest.trees[nodes])
        is_usual = model.tables.num_uncomputed(seqs).max() <= PRICED_GUESSES
        model.propose(
            self._trees, nodes, meanwhile=partial(self._proposers.propose_from_text, seqs)
        )
        self._streams.model_steps[seqs] += 1
        stuck = np.zeros(self._streams.inputs.capacity, bool)
        stuck[forest.trees[nodes[~forest.expanded[nodes]]]] = True
        if is_usual and not stuck.any():
            self._policy.observe_step(len(seqs), self._clock() - started)
        return stuck

    def _send_windows(self, seqs: Ints, round_started: float) -> None:
        streams = self._streams
        windows = shaping.windows_of(self._trees, streams, seqs)
        p_paths = self._trees.nodes.p_paths[windows.nodes]
        max_waits = self._policy.max_waits(seqs, np.bincount(windows.owners, p_paths, len(seqs)))
        self._sender.send(seqs, windows.nodes, max_waits, is_awaited=streams.max_waits[seqs] > 0)
        streams.status[seqs] = Status.VERIFYING

        now = self._clock()
        self._expect_pass(seqs, windows.nodes, now)
        if (drafted := streams.model_steps[seqs] > 0).any():
            waited = now - round_started + self._policy.round_trip.value
            worth = windows.surpluses - streams.tokens_per_second[seqs] * waited
            self._policy.worth_of_waiting.add(float(worth[drafted].mean()))

    def _expect_pass(self, seqs: Ints, nodes: Ints, sent_at: float) -> None:
        """Notes that a pass is verifying `nodes`, and until when the model can work ahead of it."""
        streams = self._streams
        forest = self._trees.nodes
        forest.in_pass[self._trees.of(seqs)] = False
        forest.in_pass[nodes] = True
        mean_size = min(round(len(nodes) / len(seqs)), PRICED_GUESSES)
        streams.pass_ends[seqs] = sent_at + streams.pass_seconds[seqs, mean_size]

        round_trip = self._policy.round_trip.value
        if self._draft_ahead == "on":
            streams.ahead_until[seqs] = np.inf
        elif self._draft_ahead == "auto" and (
            len(streams.seq_of) <= _MAX_STREAMS_AHEAD or self._is_far(seqs)
        ):
            # It is free on the draft's own hardware, and on shared cores until the pass begins.
            streams.ahead_until[seqs] = np.where(
                streams.shares_hardware[seqs],
                sent_at + round_trip / 2,
                streams.pass_ends[seqs] + round_trip,
            )

    def _is_far(self, seqs: Ints) -> bool:
        one_pass = self._streams.pass_seconds[seqs[0], 0]
        return bool(self._policy.round_trip.value >= _LONG_TRIP_SHARE * one_pass)

    def behind(self) -> Ints:
        """Returns the requests whose tokens the model must prefill, those with the fewest first."""
        model = self._model
        if model is None:
            return NO_INTS
        streams = self._streams
        seqs = streams.uses_model.nonzero()[0]
        allowed = np.where(streams.status[seqs] == Status.STARTING, 1, model.chunk_rows)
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
        is_beside_target = streams.shares_hardware[seqs] & (streams.status[seqs] == Status.STARTING)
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
        nodes = shaping.ahead_growth(self._trees, seqs, model.max_depths(seqs))
        if len(nodes):
            model.propose(self._trees, nodes, partial(self._proposers.propose_from_text, seqs))
        forest = self._trees.nodes
        has_grown = np.isin(seqs, forest.trees[nodes[forest.expanded[nodes]]])
        streams.ahead_until[seqs[~has_grown]] = 0
        now = self._clock()
        self._sender.unreported_seconds += now - started

        # A window saves a wait only if all that share the pass have one, or if the trip is long.
        if len(seqs) and (
            len(streams.seq_of) == 1 or self._draft_ahead == "on" or self._is_far(seqs)
        ):
            is_last_chance = now + self._policy.step_seconds(len(seqs)) > streams.pass_ends[seqs]
            self._send_ahead(seqs[is_last_chance | ~has_grown])

    def _send_ahead(self, seqs: Ints) -> None:
        if not len(seqs):
            return
        streams = self._streams
        forest = self._trees.nodes
        nodes = shaping.ahead_windows(
            self._trees, streams, seqs, self._policy.worth_of_waiting.value
        )
        changed = np.unique(forest.trees[nodes[~forest.offered[nodes]]])
        if len(changed):
            nodes = nodes[self._trees.of(changed)[nodes]]
            self._sender.send(
                changed, nodes, streams.max_waits[changed], np.zeros(len(changed), bool)
            )
