"""The verifier's metrics and spans. They are recorded on the event loop, from verdicts."""

from __future__ import annotations

import time

from opentelemetry.metrics import Meter, Observation

from draftwire.durations import to_seconds
from draftwire.v1.verifier_pb2 import Verdict
from draftwire_serving.telemetry.calls import Call
from draftwire_serving.telemetry.instruments import counter, gauge, gauges, seconds
from draftwire_serving.telemetry.spans import Rounds
from draftwire_verifier.core.engine import Engine
from draftwire_verifier.core.sequence import Request

_POSITIONS = [str(position) for position in range(16)]
_WINDOW_SIZES = (0, 1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64, 128)


class VerifierMetrics:
    def __init__(self, meter: Meter, engine: Engine) -> None:
        scheduler, allocator = engine.scheduler, engine.scheduler.allocator
        self.rounds = counter(
            meter,
            "draftwire.rounds",
            "{round}",
            "Verdicts after the first: with guesses, plain by request, or plain for want of guesses.",
            mode=("speculative", "plain", "unaided"),
        )
        self.drafts = counter(meter, "draftwire.spec.drafts", "{window}", "Windows verified.")
        self.drafted = counter(meter, "draftwire.spec.draft_tokens", "{token}", "Guesses verified.")
        self.accepted = counter(
            meter, "draftwire.spec.accepted_tokens", "{token}", "Guesses that became output."
        )
        self.accepted_at = counter(
            meter,
            "draftwire.spec.accepted_tokens_per_position",
            "{token}",
            "Windows whose guess at this depth was accepted.",
            position=_POSITIONS,
        )
        self.window_size = meter.create_histogram(
            "draftwire.window.size",
            "{token}",
            "Guesses verified in a round, 0 included, unless the request asked for none.",
            explicit_bucket_boundaries_advisory=_WINDOW_SIZES,
        )
        self.late = counter(
            meter, "draftwire.window.late", "{window}", "Windows that missed their own pass."
        )
        self.verify_time = seconds(meter, "draftwire.verify.duration", "A round's pass.")
        self.queue_time = seconds(meter, "draftwire.queue.duration", "From arrival to prefill.")
        self.prefix_queries = counter(
            meter, "draftwire.prefix_cache.queries", "{token}", "Prompt tokens looked up."
        )
        self.prefix_hits = counter(
            meter, "draftwire.prefix_cache.hits", "{token}", "Prompt tokens found."
        )
        meter.create_observable_counter(
            "draftwire.preemptions",
            [lambda _: [Observation(scheduler.preemptions)]],
            "{request}",
            "Requests that gave up their cache to older ones.",
        )
        gauge(
            meter,
            "draftwire.requests.running",
            "Requests that share passes.",
            lambda: len(scheduler.running),
        )
        gauge(meter, "draftwire.requests.waiting", "Queued requests.", engine.waiting)
        gauge(
            meter,
            "draftwire.kv_cache.usage",
            "The share of blocks that requests hold.",
            lambda: 1 - allocator.available / allocator.block_count,
        )
        gauges(
            meter,
            "draftwire.fast_path",
            "1 if in use, and 0 if it was turned off.",
            "path",
            lambda: engine.runner.fast_paths,
        )


class StreamRecord:
    def __init__(self, call: Call, metrics: VerifierMetrics) -> None:
        self._call, self._metrics = call, metrics
        self._rounds = Rounds(call.timeline, "verify")
        self._prefilled = False

    def add(self, request: Request, verdict: Verdict) -> None:
        metrics, now = self._metrics, time.monotonic()
        proposed, accepted = verdict.verified_nodes, len(verdict.accepted_token_ids)
        if proposed:
            metrics.drafts.add(1)
            metrics.drafted.add(proposed)
            metrics.accepted.add(accepted)
            for position in _POSITIONS[:accepted]:
                metrics.accepted_at.add(1, {"position": position})
        if verdict.late:
            metrics.late.add(1)
        if not self._prefilled:
            self._end_prefill(request, now)
            return
        in_pass = to_seconds(verdict.timings.forward_pass)
        self._rounds.add(now - in_pass, now, proposed, accepted)
        metrics.verify_time.record(in_pass)
        if request.node_limit == 0:
            metrics.rounds.add(1, {"mode": "plain"})
        else:
            metrics.rounds.add(1, {"mode": "speculative" if proposed else "unaided"})
            metrics.window_size.record(proposed)

    def _end_prefill(self, request: Request, now: float) -> None:
        self._prefilled, arrived, admitted = True, self._call.began, request.admitted_at
        self._call.timeline.add("queue", arrived, admitted or now)
        if admitted is None:
            return
        cached = request.cached_tokens or 0
        tokens = {
            "gen_ai.usage.input_tokens": request.prompt_length,
            "gen_ai.usage.cache_read.input_tokens": cached,
        }
        self._call.timeline.add("prefill", admitted, now, tokens)
        self._metrics.queue_time.record(admitted - arrived)
        self._metrics.prefix_queries.add(request.prompt_length)
        self._metrics.prefix_hits.add(cached)

    def close(self, request: Request) -> None:
        if not self._prefilled:
            self._end_prefill(request, time.monotonic())
        self._rounds.flush()
        self._call.span.set_attribute("draftwire.preemptions", request.preemptions)
