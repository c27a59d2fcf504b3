"""A round of drafting: from a batch of verdicts to the windows that answer them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from draftwire_accept.ragged import Bools, Floats, Ints
from draftwire_draft.drafting import shaping
from draftwire_draft.drafting.ahead import DraftAhead
from draftwire_draft.drafting.chains import chain_steps
from draftwire_draft.drafting.model_cache import ModelCache
from draftwire_draft.drafting.policy import Policy
from draftwire_draft.drafting.proposers import Proposers
from draftwire_draft.drafting.sender import WindowSender
from draftwire_draft.drafting.streams import Status, Streams
from draftwire_speculation.pricing import PRICED_GUESSES
from draftwire_speculation.proposers.draft_chains import ChainingProposer
from draftwire_speculation.proposers.draft_model import DraftModelProposer

# A fixed window holds up the others of its round for this many steps. It then goes on by itself.
_STEPS_TOGETHER = 8
# The lengths that a chain on a GPU may have.
_CHAIN_STEPS = range(1, _STEPS_TOGETHER + 1)
# The most steps that any one window gets.
_MAX_STEPS = 32
# On shared cores, a pass that is late is waited for by this share of a pass more.
_PASS_SLACK = 0.5
# While the verifier runs another group's pass, a draft step delays nothing. Its time then counts at
# this share, and not at zero, so that a round does not grow merely to fill that pass.
_HIDDEN_TIME_SHARE = 0.25


class Rounds:
    """Decides which requests are due for a window, and drafts it.

    Without a draft model, `cache` and `ahead` are None.
    """

    def __init__(
        self,
        streams: Streams,
        proposers: Proposers,
        cache: ModelCache | None,
        ahead: DraftAhead | None,
        policy: Policy,
        sender: WindowSender,
        clock: Callable[[], float],
    ) -> None:
        self._streams = streams
        self._proposers = proposers
        self._trees = proposers.trees
        self._cache = cache
        self._ahead = ahead
        self._policy = policy
        self._sender = sender
        self._clock = clock

    def draft(self, due: Ints) -> None:
        """One round: grows the trees while that pays, and sends each request its window."""
        started = self._clock()
        guessing = due[self._streams.wants_guesses[due]]
        self._proposers.propose_from_text(guessing)
        if self._cache and len(with_model := self._cache.reserve_for_step(guessing)):
            unfinished = self._grow(self._cache.model, with_model)
            due = _without(due, unfinished)
        self._sender.unreported_seconds += self._clock() - started
        if len(due):
            self._send_windows(due, started)

    def _grow(self, model: DraftModelProposer, seqs: Ints) -> Ints:
        """Steps the model while a step is worth its time. Returns the fixed windows that need more."""
        max_depths = np.minimum(self._trees.max_depths[seqs], model.max_depths(seqs))
        # The first step is always taken, since it is what measures acceptance.
        must_measure = ~self._proposers.is_copying(seqs)
        steps_taken = 0
        while True:
            started = self._clock()
            nodes, gains = self._next_growth(seqs, max_depths, must_measure)
            if not self._is_worth_a_step(seqs, gains, steps_taken):
                return seqs[(gains > 0) & self._streams.is_fixed(seqs)]
            growing = seqs[gains > 0]
            is_usual = max(model.tables.num_uncomputed(growing).tolist()) <= PRICED_GUESSES
            if isinstance(model, ChainingProposer):
                steps = self._expand_chains(model, seqs, nodes)
            else:
                steps = self._expand(model, growing, nodes)
            self._proposers.propose_from_text(growing)
            if len(without_room := nodes[~self._trees.nodes["expanded"][nodes]]):
                self._streams.steps_left[self._trees.seqs_of(without_room)] = 0
            elif is_usual:
                self._policy.observe_step(len(growing), (self._clock() - started) / steps)
            steps_taken += steps

    def _next_growth(
        self, seqs: Ints, max_depths: Ints, must_measure: Bools
    ) -> tuple[Ints, Floats]:
        """Returns the nodes to expand next, and the tokens that each request's window should gain."""
        streams = self._streams
        return shaping.next_growth(
            self._trees.nodes,
            self._trees.sizes,
            streams.window_costs,
            seqs,
            max_depths * (streams.steps_left[seqs] > 0),
            must_measure,
            self._policy.acceptance.value,
        )

    def _is_worth_a_step(self, seqs: Ints, gains: Floats, steps_taken: int) -> bool:
        """Returns whether a fixed window is short, or the others gain more than all lose by waiting."""
        streams = self._streams
        is_fixed = streams.is_fixed(seqs)
        if np.count_nonzero(is_fixed):
            steps_left = streams.steps_left[seqs[is_fixed & (gains > 0)]]
            may_hold_others = steps_left > _MAX_STEPS - _STEPS_TOGETHER
            if len(steps_left) and (steps_taken == 0 or may_hold_others.any()):
                return True
            gains = np.where(is_fixed, 0, gains)
        seconds = self._policy.step_seconds(max(1, int(np.count_nonzero(gains))))
        return bool(sum(gains.tolist()) > self._cost_of_waiting(seqs, seconds))

    def _cost_of_waiting(self, seqs: Ints, seconds: float) -> float:
        """Returns the tokens that `seqs` lose together if their windows leave so much later."""
        streams = self._streams
        hidden = min(max(streams.hidden_until[seqs[0]] - self._clock(), 0.0), seconds)
        delay = seconds - hidden + _HIDDEN_TIME_SHARE * hidden
        return float(delay * sum(streams.tokens_per_second[seqs].tolist()))

    def _expand(self, model: DraftModelProposer, seqs: Ints, nodes: Ints) -> int:
        """Runs one step for `nodes`. Returns the number of steps, as `_expand_chains` does."""
        model.propose(self._trees, nodes)
        self._streams.steps_left[seqs] -= 1
        return 1

    def _expand_chains(self, model: ChainingProposer, waiting: Ints, nodes: Ints) -> int:
        """Runs a step for `nodes`, and a chain below each tree's best one. Returns the most steps."""
        streams = self._streams
        tips = nodes[np.diff(self._trees.seqs_of(nodes), prepend=-1) != 0]
        seqs = self._trees.seqs_of(tips)
        tip_nodes = self._trees.nodes[tips]
        room = np.minimum(self._trees.max_depths[seqs], model.max_depths(seqs)) - tip_nodes["depth"]
        max_steps = model.max_steps(seqs)
        seconds = self._policy.step_seconds(len(seqs))
        steps = chain_steps(
            tip_nodes,
            streams.window_costs[seqs],
            np.minimum(np.minimum(room, max_steps), streams.steps_left[seqs]),
            streams.is_fixed(seqs),
            self._policy.acceptance.value,
            np.array([self._cost_of_waiting(waiting, n * seconds) for n in _CHAIN_STEPS]),
        )
        model.propose_chains(self._trees, nodes, tips, steps)
        streams.steps_left[seqs] -= steps
        # One chain completes a window, unless a grammar stopped it or the window is a long fixed one.
        is_cut_short = (max_steps == 1) | (streams.fixed_sizes[seqs] > _STEPS_TOGETHER)
        streams.steps_left[seqs[~is_cut_short]] = 0
        return int(steps.max())

    def _send_windows(self, seqs: Ints, round_started: float) -> None:
        streams = self._streams
        guesses, expected_tokens, surpluses = self._windows_of(seqs)
        max_waits = self._policy.max_waits(seqs, expected_tokens)
        self._sender.send(seqs, guesses, max_waits, is_awaited=streams.max_waits[seqs] > 0)
        streams.status[seqs] = int(Status.VERIFYING)

        now = self._clock()
        self._expect_pass(seqs, guesses, now)
        if (drafted := streams.steps_left[seqs] < _MAX_STEPS).any():
            waited = now - round_started + self._policy.round_trip.value
            worth = surpluses - streams.tokens_per_second[seqs] * waited
            self._policy.worth_of_waiting.add(float(worth[drafted].mean()))

    def _windows_of(self, seqs: Ints) -> tuple[Ints, Floats, Floats]:
        trees = self._trees
        return shaping.windows_of(trees.nodes, trees.sizes, self._streams.window_costs, seqs)

    def _expect_pass(self, seqs: Ints, guesses: Ints, sent_at: float) -> None:
        """Notes that the verifier is about to verify `guesses`."""
        streams = self._streams
        mean_size = min(round(len(guesses) / len(seqs)), PRICED_GUESSES)
        streams.pass_ends[seqs] = sent_at + streams.step_seconds[seqs, mean_size]
        if self._ahead:
            self._ahead.begin(seqs, guesses, sent_at)

    def follow_verdicts(
        self, seqs: Ints, needs_window: Bools, pass_seconds: float, received: float
    ) -> None:
        """Gives the requests of one verifier their status after a pass."""
        streams = self._streams
        # One that no longer wants guesses gets a last, empty window, which ends its waits.
        takes_part = streams.wants_guesses[seqs] | (streams.max_waits[seqs] > 0)
        streams.status[seqs[needs_window]] = int(Status.NEEDS_WINDOW)
        streams.status[seqs[~takes_part]] = int(Status.UNASSISTED)
        streams.steps_left[seqs] = _MAX_STEPS
        streams.pass_ends[seqs] = 0
        streams.ahead_until[seqs] = 0
        # A window that was sent at this time would have begun the pass that follows theirs.
        sent_at = received - self._policy.round_trip.value
        streams.hidden_until[seqs] = sent_at + pass_seconds if self._take_turns(seqs) else 0

        # Requests that still have usable guesses are in that pass already.
        if len(under_way := seqs[takes_part & ~needs_window]):
            guesses, _, _ = self._windows_of(under_way)
            self._expect_pass(under_way, guesses, sent_at)

    def _take_turns(self, seqs: Ints) -> bool:
        """Returns whether their verifier has another group to verify while these are drafted."""
        streams = self._streams
        is_alongside = streams.uses_model & (streams.verifiers == streams.verifiers[seqs[0]])
        return (
            int(np.count_nonzero(is_alongside)) > len(seqs) and not streams.shares_hardware[seqs[0]]
        )

    def due(self) -> Ints:
        """Returns the requests to draft for now. Only a fixed window waits for the model's prefill."""
        due = self._streams.with_status(Status.NEEDS_WINDOW)
        if self._cache and len(fixed := due[self._streams.is_fixed(due)]):
            return _without(due, self._cache.reserve_for_prefill(fixed))
        return due

    def hold_seconds(self, due: Ints) -> float:
        """Returns how long to wait for a pass that is running on the same cores.

        Drafting beside it would slow both, and the streams would go on taking turns where they could
        share each pass.
        """
        streams = self._streams
        competes = streams.shares_hardware[due] & streams.uses_model[due]
        if not (competes.any() and streams.max_waits[due].any()) or self._policy.is_far(due):
            return 0.0
        verifying = streams.with_status(Status.VERIFYING)
        in_pass = verifying[streams.shares_hardware[verifying] & (streams.max_waits[verifying] > 0)]
        if not len(in_pass):
            return 0.0
        latest = streams.pass_ends[in_pass].max() + _PASS_SLACK * streams.step_seconds[due[0], 0]
        return max(0.0, float(latest) - self._clock())


def _without(seqs: Ints, others: Ints) -> Ints:
    return np.setdiff1d(seqs, others, assume_unique=True) if len(others) else seqs
