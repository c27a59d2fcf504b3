"""Drafting ahead: growing a tree below the likely outcomes of the pass that is verifying it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from draftwire_accept.ragged import Ints
from draftwire_draft.drafting import shaping
from draftwire_draft.drafting.model_cache import ModelCache
from draftwire_draft.drafting.policy import Policy
from draftwire_draft.drafting.proposers import Proposers
from draftwire_draft.drafting.sender import WindowSender
from draftwire_draft.drafting.streams import Streams
from draftwire_speculation.pricing import FEW_STREAMS

# A window that is drafted ahead leaves once the pass has less than this many draft steps to go.
_STEPS_OF_MARGIN = 1.7


class DraftAhead:
    """Uses the time while the verifier runs. `mode` is --draft-ahead."""

    def __init__(
        self,
        streams: Streams,
        proposers: Proposers,
        cache: ModelCache,
        policy: Policy,
        sender: WindowSender,
        mode: str,
        clock: Callable[[], float],
    ) -> None:
        self._streams = streams
        self._proposers = proposers
        self._trees = proposers.trees
        self._cache = cache
        self._policy = policy
        self._sender = sender
        self._mode = mode
        self._clock = clock

    def begin(self, seqs: Ints, guesses: Ints, sent_at: float) -> None:
        """Notes that a pass is verifying `guesses`, and sets until when to work ahead of it."""
        streams = self._streams
        if self._mode == "off" or (self._mode == "auto" and not self._should_pay(seqs)):
            return
        shaping.mark_in_pass(self._trees.nodes, self._trees.sizes, seqs, guesses)
        streams.has_sent_ahead[seqs] = False
        round_trip = self._policy.round_trip.value
        # It is free on the draft's own hardware, and on shared cores until the pass begins.
        pass_begins = sent_at + round_trip / 2
        verdicts_come = streams.pass_ends[seqs] + round_trip
        until = np.where(streams.shares_hardware[seqs], pass_begins, verdicts_come)
        streams.ahead_until[seqs] = np.inf if self._mode == "on" else until

    def _should_pay(self, seqs: Ints) -> bool:
        """A step ahead must not hold up other requests, whose verdicts may come at any moment."""
        streams = self._streams
        if len(streams.seq_of) > FEW_STREAMS:
            return False
        return len(seqs) >= int(np.count_nonzero(streams.uses_model)) or self._policy.is_far(seqs)

    def reserve_for_step(self) -> Ints:
        """Returns the requests for which one more step would end before their verdicts come."""
        streams = self._streams
        seqs: Ints = (streams.ahead_until > self._clock()).nonzero()[0]
        if not len(seqs):
            return seqs
        step_ends = self._clock() + self._policy.step_seconds(len(seqs))
        is_in_time = streams.ahead_until[seqs] > step_ends
        return self._cache.reserve_for_step(seqs[is_in_time & (streams.probe_rounds[seqs] == 0)])

    def step(self, seqs: Ints) -> None:
        """Expands the likeliest nodes of each tree, and sends the windows whose time has come."""
        started = self._clock()
        trees = self._trees
        model = self._cache.model
        seqs = self._cache.reserve(seqs)
        max_depths = np.minimum(trees.max_depths[seqs], model.max_depths(seqs))
        nodes = shaping.ahead_growth(trees.nodes, trees.sizes, seqs, max_depths)
        sizes_before = trees.sizes[seqs]
        if len(nodes):
            model.propose(trees, nodes)
            self._proposers.propose_from_text(seqs)
        self._streams.ahead_until[seqs[trees.sizes[seqs] == sizes_before]] = 0
        self._sender.unreported_seconds += self._clock() - started
        if len(seqs) and len(leaving := self._ready_to_send(seqs)):
            self._send(leaving)

    def _ready_to_send(self, seqs: Ints) -> Ints:
        streams = self._streams
        is_far = self._policy.is_far(seqs)
        # A window saves a wait only if all that share the pass have one, or if the trip is long.
        if not (len(streams.seq_of) == 1 or self._mode == "on" or is_far):
            return seqs[:0]
        margin = _STEPS_OF_MARGIN * self._policy.step_seconds(len(seqs))
        is_last_chance = self._clock() + margin > streams.pass_ends[seqs]
        has_stopped_growing = streams.ahead_until[seqs] == 0
        # Over a short trip, a second window would only get in the verdict's way.
        may_send = ~streams.has_sent_ahead[seqs] | is_far
        ready: Ints = seqs[may_send & (is_last_chance | has_stopped_growing)]
        return ready

    def _send(self, seqs: Ints) -> None:
        streams = self._streams
        trees = self._trees
        streams.has_sent_ahead[seqs] = True
        worth_of_waiting = self._policy.worth_of_waiting.value
        guesses = shaping.ahead_windows(
            trees.nodes, trees.sizes, streams.window_costs, seqs, worth_of_waiting
        )
        if not trees.nodes["offered"][guesses].all():
            self._sender.send(seqs, guesses, streams.max_waits[seqs], np.zeros(len(seqs), bool))
