"""Drafts on a GPU with no read-back between the model's steps."""

from __future__ import annotations

import numpy as np
import torch

from draftwire_accept import InputBatch
from draftwire_accept.gpu import GpuBackend, first_choices, read_rankings
from draftwire_accept.ragged import Ints, spread, starts_of
from draftwire_engine.devices import pinned_for
from draftwire_engine.runner import Runner
from draftwire_speculation.forest import MAX_NODES
from draftwire_speculation.guess_trees import MAX_BRANCHES, GuessTrees
from draftwire_speculation.jit import kernel
from draftwire_speculation.nodes import Nodes
from draftwire_speculation.proposers.draft_model import DraftModelProposer, Step


def model_proposer(runner: Runner, inputs: InputBatch) -> DraftModelProposer:
    """Returns a proposer that chains, if both attention and ranking run on a GPU's kernels."""
    if isinstance(runner.backend, GpuBackend) and runner.fast_paths.get("attention"):
        return ChainingProposer(runner, inputs, runner.backend)
    return DraftModelProposer(runner, inputs)


class ChainingProposer(DraftModelProposer):
    """A draft model that can follow its own first choices on the device.

    The shape of a chain is known before its tokens are. So the host lays out and launches all its
    steps while the device runs, and each step takes its tokens from the ranking of the one before.
    """

    def __init__(self, runner: Runner, inputs: InputBatch, backend: GpuBackend) -> None:
        super().__init__(runner, inputs)
        self._backend = backend

    def max_steps(self, seqs: Ints) -> Ints:
        """Returns the longest chains. A grammar needs each token on the host, for the next mask."""
        steps = np.full(len(seqs), MAX_NODES)
        if self._grammars:
            steps[[seq in self._grammars for seq in seqs.tolist()]] = 1
        return steps

    def propose_chains(self, trees: GuessTrees, nodes: Ints, tips: Ints, steps: Ints) -> None:
        """Does what `propose` does, and goes on down the first choices below `tips`.

        `tips` has one of `nodes` for each sequence, in their order. Each gets its number of `steps`,
        the first included, or only the first if the cache has no room for more.
        """
        first = self._lay_out_step(trees, nodes)
        if first is None:
            return
        has_step = np.isin(trees.seqs_of(tips), first.seqs)
        tips = tips[has_step]
        steps = steps[has_step]
        sizes = first.sizes + steps - 1
        has_room = self.tables.grow(first.seqs, self._inputs.lengths[first.seqs] + sizes)
        steps = np.where(has_room & (sizes <= MAX_NODES), steps, 1)

        # For each step, the rows of its ranking whose chains go on.
        continued: list[Ints] = [np.flatnonzero(np.isin(first.ranked, tips[steps > 1]))]
        continued += [np.flatnonzero(steps[steps > n] > n + 1) for n in range(1, steps.max())]
        rankings = read_rankings(self._launch_steps(trees, first, continued[:-1]))

        parents = first.ranked
        for (token_ids, logprobs), rows in zip(rankings, continued, strict=True):
            is_open = parents >= 0
            trees.add_candidates(parents[is_open], token_ids[is_open], logprobs[is_open])
            parents = _open_children(trees.nodes, parents[rows], token_ids[rows, 0])

    def _launch_steps(
        self, trees: GuessTrees, step: Step, continued: list[Ints]
    ) -> list[torch.Tensor]:
        """Launches `step` and one more for each of `continued`. Returns their rankings, unread."""
        logits, sampling, ranked_rows = self._run(step, self._masks(trees, step))
        rankings = [self._backend.rank_on_device(logits, sampling, ranked_rows, MAX_BRANCHES)]
        # The token ids of all guesses in the cache, which the penalties count.
        guesses = self._on_device(step.token_ids)
        for rows in continued:
            chosen = first_choices(rankings[-1], sampling.vocab_size)[self._on_device(rows)]
            step, sources = _next_step(step, rows)
            guesses = torch.cat((guesses, chosen))[self._on_device(sources)]
            logits, sampling, ranked_rows = self._run(step, {}, chosen)
            rankings.append(
                self._backend.rank_on_device(logits, sampling, ranked_rows, MAX_BRANCHES, guesses)
            )
        return rankings

    def _on_device(self, numbers: Ints) -> torch.Tensor:
        device = self.runner.model.device
        on_host = torch.from_numpy(numbers.astype(np.int32))
        return pinned_for(device, on_host).to(device, non_blocking=True)


def _next_step(step: Step, rows: Ints) -> tuple[Step, Ints]:
    """Lays out a step with one new guess below each of the ranked `rows`, at most one a sequence.

    The new guesses' token ids are left at 0. It also returns where each guess of the step comes from,
    as an index into the last step's guesses followed by the new ones.
    """
    old_owners = step.ranked_owners[rows]
    parents = step.ranked_offsets[rows]
    old_starts = starts_of(step.sizes)[old_owners]
    num_cached = step.sizes[old_owners]
    owners, offsets = spread(num_cached + 1)
    is_new = offsets == num_cached[owners]
    sources = np.where(is_new, len(step.token_ids) + owners, old_starts[owners] + offsets)
    # A root is no guess, and has an offset of -1.
    depths = np.zeros(len(rows), np.int64)
    depths[parents >= 0] = step.depths[(old_starts + parents)[parents >= 0]] + 1
    next_step = Step(
        seqs=step.seqs[old_owners],
        sizes=num_cached + 1,
        num_cached=num_cached,
        token_ids=np.append(step.token_ids, np.zeros_like(rows))[sources],
        parents=np.append(step.parents, parents)[sources],
        depths=np.append(step.depths, depths)[sources],
        ranked=np.full(len(rows), -1),
        ranked_owners=np.arange(len(rows)),
        ranked_offsets=num_cached,
    )
    return next_step, sources


@kernel
def _open_children(nodes: Nodes, parents: Ints, token_ids: Ints) -> Ints:
    """Returns each parent's child with that token, or -1 if there is none that anything can follow."""
    children = np.full(len(parents), -1)
    for row, parent in enumerate(parents):
        child = nodes[parent]["first_child"] if parent >= 0 else -1
        while child >= 0 and nodes[child]["token_id"] != token_ids[row]:
            child = nodes[child]["next_sibling"]
        if child >= 0 and not nodes[child]["ends"]:
            children[row] = child
    return children
