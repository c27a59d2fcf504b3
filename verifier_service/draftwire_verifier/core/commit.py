"""Applies a pass's results to the requests and the cache, and reports them as verdicts."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from draftwire_accept import Acceptance
from draftwire_accept import Failure as RowFailure
from draftwire_accept.ragged import Bools, Floats, Ints, padded
from draftwire_engine.block_tables import BlockTables
from draftwire_engine.runner import Runner
from draftwire_speculation.windows import Verdicts
from draftwire_verifier.core.records import Failure, FailureCause
from draftwire_verifier.core.scheduler import Plan
from draftwire_verifier.core.sequences import Sequences, Status


@dataclass(frozen=True)
class Commit:
    """What a pass committed. Each array has an element for each request that it sampled for."""

    seqs: Ints
    acceptance: Acceptance
    positions: Ints  # the lengths before the pass
    previous_commits: Floats
    num_tokens: Ints  # fewer than `acceptance` has, if one of them ended the request
    num_accepted: Ints
    num_verified: Ints
    trimmed: Bools
    finish_reasons: Ints
    # As in `Verdicts`.
    verified_sources: Ints | None
    accepted_sources: Ints | None

    @property
    def has_failed(self) -> Bools:
        """A row behind a request's last token fails no one."""
        failed: Bools = (self.acceptance.failures != 0) & (self.finish_reasons == 0)
        return failed

    @cached_property
    def has_ended(self) -> Bools:
        ended: Bools = (self.finish_reasons | self.acceptance.failures) != 0
        return ended


def commit_tokens(sequences: Sequences, plan: Plan, acceptance: Acceptance, now: float) -> Commit:
    seqs = plan.seqs[plan.do_sample]
    positions = sequences.inputs.lengths[seqs]
    previous_commits = sequences.last_commits[seqs]
    num_verified = plan.guesses.sizes[plan.do_sample]
    trimmed = num_verified < sequences.window_sizes(seqs)
    num_tokens, reasons = sequences.commit(seqs, acceptance.token_ids, acceptance.num_tokens, now)
    verified_sources = accepted_sources = None
    if plan.guesses.sources is not None and num_verified.any():
        verified_sources = padded(plan.guesses.sources.astype(np.uint8), num_verified)
        # Past a request's accepted guesses, `nodes` may hold anything.
        nodes = acceptance.nodes.clip(0, verified_sources.shape[1] - 1)
        accepted_sources = verified_sources[np.arange(len(seqs))[:, None], nodes]
    return Commit(
        seqs=seqs,
        acceptance=acceptance,
        positions=positions,
        previous_commits=previous_commits,
        num_tokens=num_tokens,
        num_accepted=np.minimum(acceptance.num_accepted, num_tokens),
        num_verified=num_verified,
        trimmed=trimmed,
        finish_reasons=reasons,
        verified_sources=verified_sources,
        accepted_sources=accepted_sources,
    )


def keep_accepted_paths(runner: Runner, tables: BlockTables, commit: Commit) -> None:
    """Moves the accepted guesses' keys and values into consecutive slots, and marks them cached."""
    nodes = commit.acceptance.nodes
    tables.keep_paths(commit.seqs, nodes, commit.num_accepted)
    if not commit.num_accepted.any():
        return
    depths = np.arange(nodes.shape[1])
    rows, depths = ((depths < commit.num_accepted[:, None]) & (nodes != depths)).nonzero()
    if len(rows):
        roots = commit.positions[rows]
        moves = tables.moves(commit.seqs[rows], roots + nodes[rows, depths], roots + depths)
        runner.move_slots(*moves)
    tables.mark_computed(commit.seqs, commit.positions + commit.num_accepted)


def verdicts_of(
    commit: Commit, sequences: Sequences, pass_started: float, pass_ended: float, now: float
) -> Verdicts:
    """Reports a commit, with the windows as they stand now. A request with no token is left out."""
    seqs = commit.seqs
    acceptance = commit.acceptance
    logprobs = acceptance.logprobs
    late = sequences.window_was_late[seqs]
    sequences.window_was_late[seqs] = False
    verdicts = Verdicts(
        request_ids=sequences.request_ids[seqs].tolist(),
        positions=commit.positions,
        token_ids=acceptance.token_ids,
        num_tokens=commit.num_tokens,
        num_accepted=commit.num_accepted,
        num_verified=commit.num_verified,
        finish_reasons=commit.finish_reasons,
        needs_window=sequences.have_status(seqs, Status.AWAITING_WINDOW),
        late=late,
        trimmed=commit.trimmed,
        cached_tokens=sequences.cached_tokens[seqs],
        preemptions=sequences.preemptions[seqs],
        window_ids=sequences.window_ids[seqs],
        window_ages=now - sequences.window_arrivals[seqs],
        seconds_before_pass=pass_started - commit.previous_commits,
        pass_seconds=pass_ended - pass_started,
        logprobs=logprobs and logprobs.cut(acceptance.num_tokens, commit.num_tokens),
        verified_sources=commit.verified_sources,
        accepted_sources=commit.accepted_sources,
    )
    return verdicts if commit.num_tokens.all() else verdicts.take(commit.num_tokens.nonzero()[0])


def failures_of(commit: Commit, sequences: Sequences) -> list[Failure]:
    failed = commit.has_failed
    return [
        _failure(sequences, seq, RowFailure(code))
        for seq, code in zip(
            commit.seqs[failed].tolist(), commit.acceptance.failures[failed].tolist(), strict=True
        )
    ]


def _failure(sequences: Sequences, seq: int, row_failure: RowFailure) -> Failure:
    request_id = int(sequences.request_ids[seq])
    grammar = sequences.grammars.get(seq)
    if row_failure == RowFailure.NOT_FINITE:
        return Failure(request_id, FailureCause.LOGITS_NOT_FINITE)
    if grammar:
        # The mask that failed may have been a copy's, so it is computed again to get the error.
        grammar.mask()
        if grammar.error:
            return Failure(request_id, FailureCause.GRAMMAR_TOO_COMPLEX, grammar.error)
    if (rules := sequences.token_rules.get(seq)) and rules.bad_words:
        return Failure(request_id, FailureCause.ONLY_BAD_WORDS_ALLOWED)
    cause = FailureCause.GRAMMAR_ENDS_EARLY if grammar else FailureCause.NO_TOKEN_ALLOWED
    return Failure(request_id, cause)
