"""Decides which requests are worth guessing for, and whether with the draft model."""

from __future__ import annotations

import logging
import math
from collections import deque

import numpy as np

from draftwire_accept.ragged import Bools, Floats, Ints
from draftwire_draft.drafting.streams import Status, Streams
from draftwire_speculation.pricing import PRICED_GUESSES, Outlook
from draftwire_speculation.proposers.draft_model import DraftModelProposer

logger = logging.getLogger(__name__)

SURE_GUESS = 0.85
"""A guess that is at least this likely is about as good as guesses get."""

_LONGEST_CHAIN = 8
# An unused model comes back only if it should gain this much, so that a close call does not flap.
_MARGIN_TO_RESUME = 1.03
# The share of the time that goes to finding out whether an unused model would pay again.
_PROBE_SHARE = 0.01
_PROBE_ROUNDS = 3
# A lookup that promises nothing is still waited for if that takes under this share of a pass.
_FREE_WAIT_SHARE = 0.04
_SLACK_SECONDS = 0.02
# A verifier is far if even the quickest of so many round trips takes this long, and this share of a
# pass. Anything less may be the two hosts' own work.
_RECENT_ROUND_TRIPS = 32
_LONG_TRIP_SECONDS = 0.01
_LONG_TRIP_SHARE = 0.25
# A step has a row for each token that the last pass committed, and then one for each node it expands.
_ROWS_A_STREAM = 2


class Average:
    """A mean that starts from a guess, follows its first samples fast, and then forgets slowly."""

    def __init__(self, guess: float, guess_weight: float, memory: float) -> None:
        self.value = guess
        self._weight = guess_weight
        self._memory = memory

    def add(self, sample: float, count: int = 1) -> None:
        """Adds the mean of `count` samples. Large batches lengthen the memory, so none replaces it."""
        self._weight = min(self._weight + count, self._memory * math.sqrt(count))
        self.value += (sample - self.value) * min(1.0, count / self._weight)

    def add_seconds(self, sample: float, typical: float = 1e-3) -> None:
        """Adds a duration, but caps an outlier: one stall must not switch speculation off."""
        self.add(min(sample, 3 * self.value + typical) if self._weight else sample)

    @property
    def upper_bound(self) -> float:
        """For an average of zeros and ones, the most that the true share is likely to be."""
        return min(1.0, self.value + 2 * math.sqrt(self.value * (1 - self.value) / self._weight))


