"""Decides which rows run in the next pass. It holds no tensors and reads no clock."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from draftwire_engine.batch import Segment
from draftwire_engine.cache.blocks import BlockAllocator
from draftwire_speculation.tree import Tree, worthwhile
from draftwire_verifier.core.cost_model import PassCosts
from draftwire_verifier.core.sequence import Request

_LONGEST_PASS = 2.0  # seconds, which is how long a new or cancelled request can wait
_PREFILL_STALL = (
    4.0  # beside running streams, a pass with prefill takes at most this many of theirs
)
_MIN_PREFILL_ROWS = 16
_PROMPT_SHARE = 0.15  # of a pass


@dataclass
class ScheduledSequence:
    """One request's rows in a pass: committed tokens, then guesses."""

    request: Request
    trunk_rows: int
    tree: Tree = field(default_factory=Tree)

    @property
    def chooses(self) -> bool:
        """Whether the rows reach the last committed token, and so yield tokens."""
        return self.trunk_rows == self.request.uncomputed

    def segment(self) -> Segment:
        table, rows = self.request.table, self.trunk_rows
        trunk = self.request.token_ids[table.computed : table.computed + rows]
        kept = range(rows - 1, rows + len(self.tree)) if self.chooses else ()
        return Segment(
            table.blocks, table.computed, [*trunk, *self.tree.token_ids], self.tree.parents, kept
        )


class Scheduler:
    def __init__(
        self, allocator: BlockAllocator, costs: PassCosts, max_running: int, max_rows: int
    ) -> None:
        self.allocator, self.costs = allocator, costs
        self.max_running, self._max_rows = max_running, max_rows
        self.queued: deque[Request] = deque()
        self.running: list[Request] = []  # the oldest first
        self.preemptions = 0

    def remove(self, request: Request) -> None:
        """Does nothing for a request that has already left."""
        for requests in (self.running, self.queued):
            if request in requests:
                requests.remove(request)
        self.allocator.close(request.table)

    def schedule(self, now: float) -> list[ScheduledSequence]:
        """Empty if every request is waiting for a window."""
        self._make_room_to_decode(now)
        self._admit(now)
        plan = [
            ScheduledSequence(r, 1)
            for r in self.running
            if r.uncomputed == 1 and not r.wait_left(now)
        ]
        plan += self._prefill(rows_taken=len(plan))
        self._add_guesses(plan)
        return plan

    def stragglers(self, now: float) -> tuple[list[Request], float]:
        """The waiting requests that the next pass should wait for, and for how long.

        One that misses a pass by a moment is ready for the following one, which those of this pass
        then miss. So streams would take turns for good, each at half speed. Only a request whose
        last window came promptly is waited for, and never for longer than it is worth to the rest.
        """
        if len(self.running) < 2:
            return [], 0.0
        one_pass = self.costs.seconds(len(self.running))
        prompt = [
            r
            for r in self.running
            if r.wait_left(now) and r.answer_seconds < _PROMPT_SHARE * one_pass
        ]
        return prompt, min(_PROMPT_SHARE, len(prompt) / len(self.running)) * one_pass

    def _make_room_to_decode(self, now: float) -> None:
        """The youngest request gives way. It resumes by prefilling its prompt and output again."""
        for request in list(self.running):
            if request.wait_left(now):
                continue
            slots = len(request.token_ids)
            while request.table.blocks and not self.allocator.grow(request.table, slots):
                youngest = self.running.pop()
                self.allocator.close(youngest.table)
                youngest.preemptions += 1
                self.preemptions += 1
                youngest.waiting = False
                self.queued.appendleft(youngest)

    def _admit(self, now: float) -> None:
        while self.queued and len(self.running) < self.max_running:
            request = self.queued[0]
            # A spare block for each running request, or it would be preempted again at once.
            if not self.allocator.open(
                request.table, request.token_ids, headroom=len(self.running)
            ):
                return
            if request.admitted_at is None:
                request.admitted_at = now
                request.cached_tokens = min(request.table.computed, request.prompt_length)
            self.running.append(self.queued.popleft())

    def _prefill(self, rows_taken: int) -> list[ScheduledSequence]:
        """Short prompts go first, but the oldest keeps half of the rows, so none starves."""
        prefilling = [request for request in self.running if request.uncomputed > 1]
        if not prefilling:
            return []
        seconds = _LONGEST_PASS
        if decoding := len(self.running) - len(prefilling):
            seconds = min(seconds, _PREFILL_STALL * self.costs.seconds(decoding))
        affordable = self.costs.rows_within(seconds, self._max_rows) - rows_taken
        budget = min(max(affordable, _MIN_PREFILL_ROWS), self._max_rows - rows_taken)

        rows = dict.fromkeys(prefilling, 0)
        rows[prefilling[0]] = min(prefilling[0].uncomputed, budget // 2)
        budget -= rows[prefilling[0]]
        for request in sorted(prefilling, key=lambda request: request.uncomputed):
            more = min(request.uncomputed - rows[request], budget)
            rows[request] += more
            budget -= more
        return [ScheduledSequence(request, count) for request, count in rows.items() if count]

    def _add_guesses(self, plan: list[ScheduledSequence]) -> None:
        """Spends the rows that are left on the likeliest nodes of all windows."""
        rows = sum(work.trunk_rows for work in plan)
        asked_for: list[tuple[float, int, int]] = []  # (-chance, node, index in the plan)
        weighed: list[tuple[float, int, int]] = []
        for index, work in enumerate(plan):
            request = work.request
            if work.chooses and request.window:
                automatic = request.node_limit is None and request.window.confidences
                (weighed if automatic else asked_for).extend(
                    (*n, index) for n in _ranked_nodes(request)
                )

        limit = self._max_rows
        if len(self.running) > 1:  # one request's huge window must not stall the others
            limit = max(rows, self.costs.rows_within(_LONGEST_PASS, limit))
        chosen = sorted(asked_for)[: limit - rows]
        rows += len(chosen)
        if weighed := sorted(weighed)[: limit - rows]:
            seconds = [self.costs.seconds(rows + count) for count in range(len(weighed) + 1)]
            price = len(self.running) * self.costs.tokens_per_second(len(self.running))
            chosen += weighed[: worthwhile([-chance for chance, _, _ in weighed], seconds, price)]

        nodes: dict[int, list[int]] = {}
        for _, node, index in chosen:
            nodes.setdefault(index, []).append(node)
        for index, own in nodes.items():
            request = plan[index].request
            trunk = len(request.token_ids)
            count = min(
                len(own), self.allocator.reachable(request.table) - trunk
            )  # evicts no request
            self.allocator.grow(request.table, trunk + count)
            plan[index].tree = request.window.subtree(own[:count])


def _ranked_nodes(request: Request) -> list[tuple[float, int]]:
    """(-chance, node) for the nodes that could become output. A parent sorts before its children."""
    room = request.max_length - len(request.token_ids) - 1  # the target adds a token of its own
    nodes = enumerate(zip(request.window.chances(), request.window.depths(), strict=True))
    return sorted((-chance, node) for node, (chance, depth) in nodes if depth < room)[
        : request.node_limit
    ]
