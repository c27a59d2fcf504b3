"""The real engine and drafter on simulated clocks, so that policy is tested without timing.

Passes, draft steps, host work, the network and the engine's own waits all take simulated time.
"""

import heapq
import itertools
from dataclasses import dataclass, field, replace
from functools import partial

from draftwire.durations import to_duration
from draftwire_draft.drafting.drafter import Drafter
from draftwire_draft.drafting.loading import load_draft
from draftwire_draft.drafting.records import FIRST_WAIT_SECONDS, DraftRequest
from draftwire_engine.hybrid_tables import tables_for
from draftwire_serving import wire
from draftwire_speculation.proposer import ProposalContext
from draftwire_verifier.api.admission import admit
from draftwire_verifier.core.cost_model import CostModel
from draftwire_verifier.core.engine import Engine
from draftwire_verifier.core.scheduler import Scheduler
from draftwire_verifier.core.sequences import Sequences
from draftwire_verifier.loading import load_target
from tests.support.bench import start_message
from tests.support.passes import observe_passes
from tests.support.services import draft_config, verifier_config

NEVER = float("inf")


def cpu_pass(rows):
    """Flat while memory limits it, then linear."""
    return max(0.1 + 0.001 * rows, 0.02 * rows)


@dataclass
class Run:
    verdicts: list = field(default_factory=list)

    @property
    def output(self):
        return [token for verdict in self.verdicts for token in wire.committed_ids(verdict)]

    @property
    def done(self):
        return bool(self.verdicts and self.verdicts[-1].finish_reason)


class Mail:
    """Calls that are on their way to one service."""

    def __init__(self):
        self._calls = []
        self._order = itertools.count()

    def put(self, arrives, call):
        heapq.heappush(self._calls, (arrives, next(self._order), call))

    @property
    def next_arrival(self):
        return self._calls[0][0] if self._calls else NEVER

    def pop(self):
        return heapq.heappop(self._calls)[2]


