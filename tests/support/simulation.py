"""The real engine and drafter on a simulated clock, so that policy is tested without timing."""

from dataclasses import replace

from draftwire.durations import to_duration, to_seconds
from draftwire.v1.verifier_pb2 import VerifyStarted
from draftwire_draft.drafting.drafter import Drafter
from draftwire_draft.drafting.loading import load_draft
from draftwire_speculation.proposers.draft_model import DraftModel
from draftwire_speculation.tree import Tree
from draftwire_verifier.api.admission import admit
from draftwire_verifier.core.cost_model import PassCosts
from draftwire_verifier.core.engine import Engine
from draftwire_verifier.core.sequence import Hint
from tests.support.bench import Bench, Run, start_message
from tests.support.passes import observe_passes
from tests.support.services import draft_config


def pass_seconds(rows):
    """Flat while memory limits it, then linear."""
    return max(0.1 + 0.001 * rows, 0.02 * rows)


class Simulation:
    """The two services take turns, as they do on shared cores."""

    def __init__(self, target, draft, step_seconds=0.005, round_trip=0.0, **settings):
        self._round_trip, self._runs = round_trip, []
        self.now, self.draft_rows, self.step_seconds = 0.0, 0, step_seconds
        bench = Bench(target, **settings)
        self.target, runner = bench.target, bench.target.runner
        bench.scheduler.costs = PassCosts({rows: pass_seconds(rows) for rows in range(1, 65)})
        self._charge(runner, pass_seconds)
        self.engine = Engine(
            runner, bench.scheduler, self.target.info.vocabulary_size, lambda: self.now
        )

        config, model = draft_config(draft, **settings), None
        if draft:
            model = DraftModel(load_draft(config).runner)
            model.step_seconds, model.prefill_row_seconds, model.chunk_rows = (
                step_seconds,
                step_seconds / 8,
                64,
            )
            self._charge(model.runner, self._draft_seconds)
            config = replace(config, draft_ahead=settings.get("draft_ahead", "off"))
        self.drafter = Drafter(config, model, lambda: self.now)

    def _draft_seconds(self, rows):
        self.draft_rows += rows
        return self.step_seconds * max(1, rows / 8)

    def _charge(self, runner, seconds):
        def charged(segments):
            self.now += seconds(sum(len(segment.token_ids) for segment in segments))

        observe_passes(runner, charged)

    def submit(self, prompt, **options):
        start, run = start_message(prompt, **options), Run()
        plain = options.get("max_draft_tokens") == 0
        start.max_wait.CopyFrom(
            to_duration(0 if plain else self.drafter.first_wait(start, self.target.info))
        )

        def deliver(verdict):
            run.deliver(verdict)
            if stream and run.done:
                self.drafter.close(stream)
            elif stream:
                if verdict.needs_window and stream.max_wait:
                    self.now += self._round_trip
                self.drafter.report(stream, verdict)

        def send(offer):
            window = offer.window
            hint = Hint(
                window.position,
                Tree.from_window(window),
                to_seconds(window.max_wait),
                window.id,
                self.now,
            )
            self.engine.offer(run.request, hint)

        run.request = admit(start, self.target, deliver)
        self.engine.add(run.request)
        started = VerifyStarted(max_length=run.request.max_length, outlook=self.engine.outlook())
        stream = (
            None
            if plain
            else self.drafter.open(start, started, self.target.info, self._round_trip, send)
        )
        self._runs.append(run)
        return run

    def run_until(self, condition):
        while not condition(self._runs):
            while self.drafter.step() == 0:
                pass
            if not self.engine.step():
                self.now += 0.001
        return self._runs

    def run(self, prompts, **options):
        """Returns the runs, and the simulated seconds that they took together."""
        began, self._runs = self.now, []
        for prompt in prompts:
            self.submit(prompt, **options)
        return self.run_until(lambda runs: all(run.done for run in runs)), self.now - began
