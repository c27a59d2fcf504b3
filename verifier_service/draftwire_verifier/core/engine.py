"""The verifier's loop: schedule, verify, commit. It runs on one thread and never awaits a socket."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace

import grpc

from draftwire.durations import to_duration
from draftwire.errors import InvalidFieldError, RequestError
from draftwire.v1.verifier_pb2 import Outlook, Progress, Timings, Verdict
from draftwire_accept import Failure, Outcome
from draftwire_engine.batch import Segment
from draftwire_engine.cache.blocks import BlockTable
from draftwire_engine.runner import Runner
from draftwire_engine.watchdog import StepWatchdog
from draftwire_verifier.core.scheduler import ScheduledSequence, Scheduler
from draftwire_verifier.core.sequence import Hint, Paused, Request
from draftwire_verifier.core.verify import logprobs_of, verify

logger = logging.getLogger(__name__)

MAX_UNREAD = 512
_GATHER_SHARE = 0.03


def _error(request: Request, failure: Failure) -> RequestError:
    if failure == Failure.NOT_FINITE:
        return RequestError(grpc.StatusCode.INTERNAL, "the target's logits are NaN or infinite")
    if not request.grammar:
        return InvalidFieldError(
            "stopping.stop_token_ids", "together with min_tokens, they leave no token to choose"
        )
    request.grammar.mask()  # the row that failed may have been a copy's
    if request.grammar.error:
        return InvalidFieldError(
            "structure", f"the grammar is too complex: {request.grammar.error}"
        )
    return InvalidFieldError("stopping.min_tokens", "the grammar ends sooner")


class Engine:
    """`run` and `step` are for its own thread, and the other methods for any."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        vocabulary_size: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.runner, self.scheduler, self.watchdog = runner, scheduler, StepWatchdog()
        self._vocabulary_size, self._clock = vocabulary_size, clock
        self._mail = threading.Condition()
        self._added: list[Request] = []
        self._cancelled: list[Request] = []
        self._hints: dict[Request, Hint] = {}
        self._stopped = False

    def add(self, request: Request) -> None:
        request.last_commit = self._clock()
        with self._mail:
            self._added.append(request)
            self._mail.notify()

    def offer(self, request: Request, hint: Hint) -> None:
        with self._mail:
            if hint.max_wait is None and request in self._hints:
                hint = replace(hint, max_wait=self._hints[request].max_wait)
            self._hints[request] = hint
            self._mail.notify()

    def cancel(self, request: Request) -> None:
        with self._mail:
            self._cancelled.append(request)
            self._mail.notify()

    def stop(self) -> None:
        with self._mail:
            self._stopped = True
            self._mail.notify()

    def waiting(self) -> int:
        return len(self.scheduler.queued) + len(self._added)

    def outlook(self, joining: int = 0) -> Outlook:
        scheduler = self.scheduler
        requests = len(scheduler.running) + len(self._added) + joining
        return scheduler.costs.outlook(min(max(requests, 1), scheduler.max_running))

    def progress(self) -> Progress:
        return Progress(steps=self.watchdog.steps, step_age=to_duration(self.watchdog.step_age))

    def run(self) -> None:
        while not self._stopped:
            self.watchdog.begin_step()
            if self.step():
                self._await_stragglers()
            else:
                self.watchdog.go_idle()
                self._sleep()

    def step(self) -> bool:
        """Runs one pass, if any request can use one."""
        self._read_mail()
        plan = self.scheduler.schedule(self._clock())
        if plan:
            self._run_pass(plan)
        return bool(plan)

    def _read_mail(self) -> None:
        with self._mail:
            added, self._added = self._added, []
            cancelled, self._cancelled = self._cancelled, []
        self.scheduler.queued += added
        for request in cancelled:
            self.scheduler.remove(request)
        self._read_hints()

    def _read_hints(self) -> None:
        with self._mail:
            hints, self._hints = self._hints, {}
        for request, hint in hints.items():
            request.offer(hint)

    def _await_stragglers(self) -> None:
        stragglers, seconds = self.scheduler.stragglers(self._clock())
        with self._mail:
            self._mail.wait_for(lambda: all(own in self._hints for own in stragglers), seconds)

    def _sleep(self) -> None:
        """Sleeps while every request waits for a window.

        Windows that were drafted together arrive a moment apart, so the first is followed by a
        short pause. Without it the streams would take turns, each paying for a whole pass.
        """
        running, now = self.scheduler.running, self._clock()
        timeout = min((request.wait_left(now) for request in running), default=None)
        with self._mail:
            self._mail.wait_for(
                lambda: self._added or self._cancelled or self._hints or self._stopped, timeout
            )
            if self._hints and not self._added:
                pause = _GATHER_SHARE * self.scheduler.costs.seconds(len(running))
                self._mail.wait_for(lambda: len(self._hints) >= len(running), pause)

    def _run_pass(self, plan: list[ScheduledSequence]) -> None:
        started = self._clock()
        try:
            outcomes = verify(self.runner, plan, self._vocabulary_size)
        except Exception:
            logger.exception("A pass of %d requests failed", len(plan))
            if len(plan) == 1:
                self.scheduler.remove(plan[0].request)
                self._check_model()
                error = RequestError(grpc.StatusCode.INTERNAL, "the target's pass failed")
                self._fail(plan[0].request, error)
                return
            for work in plan:  # alone, so that only the request at fault is lost
                self.watchdog.begin_step()
                self._run_pass([work])
            return

        now = self._clock()
        if all(work.trunk_rows == 1 for work in plan):
            self.scheduler.costs.observe_pass(
                sum(1 + len(work.tree) for work in plan), now - started
            )
        verdicts = []
        for work, outcome in zip(plan, outcomes, strict=True):
            request = work.request
            if outcome is None:
                computed = request.table.computed + work.trunk_rows
                self.scheduler.allocator.commit(request.table, request.token_ids, computed)
            else:
                verdicts.append(
                    (request, self._commit(work, outcome, started, now), outcome.failure)
                )

        self._read_hints()  # a window drafted during the pass decides whether the stream waits
        outlook = self.outlook()
        for request, verdict, failure in verdicts:
            self._report(request, verdict, failure, outlook)

    def _check_model(self) -> None:
        """Raises if even one token fails. Then the device is at fault, and the requests should fail
        over, not fail one after another.
        """
        table = BlockTable()
        if self.scheduler.allocator.grow(table, 1):
            float(self.runner.forward([Segment(table.blocks, 0, [0], (), (0,))])[0, 0])
            self.scheduler.allocator.close(table)

    def _commit(
        self, work: ScheduledSequence, outcome: Outcome, started: float, now: float
    ) -> Verdict:
        request, path, token_ids = work.request, outcome.path, outcome.token_ids
        position, previous_commit = len(request.token_ids), request.last_commit
        trimmed = len(work.tree) < len(request.window)
        count = request.commit(token_ids, now)
        accepted = min(len(path), count)

        self.runner.keep_path(request.table.blocks, position, path[:accepted])
        self.scheduler.allocator.commit(request.table, request.token_ids, position + accepted)
        self.scheduler.allocator.shrink(request.table, position + accepted)
        if request.node_limit is None and request.passes > 1:
            self.scheduler.costs.observe_round(
                len(self.scheduler.running), count, now - previous_commit
            )
        return Verdict(
            position=position,
            accepted_token_ids=token_ids[:accepted],
            correction_token_id=token_ids[accepted] if count > accepted else None,
            logprobs=logprobs_of(outcome)[:count],
            verified_nodes=len(work.tree),
            trimmed=trimmed,
            finish_reason=request.finish_reason,
            timings=Timings(
                before_pass=to_duration(started - previous_commit),
                forward_pass=to_duration(now - started),
            ),
            cached_tokens=request.cached_tokens or 0,
            preemptions=request.preemptions,
        )

    def _report(
        self, request: Request, verdict: Verdict, failure: Failure | None, outlook: Outlook
    ) -> None:
        verdict.late, request.late = request.late, False
        verdict.needs_window = request.waiting
        verdict.outlook.CopyFrom(outlook)
        if hint := request.newest_hint:
            verdict.window_id = hint.id
            verdict.timings.window_age.CopyFrom(to_duration(self._clock() - hint.arrived))
        if verdict.finish_reason:
            self.scheduler.remove(request)
        if verdict.accepted_token_ids or not failure:
            request.deliver(verdict)
        if failure and not verdict.finish_reason:  # a row behind the last token fails no one
            self._fail(request, _error(request, failure))
        elif request.passes - request.verdicts_written >= MAX_UNREAD and not verdict.finish_reason:
            self.scheduler.remove(request)
            request.waiting = False
            request.deliver(Paused())

    def _fail(self, request: Request, error: RequestError) -> None:
        self.scheduler.remove(request)
        request.deliver(error)
