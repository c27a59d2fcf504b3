"""The verifier's loop: schedule a pass, run it, and commit the tokens that the target chose."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

from draftwire_accept import Acceptance, SamplingBatch
from draftwire_accept.ragged import Ints, PackedTrees
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache.blocks import BlockTable
from draftwire_engine.grammar import Grammar
from draftwire_engine.runner import PendingPass, Runner
from draftwire_engine.watchdog import StepWatchdog
from draftwire_speculation.windows import Windows
from draftwire_verifier.core.commit import (
    Commit,
    commit_tokens,
    failures_of,
    keep_accepted_paths,
    verdicts_of,
)
from draftwire_verifier.core.inbox import Inbox
from draftwire_verifier.core.lookahead import Lookahead
from draftwire_verifier.core.pacing import Pacer
from draftwire_verifier.core.records import Failure, FailureCause, NewRequest, StepOutput
from draftwire_verifier.core.scheduler import Plan, Scheduler
from draftwire_verifier.core.sequences import AUTOMATIC

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _LaunchedPass:
    plan: Plan
    pending: PendingPass
    started: float
    host_seconds: float  # that the device had to wait for it


def _raise(error: Exception) -> NoReturn:
    raise error


class Engine:
    """Schedules, verifies and commits tokens for all running requests.

    `add`, `offer_windows`, `stop_waiting`, `cancel` and `stop` may be called from any thread, and take
    effect in order, by the next step. All else belongs to the engine's thread, which also calls
    `publish` with each output.
    """

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        vocab_size: int,
        publish: Callable[[StepOutput], object],
        watchdog: StepWatchdog | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.sequences = scheduler.sequences
        self.pacer = Pacer(scheduler)
        self.watchdog = watchdog or StepWatchdog()
        self._vocab_size = vocab_size
        self._publish = publish
        self._clock = clock
        self._inbox = Inbox()
        self._lookahead = Lookahead(scheduler, self.pacer, self._inbox, clock)
        self._launched_ahead: _LaunchedPass | None = None
        self._output = StepOutput()
        self._has_news = False
        # The cost model's update for the last pass, until `flush` makes it.
        self._unlearned: Callable[[], None] | None = None
        self._stopped = False

    def add(self, request: NewRequest, grammar: Grammar | None = None) -> None:
        """Queues a request. `grammar` is its compiled grammar, in its state after any resumed output."""
        self._inbox.put(partial(self._add, request, grammar, self._clock()))

    def offer_windows(self, windows: Windows) -> None:
        self._inbox.put(
            partial(self.sequences.offer_windows, windows, self._clock()), is_window=True
        )

    def stop_waiting(self, request_id: int) -> None:
        """Says that no more windows will come for a request. Its last one still counts."""
        self._inbox.put(partial(self.sequences.stop_waiting, request_id))

    def cancel(self, request_ids: Sequence[int]) -> None:
        """Ends requests with no further output. One that has ended already is passed over."""
        self._inbox.put(partial(self._cancel, request_ids))

    def stop(self) -> None:
        self._inbox.put(partial(setattr, self, "_stopped", True))

    def run(self) -> None:
        while not self._stopped:
            self.watchdog.begin_step()
            idle_seconds = self.step()
            if idle_seconds != 0 and not self._stopped:
                self.flush()
                self.watchdog.go_idle()
                self._inbox.wait(idle_seconds)

    def step(self) -> float | None:
        """Runs one pass and returns 0, or returns how long to wait for a message; None is no limit."""
        launched = self._launched_ahead
        if launched is None:
            self._inbox.apply()
            now = self._clock()
            decoding, wait_seconds = self.pacer.pace(now)
            if wait_seconds:
                return wait_seconds
            plan = self.scheduler.schedule(decoding, now, self._output)
            if plan is None:
                return self._seconds_to_first_timeout(now)
            launched = self._launch(plan, self.scheduler.batch_for(plan), planned_at=now)
        self._finish(launched, launched.pending.is_done)
        return 0.0

    def _finish(self, launched: _LaunchedPass, is_done: Callable[[], bool] | None) -> None:
        """Accepts and commits a pass's tokens. With `is_done`, it prepares the next pass meanwhile."""
        self._launched_ahead = None
        self.flush()
        plan = launched.plan
        try:
            sampling = self._describe_sampling(plan)
            next_pass = self._lookahead.plan_after(plan, is_done) if is_done else None
            logits = launched.pending.result().logits_for(self._vocab_size)
            acceptance = self.runner.backend.accept_batch(logits, sampling) if sampling else None
        except Exception:
            logger.exception("A pass of %d requests failed", len(plan.seqs))
            self._isolate_failure(plan)
            return
        ended = self.pacer.last_pass_ended = self._clock()
        if next_pass and acceptance and (batch := self._lookahead.complete(next_pass, acceptance)):
            self._launched_ahead = self._launch(next_pass.plan, batch, planned_at=ended)
        self._commit(launched, acceptance, ended)

    def _launch(self, plan: Plan, batch: Batch, planned_at: float) -> _LaunchedPass:
        """Starts a pass. If that fails, its result raises, as it does when the pass itself fails."""
        started = self._clock()
        try:
            pending = self.runner.launch(batch)
        except Exception as error:
            pending = PendingPass(partial(_raise, error))
        return _LaunchedPass(plan, pending, started, host_seconds=started - planned_at)

    def _describe_sampling(self, plan: Plan) -> SamplingBatch | None:
        """Returns how to choose the pass's tokens, or None if it is all unfinished prefill."""
        seqs = plan.seqs[plan.samples]
        if not len(seqs):
            return None
        guesses = replace(plan.guesses, sizes=plan.guesses.sizes[plan.samples])
        masks = self._grammar_masks(seqs, guesses)
        return self.sequences.inputs.describe(seqs, guesses, self._vocab_size, masks)

    def _commit(self, launched: _LaunchedPass, acceptance: Acceptance | None, ended: float) -> None:
        plan = launched.plan
        tables = self.scheduler.tables
        tables.commit(plan.seqs, tables.num_computed[plan.seqs] + plan.trunk_rows)
        if acceptance is None:
            return
        commit = commit_tokens(self.sequences, plan, acceptance, ended)
        self._report(commit, launched.started, ended)
        keep_accepted_paths(self.runner, tables, commit)
        for seq in commit.seqs[commit.has_ended].tolist():
            self.scheduler.remove(seq)
        # Only the host time for which the device stood idle counts.
        idle_seconds = launched.host_seconds + (
            0 if self._launched_ahead else self._clock() - ended
        )
        self._unlearned = partial(self._learn, plan, commit, launched.started, ended, idle_seconds)

    def _report(self, commit: Commit, started: float, ended: float) -> None:
        """Adds a commit to the next output."""
        # A window that was drafted during the pass decides whether its request now waits.
        self._inbox.apply(windows_only=True)
        self._output.verdicts = verdicts_of(commit, self.sequences, started, ended, self._clock())
        self._has_news = True
        if commit.has_ended.any():
            self._output.failures += failures_of(commit, self.sequences)
        elif self._launched_ahead or self.sequences.wait_left(self.scheduler.running, ended).all():
            # Publishing now holds up no pass, and drafters may be waiting.
            self.flush()

    def _learn(
        self, plan: Plan, commit: Commit, started: float, ended: float, host_seconds: float
    ) -> None:
        """Updates the cost model with a pass."""
        cost_model = self.scheduler.cost_model
        if plan.is_decoding_only:
            cost_model.observe_pass(
                plan.num_rows, ended - started, commit.positions.sum() / len(commit.seqs)
            )
            cost_model.observe_host(len(plan.seqs), host_seconds)
        is_automatic = self.sequences.max_draft_tokens[commit.seqs] == AUTOMATIC
        is_round = is_automatic & (self.sequences.num_passes[commit.seqs] > 1)
        if is_round.any():
            running = max(len(self.scheduler.running), 1)
            seconds = ended - commit.previous_commits[is_round]
            cost_model.observe_rounds(running, commit.num_tokens[is_round], seconds)

    def flush(self) -> None:
        """Does what was put off until the device is busy or idle: publishing, and learning."""
        output = self._output
        if self._has_news or output.admitted or output.preempted:
            self._output = StepOutput()
            self._has_news = False
            output.cache_usage = self.scheduler.tables.usage
            output.cost_model = self.scheduler.cost_model
            self._publish(output)
        if self._unlearned:
            self._unlearned()
            self._unlearned = None

    def _grammar_masks(self, seqs: Ints, guesses: PackedTrees) -> dict[int, dict[int, bytes]]:
        grammars = self.sequences.grammars
        if not grammars:
            return {}
        return {
            index: grammars[seq].masks(*guesses.tree(index))
            for index, seq in enumerate(seqs.tolist())
            if seq in grammars
        }

    def _isolate_failure(self, plan: Plan) -> None:
        """Runs each request of a failed pass alone, so that only the one at fault is lost."""
        if len(plan.seqs) > 1:
            for index in range(len(plan.seqs)):
                self.watchdog.begin_step()
                alone = plan.only(index)
                launched = self._launch(alone, self.scheduler.batch_for(alone), self._clock())
                self._finish(launched, is_done=None)
            return
        (seq,) = plan.seqs.tolist()
        request_id = int(self.sequences.request_ids[seq])
        self.scheduler.remove(seq)
        self._check_device()
        self._output.failures.append(Failure(request_id, FailureCause.PASS_FAILED))
        self._has_news = True

    def _check_device(self) -> None:
        """Raises if even one token fails. The requests then fail over, and not one after another."""
        allocator = self.scheduler.tables.allocator
        table = BlockTable()
        if allocator.grow(table, 1):
            self.runner.time_pass([Segment(table.blocks, 0, [0], (), (0,))])
            allocator.close(table)

    def _seconds_to_first_timeout(self, now: float) -> float | None:
        running = self.scheduler.running
        return float(self.sequences.wait_left(running, now).min()) if len(running) else None

    def _add(self, request: NewRequest, grammar: Grammar | None, arrived: float) -> None:
        seq = self.sequences.add(request, grammar, arrived)
        self.scheduler.add(seq, request.cache_salt)

    def _cancel(self, request_ids: Sequence[int]) -> None:
        for request_id in request_ids:
            if (seq := self.sequences.seq_of.get(request_id)) is not None:
                self.scheduler.remove(seq)
                self._has_news = True
