"""Joins the generations of all calls to the one engine."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from opentelemetry.metrics import Meter

from draftwire.durations import to_duration
from draftwire.errors import InvalidFieldError
from draftwire.v1.verifier_pb2 import GetModelInfoResponse, Progress, WindowBatch
from draftwire_speculation.pricing import Outlook
from draftwire_speculation.windows import Verdicts
from draftwire_verifier.api.generation import Carrier, Generation, error_for
from draftwire_verifier.api.metrics import VerifierMetrics
from draftwire_verifier.api.status import EngineLoad
from draftwire_verifier.api.window_checks import check_windows
from draftwire_verifier.core.records import StepOutput
from draftwire_verifier.process.client import EngineClient
from draftwire_verifier.process.messages import EngineReady

# Costs change slowly, so an outlook is used for this long unless the load changes.
_OUTLOOK_SECONDS = 0.1


class Dispatcher:
    """Passes windows to the engine, and hands its outputs to their generations.

    All that it knows of the engine comes from those outputs.
    """

    def __init__(self, engine: EngineClient, ready: EngineReady, meter: Meter) -> None:
        self.engine = engine
        self.info = GetModelInfoResponse.FromString(ready.model_info)
        self.info.ready_since.GetCurrentTime()
        self.tokenizer_files = ready.tokenizer_files
        self.banned_ids = ready.banned_ids
        self.metrics = VerifierMetrics(meter, self.load, dict(self.info.runtime.fast_paths))
        self._cost_model = ready.cost_model
        self._outlook = ready.cost_model.outlook(1)
        self._outlook_expires = 0.0
        self.cache_usage = 0.0
        self._generations: dict[int, Generation] = {}
        self._request_ids = itertools.count(1)

    def new_request_id(self) -> int:
        return next(self._request_ids)

    def register(self, request_id: int, generation: Generation) -> None:
        generation.is_queued = True
        self._generations[request_id] = generation

    def unregister(self, request_id: int) -> None:
        """From now on the request's outputs are dropped, even those that are already on their way."""
        self._generations.pop(request_id, None)

    def load(self) -> EngineLoad:
        """It may be called from a metrics exporter's thread."""
        generations = list(self._generations.values())
        num_queued = sum(generation.is_queued for generation in generations)
        return EngineLoad(len(generations) - num_queued, num_queued, self.cache_usage)

    def outlook(self) -> Outlook:
        requests = min(max(len(self._generations), 1), self.info.max_running)
        now = time.monotonic()
        if requests != self._outlook.running_requests or now > self._outlook_expires:
            self._outlook = self._cost_model.outlook(requests)
            self._outlook_expires = now + _OUTLOOK_SECONDS
        return self._outlook

    def progress(self) -> Progress:
        watchdog = self.engine.watchdog
        return Progress(steps=watchdog.steps, step_age=to_duration(watchdog.step_age))

    def offer_windows(
        self,
        batch: WindowBatch,
        generations: Sequence[Generation | None],
        has_probabilities: bool = True,
    ) -> dict[int, InvalidFieldError]:
        """Passes on the sound windows, and returns the errors of the others by their index.

        `generations` has each window's generation, or None if that has ended.
        """
        request_ids = [generation.request_id if generation else 0 for generation in generations]
        lengths = [generation.length if generation else 0 for generation in generations]
        windows, errors = check_windows(batch, request_ids, lengths, self.info, has_probabilities)
        for generation, max_wait in zip(generations, windows.max_waits.tolist(), strict=True):
            # NaN, which changes nothing, fails the comparison.
            if generation and max_wait >= 0:
                generation.max_wait = max_wait
        for index in errors:
            windows.request_ids[index] = 0
        if any(request_ids):
            self.engine.offer_windows(windows)
        return errors

    def dispatch(self, output: StepOutput) -> None:
        generations = self._generations
        self.cache_usage = output.cache_usage
        self._cost_model = output.cost_model or self._cost_model
        self.metrics.status.activity.prefill_tokens += output.prefill_tokens
        for piece in output.prompt_logprobs:
            if generation := generations.get(piece.request_id):
                generation.send_prompt_logprobs(piece)
        if output.verdicts:
            self._dispatch_verdicts(output.verdicts)
        for failure in output.failures:
            if generation := generations.get(failure.request_id):
                generation.fail(error_for(failure))
        for request_id in output.preempted:
            self.metrics.preemptions.add(1)
            if generation := generations.get(request_id):
                generation.is_queued = True
                generation.record.preempted()
                generation.carrier.send_preempted(generation)
        for admission in output.admitted:
            if generation := generations.get(admission.request_id):
                generation.is_queued = False
                generation.record.admitted(admission)
                generation.carrier.send_admitted(generation)

    def _dispatch_verdicts(self, verdicts: Verdicts) -> None:
        known = self._generations
        if not all(map(known.__contains__, verdicts.request_ids)):
            verdicts = verdicts.take(np.flatnonzero([id_ in known for id_ in verdicts.request_ids]))
        if not verdicts.request_ids:
            return
        generations = [known[request_id] for request_id in verdicts.request_ids]
        rows_by_carrier: dict[Carrier, list[int]] = defaultdict(list)
        for row, token_ids in enumerate(verdicts.committed()):
            generations[row].output += token_ids
            rows_by_carrier[generations[row].carrier].append(row)
        for row in verdicts.finish_reasons.nonzero()[0].tolist():
            generations[row].finish()

        outlook = self.outlook()
        for carrier, rows in rows_by_carrier.items():
            part = verdicts if len(rows_by_carrier) == 1 else verdicts.take(np.array(rows))
            carrier.send_verdicts([generations[row] for row in rows], part, outlook)
        self.metrics.record_verdicts(verdicts, [generation.record for generation in generations])
