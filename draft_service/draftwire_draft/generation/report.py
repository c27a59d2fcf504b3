"""Accounts for one generation, in its call's log line and in the `vllm:` series."""

from __future__ import annotations

import time

import grpc
from prometheus_client import Gauge

from draftwire.v1.generation_pb2 import GenerationFinish
from draftwire.v1.options_pb2 import FINISH_REASON_STOP
from draftwire_draft.generation.stopwatch import Phase, Stopwatch
from draftwire_draft.generation.vllm_metrics import ModelSeries, VllmMetrics
from draftwire_draft.text.records import Commit, Response
from draftwire_serving.telemetry.calls import Call
from draftwire_serving.telemetry.logs import Fields


def finish_name(finish: GenerationFinish) -> str:
    return "stop" if finish.reason == FINISH_REASON_STOP else "length"


class GenerationReport:
    """Follows a generation through its verifiers. `metrics` is None if nothing would read them."""

    def __init__(self, call: Call, metrics: VllmMetrics | None) -> None:
        self.stopwatch = Stopwatch(call.began)
        self.failovers = 0
        self.fallback = ""
        self._call = call
        self._metrics = metrics
        self._series: ModelSeries | None = None
        # The gauge that counts this generation now.
        self._gauge: Gauge | None = None
        self._is_running = False
        self._model = ""
        # The addresses that have taken it, as an ordered set.
        self._verifiers: dict[str, None] = {}
        self._verifier_id = ""
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._output_tokens = 0
        self._passes = 0
        self._drafted = 0
        self._accepted = 0
        self._preemptions = 0
        self._first_token_at: float | None = None
        self._last_token_at = 0.0
        self._finish_reason = ""

    def prepared(self, model_name: str, prompt_tokens: int) -> None:
        self._model = model_name
        self._prompt_tokens = prompt_tokens
        self._series = self._metrics.of_model(model_name) if self._metrics else None
        self._set_running(False)

    def taken(self, address: str, verifier_id: str) -> None:
        self._verifiers[address] = None
        self._verifier_id = verifier_id

    def admitted(self) -> None:
        self.stopwatch.admitted()
        self._set_running(True)

    def preempted(self) -> None:
        self._preemptions += 1
        self.stopwatch.begin(Phase.PREEMPTED)
        self._set_running(False)
        if self._series:
            self._series.preemptions.inc()

    def left_verifier(self, for_slow_client: bool) -> None:
        if for_slow_client:
            self.stopwatch.begin(Phase.CLIENT)
            self._is_running = False
            # It wants no place on a verifier, so it must not make an autoscaler add one.
            self._count_in(None)
        else:
            self.stopwatch.lost_verifier()
            self._set_running(False)

    def committed(self, commit: Commit) -> None:
        """Runs for each generation in each pass, so its usual path must stay short."""
        if not self.stopwatch.has_tokens:
            self._prefilled(commit.cached_tokens)
        if not self._is_running:
            self._set_running(True)
        self.stopwatch.committed(commit.pass_seconds)
        if commit.num_verified and self._series:
            self._series.windows_by_accepted[commit.num_accepted] += 1

    def completed(self) -> None:
        """Its last token has come, and only the client is still to read."""
        self.stopwatch.begin(Phase.CLIENT)
        self._count_in(None)

    def responded(self, response: Response) -> None:
        if response.finish is not None:
            self._finish_reason = finish_name(response.finish)
        if not response.token_ids:
            return
        now = time.monotonic()
        count = len(response.token_ids)
        self._output_tokens += count
        self._passes += response.passes
        self._drafted += response.drafted_tokens
        self._accepted += response.accepted_tokens
        if series := self._series:
            series.count_tokens(count, response.drafted_tokens, response.accepted_tokens, now)
            if self._first_token_at is None:
                series.first_token.observe(now - self._call.began)
            else:
                series.inter_token.observe(now - self._last_token_at)
        self._first_token_at = self._first_token_at or now
        self._last_token_at = now

    def close(self, code: grpc.StatusCode) -> None:
        """A request that was refused before it was tokenized has nothing to report."""
        if not self._model:
            return
        self.stopwatch.stop()
        self._count_in(None)
        if code != grpc.StatusCode.OK:
            has_left = code in (grpc.StatusCode.CANCELLED, grpc.StatusCode.DEADLINE_EXCEEDED)
            self._finish_reason = "abort" if has_left else "error"
        self._call.generations.append(self._fields())
        if self._series:
            self._observe_request(self._series)

    def _prefilled(self, cached_tokens: int) -> None:
        self._cached_tokens = cached_tokens
        if series := self._series:
            series.prompt_tokens.inc(self._prompt_tokens)
            series.prefix_queries.inc(self._prompt_tokens)
            series.prefix_hits.inc(max(cached_tokens, 0))

    def _set_running(self, is_running: bool) -> None:
        self._is_running = is_running
        if series := self._series:
            self._count_in(series.running if is_running else series.waiting)

    def _count_in(self, gauge: Gauge | None) -> None:
        if self._gauge:
            self._gauge.dec()
        self._gauge = gauge
        if gauge:
            gauge.inc()

    def _observe_request(self, series: ModelSeries) -> None:
        seconds = self.stopwatch.seconds
        series.flush()
        series.finished[self._finish_reason].inc()
        for phase, counter in series.phase_seconds.items():
            counter.inc(seconds[phase])
        if self._first_token_at is None:
            return
        decode_seconds = self._last_token_at - self._first_token_at
        series.latency.observe(sum(seconds.values()))
        series.queue_time.observe(seconds[Phase.QUEUE])
        series.prefill_time.observe(seconds[Phase.PREFILL])
        series.decode_time.observe(decode_seconds)
        series.prompt_length.observe(self._prompt_tokens)
        series.output_length.observe(self._output_tokens)
        if self._output_tokens > 1:
            series.per_token.observe(decode_seconds / (self._output_tokens - 1))

    def _fields(self) -> Fields:
        """Returns the fields of the log line. One that has no value is left out."""
        first_token_at = self._first_token_at
        fields = {
            "first_token_s": first_token_at and round(first_token_at - self._call.began, 3),
            **{f"{phase}_s": round(value, 3) for phase, value in self.stopwatch.seconds.items()},
            "prompt_tokens": self._prompt_tokens,
            "cached_tokens": self._cached_tokens,
            "output_tokens": self._output_tokens,
            "passes": self._passes,
            "drafted": self._drafted,
            "accepted": self._accepted,
            "preemptions": self._preemptions,
            "failovers": self.failovers,
            "fallback": self.fallback or None,
            "finish": self._finish_reason,
            "model": self._model,
            "verifier": ",".join(self._verifiers) or None,
            "verifier_id": self._verifier_id or None,
        }
        return {name: value for name, value in fields.items() if value is not None}