class Simulation:
    """On shared hardware, whatever the drafter does during a pass makes that pass longer."""

    def __init__(
        self,
        target,
        draft,
        step_seconds=0.005,
        round_trip=0.0,
        pass_seconds=cpu_pass,
        rows_a_step=8,
        host_seconds=1e-4,
        shares_hardware=True,
        **settings,
    ):
        self.now = 0.0
        self.draft_rows = 0
        self.rows_by_pass = []
        self.failed = []
        self._drafter_now = 0.0
        self._drafter_wakes = NEVER
        self._step_seconds = lambda rows: step_seconds * max(1, rows / rows_a_step)
        self._pass_seconds = pass_seconds
        self._one_way = round_trip / 2
        self._host_seconds = host_seconds
        self._shares_hardware = shares_hardware
        self._to_engine = Mail()
        self._to_drafter = Mail()
        self._runs = {}
        self._request_ids = itertools.count(1)

        config = verifier_config(target, **settings)
        self.target = load_target(config, None)
        runner = self.target.runner
        observe_passes(runner, self._run_pass)
        self._costs = CostModel({rows: pass_seconds(rows) for rows in range(1, 257)})
        sequences = Sequences(128)
        tables = tables_for(runner.cache, sequences.inputs)
        scheduler = Scheduler(sequences, tables, self._costs, config.max_running or 64, 300)
        vocab_size = self.target.info.vocabulary_size
        self.engine = Engine(runner, scheduler, vocab_size, self._report, clock=lambda: self.now)

        config = draft_config(draft, **{"draft_ahead": "off" if draft else None} | settings)
        runner = load_draft(config).runner if draft else None
        if runner:
            runner.time_pass = lambda segments: self._step_seconds(_rows(segments))
            observe_passes(runner, self._run_draft_step)
        self.drafter = Drafter(config, runner, self._offer, lambda: self._drafter_now)
        if runner:
            self.drafter.model.chunk_rows = 8 * rows_a_step

    def submit(self, prompt, **options):
        info = self.target.info
        start = start_message(prompt, **options)
        size = options.get("max_draft_tokens")
        start.max_wait.CopyFrom(to_duration({None: FIRST_WAIT_SECONDS, 0: 0}.get(size, 20)))
        request = admit(next(self._request_ids), start, info, frozenset())
        request = replace(request, separate_hardware=not self._shares_hardware)
        run = self._runs[request.request_id] = Run()
        self.engine.add(request)
        if size != 0:
            draft_request = DraftRequest(
                request.request_id,
                request.token_ids,
                request.prompt_length,
                request.max_length,
                request.sampling_params,
                request.ending_ids,
                size,
                request.max_wait,
                ProposalContext(info.vocabulary_size, start.cache_salt),
                verifier=0,
                outlook=self._outlook(),
                round_trip=2 * self._one_way,
                shares_hardware=self._shares_hardware,
            )
            self._to_drafter.put(self.now, partial(self.drafter.add, draft_request))
        return run

    def run_until(self, condition):
        """Runs both services until `condition(runs)` holds, and returns the runs."""
        while not condition(list(self._runs.values())):
            self._deliver_to_engine(self.now)
            idle_seconds = self.engine.step()
            if idle_seconds != 0:
                self.engine.flush()
                if not condition(list(self._runs.values())):
                    self._idle_until(
                        NEVER if idle_seconds is None else self.now + idle_seconds + 1e-9
                    )
        return list(self._runs.values())

    def run(self, prompts, **options):
        """Returns the runs, and the simulated seconds that they took together."""
        began = self.now
        self._runs = {}
        for prompt in prompts:
            self.submit(prompt, **options)
        runs = self.run_until(lambda runs: all(run.done for run in runs))
        seconds = self.now - began
        self._run_drafter(lambda: self.now + 1)
        self.now = max(self.now, self._drafter_now)
        return runs, seconds

    def _outlook(self):
        running = sum(not run.done for run in self._runs.values())
        return self._costs.outlook(min(max(running, 1), self.engine.scheduler.max_running))

    def _report(self, output):
        if verdicts := output.verdicts:
            outlook = self._outlook()
            for row, request_id in enumerate(verdicts.request_ids):
                self._runs[request_id].verdicts.append(wire.verdict_message(verdicts, row, outlook))
            report = partial(self.drafter.report, verdicts, outlook)
            self._to_drafter.put(self.now + self._one_way, report)

    def _offer(self, output):
        self.failed += output.failed
        if output.windows:
            self._drafter_now += self._host_seconds
            offer = partial(self.engine.offer_windows, output.windows)
            self._to_engine.put(self._drafter_now + self._one_way, offer)

    def _run_pass(self, segments):
        self.rows_by_pass.append(_rows(segments))
        ends = self.now + self._pass_seconds(_rows(segments)) + self._host_seconds
        busy_seconds = self._run_drafter(lambda: ends)
        self._deliver_to_engine(ends + busy_seconds * self._shares_hardware)

    def _run_draft_step(self, segments):
        self.draft_rows += _rows(segments)
        self._drafter_now += self._step_seconds(_rows(segments)) + self._host_seconds

    def _idle_until(self, deadline):
        def wakes():
            return min(deadline, self._to_engine.next_arrival)

        self._run_drafter(wakes)
        assert wakes() < NEVER, "both services wait for each other"
        self._deliver_to_engine(max(self.now, wakes()))

    def _deliver_to_engine(self, until):
        while self._to_engine.next_arrival <= until:
            self.now = max(self.now, self._to_engine.next_arrival)
            self._to_engine.pop()()
        self.now = until

    def _run_drafter(self, until):
        """Runs the drafter's steps that begin before `until()`. Returns the seconds that they took."""
        busy_seconds = 0.0
        while True:
            wakes = min(self._drafter_wakes, self._to_drafter.next_arrival)
            begins = max(self._drafter_now, wakes)
            if begins >= until():
                return busy_seconds
            while self._to_drafter.next_arrival <= begins:
                self._drafter_now = self._to_drafter.next_arrival
                self._to_drafter.pop()()
            self._drafter_now = begins
            idle_seconds = self.drafter.step()
            busy_seconds += self._drafter_now - begins
            self._drafter_wakes = (
                NEVER if idle_seconds is None else self._drafter_now + idle_seconds * (1 + 1e-9)
            )


def _rows(segments):
    return sum(len(segment.token_ids) for segment in segments)