class Policy:
    """Weighs measured acceptance, step time and round trip against the verifier's prices."""

    def __init__(self, streams: Streams, model: DraftModelProposer | None) -> None:
        self.model_pays = True  # for the verifier that it was last weighed for
        self.acceptance = Average(0.75, guess_weight=4, memory=100)  # of the model's first choice
        self.round_trip = Average(0.0, guess_weight=0, memory=8)
        # A fresh window's surplus, less the tokens lost by waiting for it. See `shaping.ahead_windows`.
        self.worth_of_waiting = Average(0.0, guess_weight=0, memory=20)
        self._recent_round_trips: deque[float] = deque(maxlen=_RECENT_ROUND_TRIPS)
        self._unprofitable_verifiers: set[int] = set()
        self._streams = streams
        self._model = model
        self._row_seconds = model.row_seconds if model else 0.0
        self._lone_step = Average(model.step_seconds if model else 0.0, guess_weight=1, memory=12)
        self._each_further_stream = Average(
            _ROWS_A_STREAM * self._row_seconds, guess_weight=1, memory=24
        )
        self._probe_credit = 0.0
        # By seq, as in the last `Outlook` of its verifier.
        self._head_tokens = np.zeros(streams.inputs.capacity)
        self._head_seconds = np.zeros(streams.inputs.capacity)

    def step_seconds(self, num_streams: int) -> float:
        """Returns how long one step of the model takes for so many streams, host work included."""
        return self._lone_step.value + (num_streams - 1) * self._each_further_stream.value

    def observe_step(self, num_streams: int, seconds: float) -> None:
        if num_streams == 1:
            self._lone_step.add_seconds(seconds)
            return
        extra = max(0.0, seconds - self._lone_step.value) / (num_streams - 1)
        self._each_further_stream.add_seconds(extra, typical=self._lone_step.value / num_streams)

    def observe_round_trip(self, seconds: float) -> None:
        self.round_trip.add_seconds(seconds)
        self._recent_round_trips.append(seconds)

    def is_far(self, seqs: Ints) -> bool:
        """Returns whether the network to these requests' verifier is slow beside its passes."""
        one_pass = float(self._streams.step_seconds[seqs[0], 0])
        return min(self._recent_round_trips) >= max(_LONG_TRIP_SECONDS, _LONG_TRIP_SHARE * one_pass)

    def decide(self, seqs: Ints, outlook: Outlook) -> None:
        """Sets `wants_guesses`, `uses_model` and `model_waits` for requests of one verifier."""
        streams = self._streams
        self._head_tokens[seqs] = outlook.head_tokens
        self._head_seconds[seqs] = outlook.head_seconds
        is_fixed = streams.is_fixed(seqs)
        has_spare_rows = bool(outlook.window_costs[1] < SURE_GUESS)
        uses_model = np.zeros(len(seqs), bool)
        if self._model:
            can_use_model = streams.model_fits[seqs] & (self._model.max_depths(seqs) > 0)
            uses_model = can_use_model & is_fixed
            automatic = seqs[can_use_model & ~is_fixed]
            if has_spare_rows and len(automatic):
                uses_model[can_use_model & ~is_fixed] = self._choose(
                    self._model, automatic, outlook
                )
            streams.model_waits[seqs] = self._model_wait(outlook)
        streams.uses_model[seqs] = uses_model
        can_guess = uses_model | streams.reads_text[seqs]
        streams.wants_guesses[seqs] = is_fixed | (can_guess & has_spare_rows)

    def _choose(self, model: DraftModelProposer, seqs: Ints, outlook: Outlook) -> Bools | bool:
        """Returns which automatic requests use the model: all if it pays, and else any on trial."""
        if self._weigh_model(seqs, outlook):
            self._streams.probe_rounds[seqs] = 0
            return True
        return self._probe(model, seqs, outlook) > 0

    def _weigh_model(self, seqs: Ints, outlook: Outlook) -> bool:
        can_overlap = not self._streams.shares_hardware[seqs[0]]
        verifier = int(self._streams.verifiers[seqs[0]])
        paid = verifier not in self._unprofitable_verifiers
        to_beat = outlook.head_speedup * (1.0 if paid else _MARGIN_TO_RESUME)
        pays = self._best_speedup(outlook, can_overlap) > to_beat
        if pays != paid:
            self._unprofitable_verifiers ^= {verifier}
            logger.info(
                "%s: its first choice is right %.0f%% of the time, a draft step takes %.1f ms and a "
                "round trip %.1f ms, and a target pass takes %.1f ms.%s",
                "Using the draft model again" if pays else "Not using the draft model",
                100 * self.acceptance.value,
                1e3 * self.step_seconds(outlook.running_requests),
                1e3 * self.round_trip.value,
                1e3 * outlook.step_seconds[0],
                f" The verifier's head alone is {outlook.head_speedup:.1f} times as fast as plain decoding."
                if outlook.head_tokens
                else "",
            )
        self.model_pays = pays
        return pays

    def _best_speedup(self, outlook: Outlook, can_overlap: bool) -> float:
        """Returns what the best chain of guesses should gain over plain decoding.

        It hopes for the best of acceptance. Little is measured while the model is unused, so a run of
        hard tokens must not be enough to stop using it.
        """
        running = outlook.running_requests
        pass_seconds = outlook.step_seconds[: _LONGEST_CHAIN + 1].tolist()
        plain = pass_seconds[0]
        # What a pass costs before its first row, which two groups that take turns pay twice.
        fixed = max(0.0, 2 * plain - pass_seconds[1])
        whole_step = self.step_seconds(running)
        half_step = self.step_seconds(-(-running // 2))
        acceptance = self.acceptance.upper_bound
        tokens = 1.0
        best = 0.0
        for length in range(1, _LONGEST_CHAIN + 1):
            tokens += acceptance**length
            seconds = length * whole_step + self.round_trip.value + pass_seconds[length]
            if can_overlap and running > 1:
                half_pass = (pass_seconds[length] + fixed) / 2
                drafting = length * half_step
                one_turn = half_pass + drafting + self.round_trip.value
                seconds = min(seconds, max(2 * half_pass, 2 * drafting, one_turn))
            best = max(best, tokens * plain / seconds)
        return best

    def _probe(self, model: DraftModelProposer, seqs: Ints, outlook: Outlook) -> Ints:
        """Tries the unused model on a request now and then. Returns the trial rounds that each has left."""
        streams = self._streams
        uncomputed = model.tables.num_uncomputed(seqs)
        # A round does not count while the model is still catching up.
        rounds = np.maximum(streams.probe_rounds[seqs] - (uncomputed <= PRICED_GUESSES), 0)
        has_started = ~streams.have_status(seqs, Status.STARTING)
        if has_started.any() and not rounds.any():
            share = len(seqs) / outlook.running_requests
            self._probe_credit += _PROBE_SHARE * share * outlook.step_seconds[0]
            cheapest = np.where(has_started, uncomputed, np.inf).argmin()
            trial = _PROBE_ROUNDS * (self.step_seconds(1) + self.round_trip.value)
            if self._probe_credit >= uncomputed[cheapest] * self._row_seconds + trial:
                self._probe_credit = 0.0
                # The first round only asks the verifier to wait.
                rounds[cheapest] = 1 + _PROBE_ROUNDS
        streams.probe_rounds[seqs] = rounds
        return rounds

    def _model_wait(self, outlook: Outlook) -> float:
        """Returns a generous max_wait: a window may follow another group's pass, and it ends the wait.

        It is a power of two, so that it seldom changes and has to be sent again.
        """
        drafting = 2 * _LONGEST_CHAIN * self.step_seconds(outlook.running_requests)
        wait = drafting + 2 * (self.round_trip.value + outlook.step_seconds[0]) + _SLACK_SECONDS
        return 2.0 ** math.ceil(math.log2(wait))

    def max_waits(self, seqs: Ints, expected_tokens: Floats) -> Floats:
        """Returns how long the verifier should wait for each request's next window.

        Guesses from text alone are waited for if that costs little, or if the last ones promised more
        tokens than a round trip costs. The requests wait together or not at all: one that waited alone
        would miss a whole pass, whereas a late window still helps in the pass after.

        Beside a verifier's draft head, only what they promise beyond the head counts, and only the
        part of the round trip that outlasts the head's own drafting.
        """
        streams = self._streams
        round_trip = self.round_trip.value
        head_tokens = self._head_tokens[seqs]
        share_added = np.maximum(expected_tokens - head_tokens, 0) / (1 + head_tokens)
        promised = max(float(share_added.mean()), _FREE_WAIT_SHARE)
        waits_for_text = streams.wants_guesses[seqs] & (
            round_trip - self._head_seconds[seqs] <= promised * streams.step_seconds[seqs, 0]
        )
        text_wait = 2.0 ** math.ceil(math.log2(2 * round_trip + _SLACK_SECONDS))
        # A late guess measures acceptance just as well, but on shared cores it would slow the pass.
        is_unawaited_probe = (streams.probe_rounds[seqs] > 0) & ~streams.shares_hardware[seqs]
        waits_for_model = streams.uses_model[seqs] & ~is_unawaited_probe
        waits = np.where(waits_for_model, streams.model_waits[seqs], waits_for_text * text_wait)
        return np.where(streams.is_fixed(seqs), streams.max_waits[seqs], waits)
