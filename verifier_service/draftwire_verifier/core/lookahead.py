"""Prepares the next pass while the device runs this one, where this one's tokens cannot change it.

There are two such cases:

- A batch that waits for no window runs again, one position on. Only its token ids are missing.
- When two groups take turns, the other group's pass does not depend on this one at all.

Whenever a request comes, goes or prefills, the next pass is scheduled after this one as usual.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from draftwire_accept import Acceptance
from draftwire_engine.batch import Batch
from draftwire_verifier.core.inbox import Inbox
from draftwire_verifier.core.pacing import Pacer
from draftwire_verifier.core.scheduler import Plan, Scheduler

# Planning begins this long before the pass should end, or this share of it if that is longer. It
# begins as late as that so that it sees the newest windows and requests.
_LEAD_SECONDS = 1.2e-3
_LEAD_SHARE = 0.1


@dataclass(frozen=True)
class NextPass:
    plan: Plan
    batch: Batch
    # Its token ids are those that the running pass will choose.
    awaits_tokens: bool = False


class Lookahead:
    def __init__(
        self, scheduler: Scheduler, pacer: Pacer, inbox: Inbox, clock: Callable[[], float]
    ) -> None:
        self._scheduler = scheduler
        self._sequences = scheduler.sequences
        self._pacer = pacer
        self._inbox = inbox
        self._clock = clock

    def plan_after(self, running: Plan, started: float) -> NextPass | None:
        """Returns shortly before the `running` pass ends, with the next one if it can be known."""
        if not running.is_decoding_only or not self._scheduler.is_steady:
            return None
        seconds = float(self._scheduler.cost_model.pass_seconds(running.num_rows))
        if not self._take_windows_until(
            started + seconds - max(_LEAD_SECONDS, _LEAD_SHARE * seconds)
        ):
            return None
        if self._can_repeat(running):
            return self._repeat(running)
        group = self._pacer.next_turn(running.seqs, self._clock())
        plan = self._scheduler.schedule_ahead(group) if len(group) else None
        return NextPass(plan, self._scheduler.batch_for(plan)) if plan else None

    def complete(self, next_pass: NextPass, acceptance: Acceptance) -> Batch | None:
        """Returns the next pass's batch, or None if the last pass has ended one of its requests."""
        if not next_pass.awaits_tokens:
            return next_pass.batch
        token_ids = acceptance.token_ids[:, 0]
        is_ending = self._sequences.inputs.ends_with(next_pass.plan.seqs, token_ids)
        if (is_ending | (acceptance.num_tokens == 0)).any():
            return None
        next_pass.batch.token_ids[:] = token_ids
        return next_pass.batch

    def _take_windows_until(self, deadline: float) -> bool:
        """Applies windows as they come. Returns False as soon as any other command does."""
        while self._inbox.apply(windows_only=True):
            if (seconds := deadline - self._clock()) <= 0:
                return True
            self._inbox.wait(seconds)
        return False

    def _can_repeat(self, running: Plan) -> bool:
        sequences = self._sequences
        seqs = running.seqs
        if len(seqs) < len(self._scheduler.running) or len(running.guesses.token_ids):
            return False
        has_room = sequences.inputs.lengths[seqs] + 1 < sequences.max_lengths[seqs]
        if not has_room.all() or self._pacer.is_speculating(seqs).any():
            return False
        # Windows that came late may have guesses for the next pass, which a repeat would pass over.
        windows = sequences.windows
        if not len(windows):
            return True
        cost_model = self._scheduler.cost_model
        tokens_saved = _LEAD_SECONDS * len(seqs) * cost_model.tokens_per_second(len(seqs))
        return bool(windows.p_path()[windows.depths > 0].sum() < tokens_saved)

    def _repeat(self, running: Plan) -> NextPass | None:
        seqs = running.seqs
        if not self._scheduler.tables.grow(seqs, self._sequences.inputs.lengths[seqs] + 1).all():
            return None
        batch = self._scheduler.batch_for(running)
        batch = replace(batch, positions=batch.positions + 1, first_slots=batch.first_slots + 1)
        return NextPass(running, batch, awaits_tokens=True)
