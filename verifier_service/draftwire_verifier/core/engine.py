"""The verifier's loop: schedule a pass, run it, and commit the tokens that the target chose."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

import numpy as np
import torch

from draftwire_accept import Acceptance, SamplingBatch
from draftwire_engine import devices
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache.blocks import NULL_BLOCK, BlockTable
from draftwire_engine.grammar import Grammar
from draftwire_engine.runner import PendingPass, Runner
from draftwire_engine.watchdog import StepWatchdog
from draftwire_speculation.windows import Windows
from draftwire_verifier.core.async_scheduling import AsyncScheduler, NextPass
from draftwire_verifier.core.commit import (
    Commit,
    commit_tokens,
    failures_of,
    keep_accepted_paths,
    verdicts_of,
)
from draftwire_verifier.core.head.drafter import HeadDrafter
from draftwire_verifier.core.inbox import Inbox
from draftwire_verifier.core.pacing import Pacer
from draftwire_verifier.core.records import Failure, FailureCause, NewRequest, StepOutput
from draftwire_verifier.core.scheduler import Plan, Scheduler
from draftwire_verifier.core.sequences import AUTOMATIC, Status

logger = logging.getLogger(__name__)


@dataclass
class _LaunchedPass:
    plan: Plan
    pending: PendingPass
    started: float
    host_seconds: float  # of scheduling before the launch, while the device was idle
    hidden_states: torch.Tensor | None = None  # for the head, once the result has been read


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
        head: HeadDrafter | None = None,
    ) -> None:
        self.runner = runner
        self.head = head
        self.scheduler = scheduler
        self.sequences = scheduler.sequences
        self.pacer = Pacer(scheduler)
        self.watchdog = watchdog or StepWatchdog()
        self._vocab_size = vocab_size
        self._publish = publish
        self._clock = clock
        self._inbox = Inbox()
        self._async_scheduler = AsyncScheduler(scheduler, self.pacer, self._inbox, clock)
        self._launched_ahead: _LaunchedPass | None = None
        self._output = StepOutput()
        self._must_publish = False
        # The cost model's update for the last pass, until `flush` makes it.
        self._pending_cost_update: Callable[[], None] | None = None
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
        launched = self._launched_ahead or self._schedule_and_launch()
        if not isinstance(launched, _LaunchedPass):
            return launched
        self._launched_ahead = None

        # While the device runs, the host publishes the last step and prepares the next.
        self.flush()
        try:
            sampling = self._describe_sampling(launched.plan)
            next_pass = self._plan_ahead(launched)
            acceptance = self._accept(launched, sampling)
        except Exception:
            self._isolate_failure(launched.plan)
            return 0.0
        ended = self._clock()
        if next_pass and (batch := self._async_scheduler.complete(next_pass, acceptance)):
            self._launched_ahead = self._launch(next_pass.plan, batch, planned_at=ended)
        self._commit(launched, acceptance, ended)
        self._draft()
        return 0.0

    def _schedule_and_launch(self) -> _LaunchedPass | float | None:
        """Starts a pass, or returns how long to wait if none should start now."""
        self._inbox.apply()
        now = self._clock()
        decoding, wait_seconds = self.pacer.pace(now)
        if wait_seconds:
            return wait_seconds
        plan = self.scheduler.schedule(decoding, now, self._output)
        if plan is None:
            return self._seconds_to_first_timeout(now)
        return self._launch(plan, self.scheduler.batch_for(plan), planned_at=now)

    def _plan_ahead(self, launched: _LaunchedPass) -> NextPass | None:
        """Plans the next pass now, unless it is to verify what the head drafts after this one."""
        if self.head and self.head.will_draft(launched.plan):
            return None
        return self._async_scheduler.plan_after(launched.plan, launched.pending)

    def _accept(self, launched: _LaunchedPass, sampling: SamplingBatch | None) -> Acceptance | None:
        """Chooses the pass's tokens and walks each window, or returns None if it only prefilled."""
        output = launched.pending.result()
        launched.hidden_states = output.hidden_states
        logits = output.logits_for(self._vocab_size)
        plan = launched.plan
        logits, scored = self.scheduler.prompt_scorer.score(plan.seqs, plan.trunk_rows, logits)
        self._output.prompt_logprobs += scored
        if sampling:
            return self.runner.backend.accept_batch(logits, sampling)
        # Nothing is read back, so the host could queue a whole prompt ahead of any new request.
        devices.synchronize(self.runner.model.device)
        return None

    def _launch(self, plan: Plan, batch: Batch, planned_at: float) -> _LaunchedPass:
        """Starts a pass. If that fails, its result raises, as it does when the pass itself fails."""
        started = self._clock()
        try:
            pending = self.runner.launch(self.scheduler.tables.for_launch(plan.seqs, batch))
        except Exception as error:
            pending = PendingPass(partial(_raise, error))
        return _LaunchedPass(plan, pending, started, host_seconds=started - planned_at)

    def _describe_sampling(self, plan: Plan) -> SamplingBatch | None:
        """Returns how to choose the pass's tokens, or None if it is all unfinished prefill."""
        seqs = plan.seqs[plan.do_sample]
        if not len(seqs):
            return None
        guesses = replace(plan.guesses, sizes=plan.guesses.sizes[plan.do_sample])
        masks = self.sequences.masks(seqs, guesses, self._vocab_size)
        return self.sequences.inputs.describe(seqs, guesses, self._vocab_size, masks)

    def _commit(self, launched: _LaunchedPass, acceptance: Acceptance | None, ended: float) -> None:
        """Appends the tokens, reports them, and frees the requests that have ended."""
        self.pacer.last_pass_ended = ended
        plan = launched.plan
        tables = self.scheduler.tables
        self._count_prefill(plan)
        commit = commit_tokens(self.sequences, plan, acceptance, ended) if acceptance else None
        # The tokens come first, since a block's hash may cover the token after it.
        tables.mark_computed(plan.seqs, tables.num_computed[plan.seqs] + plan.trunk_rows)
        if commit:
            self._report(commit, launched.started, ended)
            keep_accepted_paths(self.runner, tables, commit)
        if self.head:
            self.head.follow(plan, commit, launched.hidden_states)
        if commit is None:
            return
        for seq in commit.seqs[commit.has_ended].tolist():
            self.scheduler.remove(seq)
        # Only the host time for which the device stood idle counts.
        idle_seconds = launched.host_seconds
        if not self._launched_ahead:
            idle_seconds += self._clock() - ended
        self._pending_cost_update = partial(
            self._learn, plan, commit, launched.started, ended, idle_seconds
        )

    def _count_prefill(self, plan: Plan) -> None:
        """Adds a pass's prefill to the next output, so that a long prompt shows its progress."""
        is_prefilling = self.sequences.have_status(plan.seqs, Status.PREFILLING)
        if is_prefilling.any():
            self._output.prefill_tokens += int(plan.trunk_rows[is_prefilling].sum())
            self._must_publish = True

    def _draft(self) -> None:
        """Runs the head. The verdicts leave first, so that draft services work at the same time."""
        if self.head and self.head.has_work:
            self.flush()
            self.head.draft()

    def _report(self, commit: Commit, started: float, ended: float) -> None:
        """Adds a commit to the next output."""
        # A window that was drafted during the pass decides whether its request now waits.
        self._inbox.apply(windows_only=True)
        self._output.verdicts = verdicts_of(commit, self.sequences, started, ended, self._clock())
        self._must_publish = True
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
        if self._must_publish or output.admitted or output.preempted or output.prompt_logprobs:
            self._output = StepOutput()
            self._must_publish = False
            output.cache_usage = self.scheduler.tables.usage
            output.cost_model = self.scheduler.cost_model
            self._publish(output)
        if self._pending_cost_update:
            self._pending_cost_update()
            self._pending_cost_update = None

    def _isolate_failure(self, plan: Plan) -> None:
        """Runs each request of a failed pass alone, so that only the one at fault is lost."""
        logger.exception("A pass of %d requests failed", len(plan.seqs))
        if len(plan.seqs) > 1:
            for index in range(len(plan.seqs)):
                for alone in self.scheduler.plans_to_retry(plan.only(index), self._output):
                    self._run_alone(alone)
            return
        (seq,) = plan.seqs.tolist()
        request_id = int(self.sequences.request_ids[seq])
        self.scheduler.remove(seq)
        self._check_device()
        self._output.failures.append(Failure(request_id, FailureCause.PASS_FAILED))
        self._must_publish = True

    def _run_alone(self, plan: Plan) -> None:
        self.watchdog.begin_step()
        launched = self._launch(plan, self.scheduler.batch_for(plan), self._clock())
        self.flush()
        try:
            acceptance = self._accept(launched, self._describe_sampling(plan))
        except Exception:
            self._isolate_failure(plan)
            return
        self._commit(launched, acceptance, self._clock())
        self._draft()

    def _check_device(self) -> None:
        """Raises if even one token fails. The requests then fail over, and not one after another."""
        allocator = self.scheduler.tables.allocator
        table = BlockTable()
        if allocator.grow(table, 1):
            batch = Batch.of([Segment(table.blocks, 0, [0], (), (0,))])
            self.runner.launch(replace(batch, window_tables=np.array([[NULL_BLOCK]]))).result()
            devices.synchronize(self.runner.model.device)
            allocator.close(table)

    def _seconds_to_first_timeout(self, now: float) -> float | None:
        running = self.scheduler.running
        return float(self.sequences.wait_left(running, now).min()) if len(running) else None

    def _add(self, request: NewRequest, grammar: Grammar | None, arrived: float) -> None:
        seq = self.sequences.add(request, grammar, arrived)
        self.scheduler.add(seq, request.cache_salt)
        self.scheduler.prompt_scorer.add(seq, request)

    def _cancel(self, request_ids: Sequence[int]) -> None:
        for request_id in request_ids:
            if (seq := self.sequences.seq_of.get(request_id)) is not None:
                self.scheduler.remove(seq)
                self._must_publish = True
