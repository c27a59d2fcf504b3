"""A scheduler with no model behind it."""

import itertools

import numpy as np

from draftwire_accept import SamplingParams
from draftwire_engine.block_tables import BlockTables
from draftwire_verifier.core.cost_model import CostModel
from draftwire_verifier.core.records import NewRequest, StepOutput
from draftwire_verifier.core.scheduler import Scheduler
from draftwire_verifier.core.sequences import Sequences, Status
from tests.support.bench import Tree, checked


def cpu_pass(rows):
    """Flat while memory limits it, then linear."""
    return max(0.1 + 0.001 * rows, 0.02 * rows)


def cpu_costs(**options):
    return CostModel({rows: cpu_pass(rows) for rows in range(1, 33)}, **options)


class Planner(Scheduler):
    """Requests are known by their `seq`."""

    def __init__(self, blocks=1000, max_running=64, max_rows=512, costs=None):
        sequences = Sequences(64)
        tables = BlockTables(blocks, sequences.inputs)
        super().__init__(sequences, tables, costs or cpu_costs(), max_running, max_rows)
        self._request_ids = itertools.count(1)

    def queue(self, length=4, **fields):
        request_id = next(self._request_ids)
        request = NewRequest(
            request_id, [request_id] * length, length, 10_000, SamplingParams(), **fields
        )
        seq = self.sequences.add(request, None, now=0)
        self.add(seq, "")
        return seq

    def decoding(self, length=4, window=None, **fields):
        """Adds a request whose prompt has been computed, up to its last token."""
        seq = self.queue(length, **fields)
        assert self.tables.open(seq)
        self.running = np.append(self.running, self.queued.pop())
        self.tables.mark_computed(np.array([seq]), np.array([length - 1]))
        self.sequences.status[seq] = Status.AWAITING_WINDOW
        if window:
            self.offer(seq, window)
        return seq

    def offer(self, seq, tree, position=None, now=0):
        length = int(self.sequences.inputs.lengths[seq])
        window = tree.at(length if position is None else position)
        request_id = int(self.sequences.request_ids[seq])
        self.sequences.offer_windows(checked(window, request_id, length), now)

    def commit(self, seq, token_ids, now=0):
        self.sequences.commit(
            np.array([seq]), np.array([token_ids]), np.array([len(token_ids)]), now
        )

    def window(self, seq):
        windows = self.sequences.windows
        return Tree(*windows.keep(windows.tree_ids == seq).pack(seq + 1).tree(seq))

    def wait_left(self, seq, now):
        return self.sequences.wait_left(np.array([seq]), now)[0]

    def plan(self, now=0):
        return self.schedule(self.ready(now), now, StepOutput())
