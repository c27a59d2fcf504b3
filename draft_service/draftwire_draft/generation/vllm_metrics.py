"""The pair's metrics under vLLM's names, for its dashboards, autoscalers and inference gateways.

A draft service counts only its own requests, even for what happens on the verifier. So a sum over
draft services is right, however many of them share a verifier.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics

from draftwire_draft.generation.stopwatch import Phase
from draftwire_speculation.forest import MAX_NODES

FINISH_REASONS = ("stop", "length", "abort", "error")
# Acceptance is reported for guesses down to this depth.
_POSITIONS = 16
# The counts that change in every pass reach their counters this often.
_FLUSH_SECONDS = 0.1

# These are vLLM's boundaries, so that a quantile over both kinds of server is right.
_REQUEST_SECONDS = (
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
)  # fmt: skip
_FIRST_TOKEN_SECONDS = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75,
    1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560,
)  # fmt: skip
_TOKEN_SECONDS = (
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
)  # fmt: skip
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


class VllmMetrics:
    """Holds the series of every model that this service has seen."""

    def __init__(self) -> None:
        # Each series would get a twin that holds a timestamp, but only without --workers.
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self._counters: dict[str, Counter] = {}
        self._gauges: dict[str, Gauge] = {}
        self._histograms: dict[str, Histogram] = {}
        self._models: dict[str, ModelSeries] = {}

    def of_model(self, name: str) -> ModelSeries:
        """Returns a model's series. They exist, at zero, from the first call."""
        if name not in self._models:
            self._models[name] = ModelSeries(self, name)
        return self._models[name]

    def flush(self) -> None:
        for series in self._models.values():
            series.flush()

    def counter(self, name: str, description: str, **labels: str) -> Counter:
        if name not in self._counters:
            self._counters[name] = Counter(name, description, labels, registry=self.registry)
        return self._counters[name].labels(**labels)

    def gauge(self, name: str, description: str, **labels: str) -> Gauge:
        if name not in self._gauges:
            self._gauges[name] = Gauge(
                name, description, labels, registry=self.registry, multiprocess_mode="sum"
            )
        return self._gauges[name].labels(**labels)

    def histogram(
        self, name: str, description: str, buckets: Sequence[float], **labels: str
    ) -> Histogram:
        if name not in self._histograms:
            self._histograms[name] = Histogram(
                name, description, labels, registry=self.registry, buckets=buckets
            )
        return self._histograms[name].labels(**labels)


class ModelSeries:
    """The series with one `model_name`. What each pass adds is kept in plain integers until `flush`."""

    def __init__(self, metrics: VllmMetrics, model_name: str) -> None:
        def counter(name: str, description: str, **labels: str) -> Counter:
            return metrics.counter(f"vllm:{name}", description, model_name=model_name, **labels)

        def gauge(name: str, description: str) -> Gauge:
            return metrics.gauge(f"vllm:{name}", description, model_name=model_name)

        def histogram(name: str, description: str, buckets: Sequence[float]) -> Histogram:
            return metrics.histogram(f"vllm:{name}", description, buckets, model_name=model_name)

        self.running = gauge("num_requests_running", "Requests in a verifier's passes.")
        self.waiting = gauge("num_requests_waiting", "Requests that wait for a verifier's passes.")
        self.finished = {
            reason: counter("request_success", "Requests that ended.", finished_reason=reason)
            for reason in FINISH_REASONS
        }
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self.preemptions = counter("num_preemptions", "Times that a request gave up its cache.")
        self.prefix_queries = counter("prefix_cache_queries", "Prompt tokens looked up.")
        self.prefix_hits = counter("prefix_cache_hits", "Prompt tokens found in the cache.")
        self.phase_seconds = {
            phase: metrics.counter(
                "draftwire_request_phase_seconds",
                "The time of the requests that have ended, by what they waited for.",
                model_name=model_name,
                phase=phase.value,
            )
            for phase in Phase
        }

        self.first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", _FIRST_TOKEN_SECONDS
        )
        self.inter_token = histogram(
            "inter_token_latency_seconds", "Between two chunks of a reply.", _TOKEN_SECONDS
        )
        self.per_token = histogram(
            "request_time_per_output_token_seconds", "The mean after the first.", _TOKEN_SECONDS
        )
        self.latency = histogram("e2e_request_latency_seconds", "Whole requests.", _REQUEST_SECONDS)
        self.queue_time = histogram(
            "request_queue_time_seconds", "In a verifier's queue.", _REQUEST_SECONDS
        )
        self.prefill_time = histogram(
            "request_prefill_time_seconds", "From admission to the first token.", _REQUEST_SECONDS
        )
        self.decode_time = histogram(
            "request_decode_time_seconds", "From the first token to the last.", _REQUEST_SECONDS
        )
        self.prompt_length = histogram("request_prompt_tokens", "A prompt's tokens.", _TOKENS)
        self.output_length = histogram("request_generation_tokens", "A reply's tokens.", _TOKENS)

        self._output = counter("generation_tokens", "Tokens generated.")
        self._drafts = counter("spec_decode_num_drafts", "Windows verified.")
        self._drafted = counter("spec_decode_num_draft_tokens", "Guesses verified.")
        self._accepted = counter("spec_decode_num_accepted_tokens", "Guesses that became output.")
        self._accepted_at = [
            counter(
                "spec_decode_num_accepted_tokens_per_pos",
                "Windows whose guess at this depth was accepted.",
                position=str(position),
            )
            for position in range(_POSITIONS)
        ]
        self._flushed_at = 0.0
        self._reset()

    def _reset(self) -> None:
        # Element n counts the windows of which n guesses were accepted.
        self.windows_by_accepted = [0] * (MAX_NODES + 2)
        self._num_output = 0
        self._num_drafted = 0
        self._num_accepted = 0

    def count_tokens(self, output: int, drafted: int, accepted: int, now: float) -> None:
        self._num_output += output
        self._num_drafted += drafted
        self._num_accepted += accepted
        if now - self._flushed_at > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        self._output.inc(self._num_output)
        self._drafted.inc(self._num_drafted)
        self._accepted.inc(self._num_accepted)
        deeper = sum(self.windows_by_accepted)
        self._drafts.inc(deeper)
        for counter, ending_here in zip(self._accepted_at, self.windows_by_accepted, strict=False):
            deeper -= ending_here
            if not deeper:
                break
            counter.inc(deeper)
        self._flushed_at = time.monotonic()
        self._reset()
