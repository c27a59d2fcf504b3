"""The draft head's part in the engine's step."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch

from draftwire_accept.interface import Backend
from draftwire_accept.ragged import Bools, Floats, Ints
from draftwire_engine.heads.runners import HeadRunner
from draftwire_speculation.forest import Forest, Source
from draftwire_speculation.pricing import FEW_STREAMS
from draftwire_verifier.core.commit import Commit
from draftwire_verifier.core.head.candidates import Candidates
from draftwire_verifier.core.head.context import Backlog, CommittedRows
from draftwire_verifier.core.head.expanders import expander_for
from draftwire_verifier.core.head.growth import TreeGrower
from draftwire_verifier.core.head.policy import Estimate, HeadPolicy
from draftwire_verifier.core.scheduler import Plan, Scheduler
from draftwire_verifier.core.sequences import AUTOMATIC

logger = logging.getLogger(__name__)

# An automatic request's guess that is less likely than this is not offered to the scheduler.
_LEAST_PROBABILITY = 0.01

AnyForest = TypeVar("AnyForest", bound=Forest)


class HeadDrafter:
    """Turns each pass's hidden states into guesses for the next, in `Sequences.head_guesses`.

    For each pass the engine calls `will_draft` while it runs, `follow` once it is committed, and then
    `draft` if `has_work`. An error switches the head off, and the requests go on without it.
    """

    def __init__(
        self,
        runner: HeadRunner,
        scheduler: Scheduler,
        backend: Backend,
        vocab_size: int,
        max_rows: int,
        max_depth: int | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        sequences = scheduler.sequences
        scheduler.tables.lookahead = runner.checkpoint.lookahead
        self.runner = runner
        self.policy = HeadPolicy()
        self._scheduler = scheduler
        self._sequences = sequences
        self._clock = clock
        self._backlog = Backlog(runner, scheduler.tables)
        self._expander = expander_for(
            runner, scheduler.tables, sequences.inputs, backend, vocab_size
        )
        self._grower = TreeGrower(self._expander, sequences, max_depth, clock)
        self._max_requests = max(1, max_rows // self._expander.rows_each)
        self._has_failed = False

        # By seq: whether to draft after the running pass.
        self._is_chosen = np.zeros(sequences.inputs.capacity, bool)
        self._to_draft: CommittedRows | None = None
        # The trees that await their pass, and by seq the request that each was grown for.
        self._trees = Candidates.none()
        self._request_ids = np.full(sequences.inputs.capacity, -1)
        self._draft_seconds = Estimate(0.0, weight=0, memory=4)
        self._learn_seconds = Estimate(0.0, weight=0, memory=4)
        # The guesses a pass that the head gets right, whether or not the draft service makes them too.
        self._right_guesses = Estimate(0.0, weight=0, memory=50)

    def will_draft(self, plan: Plan) -> bool:
        """Chooses the requests to draft for after a pass, and returns whether there are any."""
        sizes = self._sequences.max_draft_tokens[plan.seqs]
        is_chosen = sizes > 0
        is_automatic = sizes == AUTOMATIC
        if is_automatic.any() and not self._has_failed:
            running = len(self._scheduler.running)
            pass_seconds = float(self._scheduler.cost_model.pass_seconds(running))
            if self.policy.should_draft(running, pass_seconds):
                is_chosen |= is_automatic
        self._is_chosen[plan.seqs] = is_chosen
        return bool(is_chosen.any()) and not self._has_failed

    def follow(self, plan: Plan, commit: Commit | None, hidden_states: torch.Tensor | None) -> None:
        """Takes a pass's results. The requests that it ended must still have their blocks."""
        if self._has_failed:
            return
        with self._switching_off_on_error():
            assert hidden_states is not None
            tables = self._scheduler.tables
            rows = CommittedRows.of(hidden_states, plan, commit, tables, self._sequences.inputs)
            if commit and len(self._trees):
                started = self._clock()
                self._learn(plan, commit)
                self._learn_seconds.add_seconds(self._clock() - started)
            if commit and (is_drafted := self._can_draft(plan, commit)).any():
                self._to_draft = rows.keep(is_drafted)
                if self._expander.caches_rows:
                    rows = rows.keep(~is_drafted)
            self._backlog.add(rows)

    @property
    def has_work(self) -> bool:
        return not self._has_failed and (self._to_draft is not None or self._backlog.is_full)

    def draft(self) -> None:
        """Brings the head's cache up to date, and grows a tree for each chosen request."""
        rows = self._to_draft
        self._to_draft = None
        with self._switching_off_on_error():
            self._backlog.write()
            if rows is None:
                return
            started = self._clock()
            if self.policy.is_resting:
                self._grower.calibration.doubt()
            outlook = self._scheduler.cost_model.outlook(len(self._scheduler.running))
            self._offer(self._grower.grow(rows, outlook))
            self._request_ids[rows.seqs] = self._sequences.request_ids[rows.seqs]
            self._draft_seconds.add_seconds(self._clock() - started)

    def _can_draft(self, plan: Plan, commit: Commit) -> Bools:
        """Returns which of a pass's requests are chosen, and have room for a guess."""
        can_draft: Bools = self._is_chosen[plan.seqs] & plan.do_sample
        if not can_draft.any():
            return can_draft
        can_draft[plan.do_sample] &= ~commit.has_ended
        can_draft &= self._grower.max_depths(plan.seqs) > 0
        # The head's pass is no larger than the target's may be, so the youngest requests go without.
        can_draft &= can_draft.cumsum() <= self._max_requests
        can_draft[can_draft] = self._expander.reserve(plan.seqs[can_draft], 0)
        return can_draft

    def _offer(self, trees: Candidates) -> None:
        is_fixed = self._sequences.max_draft_tokens[trees.tree_ids] != AUTOMATIC
        guesses = trees.as_forest((is_fixed | (trees.p_paths >= _LEAST_PROBABILITY)).nonzero()[0])
        self._sequences.head_guesses = _joined(self._sequences.head_guesses, guesses)
        self._trees = _joined(self._trees, trees)

    def _learn(self, plan: Plan, commit: Commit) -> None:
        """Judges the trees of the requests that a pass committed for, and then drops those trees."""
        sequences = self._sequences
        capacity = sequences.inputs.capacity
        # A request may have been cancelled since, and its seq given to another.
        has_tree = self._request_ids == sequences.request_ids
        was_drafted = has_tree[commit.seqs]
        self._request_ids[commit.seqs] = -1
        paths = np.zeros((capacity, commit.acceptance.token_ids.shape[1]), np.int64)
        paths[commit.seqs] = commit.acceptance.token_ids
        lengths = np.zeros(capacity, np.int64)
        lengths[commit.seqs] = commit.num_tokens * was_drafted

        trees = self._trees
        is_right, first_was_right = self._grower.calibration.learn(trees, paths, lengths)
        self._grower.acceptance.add(first_was_right.astype(float))
        right_guesses = np.bincount(trees.tree_ids[is_right], minlength=capacity)[commit.seqs]
        is_measured = was_drafted & (sequences.max_draft_tokens[commit.seqs] == AUTOMATIC)
        if is_measured.any():
            self._right_guesses.add(
                np.minimum(right_guesses, commit.num_accepted)[is_measured] * 1.0
            )
            self._weigh(plan, commit, is_measured)

        has_tree[commit.seqs] = False
        has_tree &= sequences.status != 0
        self._trees = trees.keep(has_tree[trees.tree_ids])
        sequences.head_guesses = sequences.head_guesses.keep(
            has_tree[sequences.head_guesses.tree_ids]
        )

    def _weigh(self, plan: Plan, commit: Commit, is_measured: Bools) -> None:
        """Tells the policy what the head added and cost, and tells drafters through the cost model."""
        cost_model = self._scheduler.cost_model
        running = len(self._scheduler.running)
        gains = _count_heads(commit.accepted_sources, commit.num_accepted)[is_measured]
        head_rows = int(
            _count_heads(commit.verified_sources, commit.num_verified)[is_measured].sum()
        )
        with_rows, without = cost_model.pass_seconds(plan.num_rows - np.array([0, head_rows]))
        seconds = self._draft_seconds.mean + self._learn_seconds.mean + with_rows - without
        delay = seconds - min(self._draft_seconds.mean, self._wait_anyway(commit.seqs))
        # Every running request is delayed, and those that were drafted for must make up for it.
        cost = delay * cost_model.tokens_per_second(running) * running / len(gains)
        self.policy.observe(gains, cost, seconds, running)
        is_on = not self.policy.is_resting
        cost_model.head_tokens = self._right_guesses.mean * is_on
        cost_model.head_seconds = self._draft_seconds.mean * is_on

    def _wait_anyway(self, seqs: Ints) -> float:
        """Returns how long the device would have idled, waiting for a draft model on other hardware."""
        sequences = self._sequences
        waits = sequences.separate_hardware[seqs] & (sequences.max_waits[seqs] > 0)
        if len(self._scheduler.running) > FEW_STREAMS or not waits.all():
            return 0.0
        return float(sequences.response_seconds[seqs].min())

    @contextmanager
    def _switching_off_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            logger.exception("The draft head failed, so it is off until the verifier restarts.")
            self._has_failed = True
            self._sequences.head_guesses = Forest.empty()
            self._scheduler.cost_model.head_tokens = 0.0
            self._scheduler.cost_model.head_seconds = 0.0


def _count_heads(sources: Ints | None, counts: Ints) -> Floats:
    """Returns how many of each row's first `counts` sources are the head."""
    if sources is None:
        return np.zeros(len(counts))
    is_counted = np.arange(sources.shape[1]) < counts[:, None]
    totals: Floats = (is_counted & (sources == int(Source.HEAD))).sum(axis=1, dtype=float)
    return totals


def _joined(older: AnyForest, newer: AnyForest) -> AnyForest:
    """Returns the trees of both forests, which have no request in common."""
    if not len(older):
        return newer
    parents = np.where(newer.parents < 0, -1, newer.parents + len(older))
    older.extend(replace(newer, parents=parents))
    return older
