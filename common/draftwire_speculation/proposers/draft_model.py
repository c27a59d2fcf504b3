"""The draft model, batched over streams, with a cache of its own."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence

import torch

import draftwire_accept
from draftwire_draft.drafting.stream import Stream
from draftwire_engine.batch import Segment
from draftwire_engine.cache.blocks import BLOCK_SLOTS, BlockAllocator, blocks_for
from draftwire_engine.runner import Runner
from draftwire_speculation.guess_tree import Guess, as_tree
from draftwire_speculation.tree import MAX_NODES

CANDIDATES = 8
_TREE_HEADROOM = 2  # blocks
_PREFILL_STEPS = 8  # a prefill chunk holds up other streams for about this many steps


class DraftModel:
    """Only committed tokens stay in the cache. Accepted guesses are computed again with the next
    step, where a few more rows cost little, so the cache can never be stale.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.allocator = BlockAllocator(runner.cache.block_count)
        rows = min(32, runner.model.context_length, runner.cache.block_count * BLOCK_SLOTS)
        self.step_seconds = self._time(1)
        self.prefill_row_seconds = max(self._time(rows) - self.step_seconds, 1e-6) / rows
        self.chunk_rows = min(
            max(int(_PREFILL_STEPS * self.step_seconds / self.prefill_row_seconds), 32), 1024
        )

    def _time(self, rows: int) -> float:
        samples = []
        for _ in range(5):
            started = time.perf_counter()
            float(
                self.runner.forward(
                    [Segment(range(blocks_for(rows)), 0, [0] * rows, (), (rows - 1,))]
                )[0, 0]
            )
            samples.append(time.perf_counter() - started)
        return statistics.median(samples)

    def deepest(self, stream: Stream) -> int:
        """The depth of the last node whose children lie inside the model's context; negative if none."""
        return self.runner.model.context_length - len(stream.token_ids) - 1

    def reserve(self, stream: Stream, others: Sequence[Stream]) -> bool:
        """Makes room for the committed tokens. A stream without room goes without the model.

        A decoding stream takes blocks from those of `others` that rest or are still queued.
        """
        table, token_ids = stream.table, stream.token_ids
        for other in reversed(others) if stream.started else ():
            if self.allocator.reachable(table) >= len(token_ids) + _TREE_HEADROOM * BLOCK_SLOTS:
                break
            if not (other.started and other.uses_model):
                self.release(other)
        if not table.blocks:
            # One that has not started leaves more, or it would return at once after giving way.
            headroom = _TREE_HEADROOM if stream.started else 2 * _TREE_HEADROOM + 1
            return self.allocator.open(table, token_ids, headroom)
        if self.allocator.grow(table, len(token_ids)):
            return True
        self.release(stream)
        return False

    def release(self, stream: Stream) -> None:
        self.allocator.close(stream.table)
        stream.cached_guesses = []

    def forget_guesses(self, stream: Stream) -> None:
        self.allocator.shrink(stream.table, len(stream.token_ids))
        stream.cached_guesses = []

    def _known(self, token_ids: Sequence[int]) -> list[int]:
        """Any id will do for one that only the target has: a draft cannot change the output."""
        return [token if token < self.runner.model.vocab_size else 0 for token in token_ids]

    def prefill(self, stream: Stream, beside_target: bool) -> None:
        """One chunk. The last token is left for the step that needs its logits.

        Beside the target's prefill it takes few threads, since two full teams on the same cores
        spend their time slices waiting at barriers.
        """
        table, threads = stream.table, torch.get_num_threads()
        end = min(table.computed + self.chunk_rows, len(stream.token_ids) - 1)
        token_ids = self._known(stream.token_ids[table.computed : end])
        torch.set_num_threads(max(1, threads // 4) if beside_target else threads)
        try:
            self.runner.forward([Segment(table.blocks, table.computed, token_ids)])
        finally:
            torch.set_num_threads(threads)
        self.allocator.commit(table, stream.token_ids, end)

    def _segment(
        self, stream: Stream, guesses: Sequence[Guess]
    ) -> tuple[Segment, list[Guess]] | None:
        """Rows for the uncomputed tokens, `guesses` and their ancestors. Each is ranked, once."""
        table, root = stream.table, stream.tree.root
        ancestors = (node for guess in guesses for node in stream.tree.ancestry(guess))
        cached = set(stream.cached_guesses)
        new = [node for node in dict.fromkeys(ancestors) if node not in cached]
        nodes = stream.cached_guesses + new
        if len(nodes) > MAX_NODES or not self.allocator.grow(
            table, len(stream.token_ids) + len(nodes)
        ):
            return None
        trunk = stream.token_ids[table.computed :]
        rows = [(len(trunk) - 1, root), *enumerate(new, start=len(trunk))]
        wanted = {row: node for row, node in rows if row >= 0 and not node.expanded}
        if not wanted:
            return None
        token_ids = self._known([*trunk, *(node.path[-1] for node in new)])
        first_slot = table.computed + len(stream.cached_guesses)
        stream.cached_guesses = nodes
        return Segment(
            table.blocks, first_slot, token_ids, as_tree(nodes).parents, list(wanted)
        ), list(wanted.values())

    def step(self, growth: Mapping[Stream, Sequence[Guess]]) -> list[Stream]:
        """Expands the guesses of all streams in one pass, and returns the streams that had room."""
        steps = {
            stream: step for stream, own in growth.items() if (step := self._segment(stream, own))
        }
        if not steps:
            return []
        logits = self.runner.forward([segment for segment, _ in steps.values()])
        requests, nodes = [], []
        for stream, (_, guesses) in steps.items():
            self.allocator.commit(stream.table, stream.token_ids, len(stream.token_ids))
            tree, hints = as_tree(stream.cached_guesses), stream.tree.hints
            own = {
                stream.cached_guesses.index(guess) if guess.path else -1: guess for guess in guesses
            }
            masks = {
                n: mask
                for n, guess in own.items()
                if hints and (mask := hints.mask_after(guess.path))
            }
            requests.append(
                draftwire_accept.AcceptRequest(
                    stream.settings,
                    stream.token_ids,
                    stream.prompt_length,
                    tree.token_ids,
                    tree.parents,
                    masks,
                )
            )
            nodes.append(list(own))
        vocabulary = min(
            stream.vocabulary_size for stream in steps
        )  # they differ only in a rollout
        ranked = iter(self.runner.backend.rank(logits[:, :vocabulary], requests, nodes, CANDIDATES))
        for stream, (_, guesses) in steps.items():
            stream.tree.expand({guess: next(ranked) for guess in guesses})
        return list(steps)
