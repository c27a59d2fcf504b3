"""The drafter's loop: read the verdicts, grow the trees of the requests that need it, and send windows."""

from __future__ import annotations

import logging
import queue
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from draftwire_accept.ragged import NO_INTS, Ints
from draftwire_draft.drafting.ahead import DraftAhead
from draftwire_draft.drafting.model_cache import ModelCache
from draftwire_draft.drafting.policy import Policy
from draftwire_draft.drafting.proposers import Proposers
from draftwire_draft.drafting.records import DraftOutput, DraftRequest
from draftwire_draft.drafting.rounds import Rounds
from draftwire_draft.drafting.sender import WindowSender
from draftwire_draft.drafting.streams import Status, Streams
from draftwire_engine.runner import Runner
from draftwire_engine.watchdog import StepWatchdog
from draftwire_serving.config import DraftConfig
from draftwire_speculation.pricing import Outlook
from draftwire_speculation.windows import Verdicts

logger = logging.getLogger(__name__)

# With new windows, the thread sleeps this long, so that the event loop gets the GIL and sends them.
_HANDOVER_SECONDS = 2e-4
# A hold is reckoned from a verifier's own figures, so it is looked at again this often.
_LONGEST_HOLD_SECONDS = 1.0


class Drafter:
    """Guesses for all requests of a draft service, in batches.

    `add`, `report`, `remove` and `stop` may be called from any thread, and take effect at the next
    step. All else belongs to the drafter's thread, which also calls `publish` with each output.
    """

    def __init__(
        self,
        config: DraftConfig,
        runner: Runner | None,
        publish: Callable[[DraftOutput], object],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.watchdog = StepWatchdog()
        self.runtime = runner.runtime_info() if runner else None
        self.streams = Streams(config.max_streams, config.max_draft_depth)
        self._proposers = Proposers(config, runner, self.streams)
        self.model = self._proposers.model
        self.policy = Policy(self.streams, self.model)
        self._sender = WindowSender(self.streams, self._proposers.trees, publish, clock)
        self._cache: ModelCache | None = None
        self._ahead: DraftAhead | None = None
        if self.model:
            self._cache = ModelCache(self.model, self._proposers, self.streams)
            mode = config.or_default("draft_ahead")
            self._ahead = DraftAhead(
                self.streams, self._proposers, self._cache, self.policy, self._sender, mode, clock
            )
        self._rounds = Rounds(
            self.streams,
            self._proposers,
            self._cache,
            self._ahead,
            self.policy,
            self._sender,
            clock,
        )
        self._publish = publish
        self._clock = clock
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._stopped = False

    @property
    def num_streams(self) -> int:
        return len(self.streams.seq_of)

    @property
    def model_pays(self) -> bool:
        return self.policy.model_pays

    def add(self, request: DraftRequest) -> None:
        self._inbox.put(partial(self._add, request))

    def report(self, verdicts: Verdicts, outlook: Outlook) -> None:
        """Passes on one verifier's verdicts. One with a finish reason removes its request."""
        self._inbox.put(partial(self._apply_verdicts, verdicts, outlook, self._clock()))

    def remove(self, request_id: int) -> None:
        """Forgets a request. One that is unknown is passed over."""
        self._inbox.put(partial(self._remove, request_id))

    def stop(self) -> None:
        self._inbox.put(partial(setattr, self, "_stopped", True))

    def run(self) -> None:
        while not self._stopped:
            self.watchdog.begin_step()
            idle_seconds = self.step()
            if idle_seconds != 0 and not self._stopped:
                self.watchdog.go_idle()
                self._read_inbox(idle_seconds)

    def step(self) -> float | None:
        """Does the most urgent job, and returns how long to wait for a message; None is no limit."""
        self._read_inbox()
        rounds = self._rounds
        cache = self._cache
        ahead = self._ahead
        newest_window_id = self._sender.newest_window_id
        if len(due := rounds.due()):
            if hold_seconds := rounds.hold_seconds(due):
                return min(hold_seconds, _LONGEST_HOLD_SECONDS)
            self._isolating_failures(rounds.draft, due)
        elif cache and len(behind := cache.reserve_for_prefill(self.streams.using_model())):
            self._isolating_failures(cache.prefill, behind)
        elif ahead and len(verifying := ahead.reserve_for_step()):
            self._isolating_failures(ahead.step, verifying)
        else:
            return None
        return 0.0 if self._sender.newest_window_id == newest_window_id else _HANDOVER_SECONDS

    def _isolating_failures(self, job: Callable[[Ints], None], seqs: Ints) -> None:
        """Runs a job. If it fails, each request runs alone, so that only the one at fault is lost."""
        try:
            job(seqs)
        except Exception:
            if len(seqs) == 1:
                self._fail(self.streams.request_ids[seqs].tolist())
                return
            logger.exception("A batch of %d streams failed, so each is drafted alone.", len(seqs))
            self._proposers.start_over(seqs)
            for alone in seqs[:, None]:
                self.watchdog.begin_step()
                self._isolating_failures(job, alone)

    def _fail(self, request_ids: list[int]) -> None:
        logger.exception(
            "Drafting failed for %d streams, which go on without it.", len(request_ids)
        )
        for request_id in request_ids:
            self._remove(request_id)
        self._publish(DraftOutput(failed=request_ids))

    def _read_inbox(self, wait_seconds: float | None = 0.0) -> None:
        """Applies all messages, after waiting for up to `wait_seconds` for the first."""
        if wait_seconds != 0:
            with suppress(queue.Empty):
                self._inbox.get(timeout=wait_seconds)()
        while not self._inbox.empty():
            self._inbox.get()()

    def _add(self, request: DraftRequest) -> None:
        try:
            seq = self.streams.add(request)
            self._proposers.add_sequence(seq, request)
            self._price_new_request(request)
        except Exception:
            self._fail([request.request_id])

    def _price_new_request(self, request: DraftRequest) -> None:
        streams = self.streams
        self.policy.observe_round_trip(request.round_trip)
        # The others that are starting have had no verdict to tell them of the new load.
        starting = streams.with_status(Status.STARTING)
        starting = starting[streams.verifiers[starting] == request.verifier]
        streams.set_prices(starting, request.outlook)
        self.policy.decide(starting, request.outlook)
        # This only corrects max_wait. Guesses would delay the first token.
        max_waits = self.policy.max_waits(starting, np.zeros(len(starting)))
        self._sender.send(starting, NO_INTS, max_waits, np.zeros(len(starting), bool))

    def _remove(self, request_id: int) -> None:
        if (seq := self.streams.seq_of.get(request_id)) is not None:
            self._proposers.remove_sequence(seq)
            self.streams.remove(seq)

    def _apply_verdicts(self, verdicts: Verdicts, outlook: Outlook, received: float) -> None:
        seq_of = self.streams.seq_of
        seqs = np.array([seq_of.get(request_id, -1) for request_id in verdicts.request_ids])
        is_known = seqs >= 0
        has_finished = verdicts.finish_reasons != 0
        if len(rows := (is_known & has_finished).nonzero()[0]):
            self._finish(seqs[rows], verdicts.token_ids[rows], verdicts.num_tokens[rows])
        rows = (is_known & ~has_finished).nonzero()[0]
        if not len(rows):
            return
        seqs = seqs[rows]
        try:
            if (round_trip := self._sender.round_trip(verdicts, received)) is not None:
                self.policy.observe_round_trip(round_trip)
            self._commit(seqs, verdicts.token_ids[rows], verdicts.num_tokens[rows])
            self.streams.status[seqs] = int(Status.VERIFYING)
            self.streams.set_prices(seqs, outlook)
            self.policy.decide(seqs, outlook)
            self._rounds.follow_verdicts(
                seqs, verdicts.needs_window[rows], verdicts.pass_seconds, received
            )
        except Exception:
            self._fail([verdicts.request_ids[row] for row in rows])

    def _finish(self, seqs: Ints, token_ids: Ints, counts: Ints) -> None:
        """Removes requests after their last tokens, so that a proposer can keep their whole reply."""
        self.streams.inputs.append(seqs, token_ids, counts)
        for request_id in self.streams.request_ids[seqs].tolist():
            self._remove(request_id)

    def _commit(self, seqs: Ints, token_ids: Ints, counts: Ints) -> None:
        """Appends the target's tokens, and moves the trees' roots past them."""
        trees = self._proposers.trees
        self.streams.inputs.append(seqs, token_ids, counts)
        trees.max_depths[seqs] = self.streams.max_depths(seqs)
        num_ranked, num_first_right = trees.advance(seqs, token_ids, counts)
        if num_ranked:
            self.policy.acceptance.add(num_first_right / num_ranked, num_ranked)
