"""Prepares the next pass while the device runs this one, where this one's tokens cannot change it.

There are two such cases:

- A batch that waits for no window runs again, one position on. Only its token ids are missing.
- When two groups take turns, the other group's pass does not depend on this one at all.

While a request is being added, cancelled or prefilled, the next pass is scheduled after this one as usual.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from draftwire_accept import Acceptance
from draftwire_engine.batch import Batch
from draftwire_engine.runner import PendingPass
from draftwire_verifier.core.inbox import Inbox
from draftwire_verifier.core.pacing import Pacer
from draftwire_verifier.core.scheduler import Plan, Scheduler

# While it waits for the other group's windows, it looks this often whether the pass has ended.
_POLL_SECONDS = 4e-4
# About how long the device idles between two passes, if the second is not prepared ahead.
_GAP_SECONDS = 1e-3


@dataclass(frozen=True)
class NextPass:
    plan: Plan
    batch: Batch
    # Its token ids are those that the running pass will choose.
    awaits_tokens: bool = False


class AsyncScheduler:
    """Plans a pass in `plan_after`, and finishes it in `complete` once the last one's tokens are in."""

    def __init__(
        self, scheduler: Scheduler, pacer: Pacer, inbox: Inbox, clock: Callable[[], float]
    ) -> None:
        self._scheduler = scheduler
        self._sequences = scheduler.sequences
        self._pacer = pacer
        self._inbox = inbox
        self._clock = clock

    def plan_after(self, running: Plan, pending: PendingPass) -> NextPass | None:
        """Returns the pass that follows `running`, if that can be known before the device is done."""
        is_done = pending.is_done
        if is_done is None:
            return None
        if not (running.is_decoding_only and self._scheduler.is_steady and self._take_windows()):
            return None
        if len(running.seqs) == len(self._scheduler.running):
            return self._repeat(running) if self._can_repeat(running) else None
        if not self._pacer.is_speculating(self._scheduler.running).all():
            return None
        while not len(group := self._pacer.next_turn(running.seqs, self._clock())):
            if not (self._wait_for_command(is_done) and self._take_windows()):
                return None
        plan = self._scheduler.schedule_ahead(group)
        return NextPass(plan, self._scheduler.batch_for(plan)) if plan else None

    def complete(self, next_pass: NextPass, acceptance: Acceptance | None) -> Batch | None:
        """Returns the next pass's batch, or None if the requests have changed since it was planned."""
        if acceptance is None or self._inbox.has_control_command:
            return None
        if not next_pass.awaits_tokens:
            return next_pass.batch
        token_ids = acceptance.token_ids[:, 0]
        is_ending = self._sequences.inputs.ends_with(next_pass.plan.seqs, token_ids)
        if (is_ending | (acceptance.num_tokens == 0)).any():
            return None
        next_pass.batch.token_ids[:] = token_ids
        return next_pass.batch

    def _take_windows(self) -> bool:
        """Applies the windows that have come. Returns False if a request is to be added or removed."""
        self._inbox.apply(windows_only=True)
        return not self._inbox.has_control_command

    def _wait_for_command(self, is_done: Callable[[], bool]) -> bool:
        """Returns True when there is a command, or False if the pass ends first."""
        while not is_done():
            if self._inbox.wait(_POLL_SECONDS):
                return True
        return False

    def _can_repeat(self, running: Plan) -> bool:
        sequences = self._sequences
        seqs = running.seqs
        if len(running.guesses.token_ids):
            return False
        has_room = sequences.inputs.lengths[seqs] + 1 < sequences.max_lengths[seqs]
        if not has_room.all() or self._pacer.is_speculating(seqs).any():
            return False
        # Windows that came late may have guesses for the next pass, which a repeat would pass over.
        windows = sequences.windows
        if not len(windows):
            return True
        cost_model = self._scheduler.cost_model
        tokens_saved = _GAP_SECONDS * len(seqs) * cost_model.tokens_per_second(len(seqs))
        return bool(windows.p_path()[windows.depths > 0].sum() < tokens_saved)

    def _repeat(self, running: Plan) -> NextPass | None:
        seqs = running.seqs
        if not self._scheduler.tables.grow(seqs, self._sequences.inputs.lengths[seqs] + 1).all():
            return None
        batch = self._scheduler.batch_for(running)
        batch = replace(batch, positions=batch.positions + 1, first_slots=batch.first_slots + 1)
        return NextPass(running, batch, awaits_tokens=True)
