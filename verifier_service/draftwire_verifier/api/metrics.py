"""The verifier's metrics and spans. They are recorded on the event loop, from the engine's outputs."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from opentelemetry.metrics import Counter, Meter, NoOpMeter

from draftwire_accept.ragged import Ints, unpadded
from draftwire_serving.telemetry.calls import Call
from draftwire_serving.telemetry.instruments import counter, gauge, gauges, seconds
from draftwire_serving.telemetry.spans import Rounds
from draftwire_speculation.forest import Source
from draftwire_speculation.windows import Verdicts
from draftwire_verifier.api.status import EngineLoad, StatusLog
from draftwire_verifier.core.records import Admission, NewRequest

_POSITIONS = [str(position) for position in range(16)]
_SOURCES = [source.label for source in Source]
_WINDOW_SIZES = (0, 1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64, 128)


def _count_sources(instrument: Counter, sources: Ints | None, counts: Ints) -> None:
    if sources is not None:
        for source, total in enumerate(np.bincount(unpadded(sources, counts)).tolist()):
            if total:
                instrument.add(total, {"source": _SOURCES[source]})


class VerifierMetrics:
    def __init__(
        self, meter: Meter, load: Callable[[], EngineLoad], fast_paths: Mapping[str, bool]
    ) -> None:
        self.status = StatusLog(load)
        self._is_exported = not isinstance(meter, NoOpMeter)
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
        self.drafted_by_source = counter(
            meter,
            "draftwire.spec.source.draft_tokens",
            "{token}",
            "Guesses verified, by what proposed them.",
            source=_SOURCES,
        )
        self.accepted_by_source = counter(
            meter,
            "draftwire.spec.source.accepted_tokens",
            "{token}",
            "Guesses that became output, by what proposed them.",
            source=_SOURCES,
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
        self.preemptions = counter(
            meter,
            "draftwire.preemptions",
            "{request}",
            "Requests that gave up their cache to older ones.",
        )
        gauge(
            meter,
            "draftwire.requests.running",
            "Requests that share passes.",
            lambda: load().num_running,
        )
        gauge(meter, "draftwire.requests.waiting", "Queued requests.", lambda: load().num_queued)
        gauge(
            meter,
            "draftwire.kv_cache.usage",
            "The share of blocks that requests hold.",
            lambda: load().cache_usage,
        )
        description = "1 if in use, and 0 if it was turned off."
        gauges(meter, "draftwire.fast_path", description, "path", lambda: fast_paths)

    def record_verdicts(self, verdicts: Verdicts, records: Sequence[GenerationRecord]) -> None:
        self.status.activity.add_pass(verdicts)
        if self._is_exported:
            self._count_guesses(verdicts)
            self._count_rounds(verdicts, records)
        now = time.monotonic()
        for row, record in enumerate(records):
            if not record.has_prefilled:
                record.end_prefill(now, int(verdicts.cached_tokens[row]))
            elif record.rounds:
                verified = int(verdicts.num_verified[row])
                accepted = int(verdicts.num_accepted[row])
                record.rounds.add(now - verdicts.pass_seconds, now, verified, accepted)

    def _count_guesses(self, verdicts: Verdicts) -> None:
        self.late.add(int(verdicts.late.sum()))
        if not verdicts.num_verified.any():
            return
        self.drafts.add(int(np.count_nonzero(verdicts.num_verified)))
        self.drafted.add(int(verdicts.num_verified.sum()))
        self.accepted.add(int(verdicts.num_accepted.sum()))
        _count_sources(self.drafted_by_source, verdicts.verified_sources, verdicts.num_verified)
        _count_sources(self.accepted_by_source, verdicts.accepted_sources, verdicts.num_accepted)
        for depth, position in enumerate(_POSITIONS[: verdicts.num_accepted.max()]):
            self.accepted_at.add(int((verdicts.num_accepted > depth).sum()), {"position": position})

    def _count_rounds(self, verdicts: Verdicts, records: Sequence[GenerationRecord]) -> None:
        """A round is any verdict after a generation's first."""
        modes = {"speculative": 0, "plain": 0, "unaided": 0}
        for record, verified in zip(records, verdicts.num_verified.tolist(), strict=True):
            if not record.has_prefilled:
                continue
            self.verify_time.record(verdicts.pass_seconds)
            if record.is_plain:
                modes["plain"] += 1
            else:
                modes["speculative" if verified else "unaided"] += 1
                self.window_size.record(verified)
        for mode, count in modes.items():
            self.rounds.add(count, {"mode": mode})


class GenerationRecord:
    """What one generation adds to the metrics and to its trace."""

    def __init__(self, call: Call, metrics: VerifierMetrics, request: NewRequest) -> None:
        self.rounds = Rounds(call.timeline, "verify") if call.timeline.is_recording else None
        self.has_prefilled = False
        self.is_plain = request.max_draft_tokens == 0
        self.prompt_length = request.prompt_length
        self.preemptions = 0
        self._call = call
        self._metrics = metrics
        self._admission: Admission | None = None

    def admitted(self, admission: Admission) -> None:
        self._admission = self._admission or admission

    def preempted(self) -> None:
        self.preemptions += 1
        self._metrics.status.activity.preemptions += 1

    def end_prefill(self, now: float, cached_tokens: int = 0) -> None:
        """`cached_tokens` includes any that another request computed after this one's admission."""
        self.has_prefilled = True
        admission = self._admission
        arrived = self._call.began
        self._call.timeline.add("queue", arrived, admission.at if admission else now)
        if admission is None:
            return
        cached_tokens = max(cached_tokens, admission.cached_tokens)
        tokens = {
            "gen_ai.usage.input_tokens": self.prompt_length,
            "gen_ai.usage.cache_read.input_tokens": cached_tokens,
        }
        self._call.timeline.add("prefill", admission.at, now, tokens)
        self._metrics.queue_time.record(admission.at - arrived)
        self._metrics.prefix_queries.add(self.prompt_length)
        self._metrics.prefix_hits.add(cached_tokens)
        self._metrics.status.activity.add_prompt(self.prompt_length, cached_tokens)

    def close(self) -> None:
        if not self.has_prefilled:
            self.end_prefill(time.monotonic())
        if self.rounds:
            self.rounds.flush()
        self._call.span.set_attribute("draftwire.preemptions", self.preemptions)
