"""What one generation adds to the metrics and to its trace."""

from __future__ import annotations

import time

import grpc

from draftwire.v1.generation_pb2 import GenerateRequest, GenerationFinish
from draftwire.v1.verifier_pb2 import GetModelInfoResponse, VerifyStart
from draftwire_draft.generation.metrics import DraftMetrics
from draftwire_draft.generation.report import GenerationReport, finish_name
from draftwire_draft.text.records import Commit, Response
from draftwire_serving.telemetry.calls import Call
from draftwire_serving.telemetry.spans import Rounds

_SAMPLING_ATTRIBUTES = ("temperature", "top_k", "top_p", "frequency_penalty", "presence_penalty")
_INPUT = {"type": "input"}
_OUTPUT = {"type": "output"}


class GenerationRecord:
    """Records a generation's events. `drafted` and `verified` need be called only if `is_traced`."""

    def __init__(self, call: Call, metrics: DraftMetrics, request: GenerateRequest) -> None:
        self.is_traced = call.timeline.is_recording
        self.report = GenerationReport(call, metrics.vllm)
        self._call = call
        self._metrics = metrics
        self._labels = {
            "gen_ai.operation.name": "chat" if request.HasField("chat") else "text_completion",
            "gen_ai.provider.name": "draftwire",
        }
        self._rounds = Rounds(call.timeline, "draft")
        # The drafting since the last verdict, and when it ended.
        self._drafting_seconds = 0.0
        self._drafted_at = 0.0
        self._first_token_at: float | None = None
        self._later_tokens = 0

    def prepared(self, began: float, model: GetModelInfoResponse, start: VerifyStart) -> None:
        span = self._call.span
        self._call.timeline.add("tokenize", began, time.monotonic())
        self._labels["gen_ai.request.model"] = model.model
        span.set_attributes(self._labels)
        for name in _SAMPLING_ATTRIBUTES:
            span.set_attribute(f"gen_ai.request.{name}", float(getattr(start.sampling, name)))
        if start.stopping.HasField("max_tokens"):
            span.set_attribute("gen_ai.request.max_tokens", start.stopping.max_tokens)
        span.set_attribute("gen_ai.usage.input_tokens", len(start.prompt_token_ids))
        span.set_attribute("draftwire.model_fingerprint", model.fingerprint)

    def drafted(self, seconds: float) -> None:
        """Records a window. A round can have several, when the drafter works ahead."""
        self._drafting_seconds += seconds
        self._drafted_at = time.monotonic()

    def verified(self, commit: Commit) -> None:
        """Records the verdict that ends a round."""
        if self._drafting_seconds or commit.num_verified:
            began = self._drafted_at - self._drafting_seconds
            self._rounds.add(began, self._drafted_at, commit.num_verified, commit.num_accepted)
        self._drafting_seconds = 0.0

    def fell_back(self, reason: str) -> None:
        if reason != self.report.fallback:
            self.report.fallback = reason
            self._metrics.fallbacks.add(1, {"reason": reason})
            self._call.span.add_event("fallback", {"draftwire.reason": reason})

    def failed_over(self, cause: str) -> None:
        self.report.failovers += 1
        self._metrics.failovers.add(1, {"cause": str(cause)})
        self._call.span.add_event("failover", {"draftwire.cause": str(cause)})

    def responded(self, response: Response) -> None:
        """Counts a response, and completes its `finish`."""
        self.report.responded(response)
        self._metrics.tokens.add(len(response.token_ids), _OUTPUT)
        if self._first_token_at is not None:
            self._later_tokens += len(response.token_ids)
        elif response.token_ids:
            self._first_token_at = time.monotonic()
            self._metrics.first_token.record(self._first_token_at - self._call.began, self._labels)
            # The first pass commits one token, so any others came from passes that were merged in.
            self._later_tokens = len(response.token_ids) - 1
        if response.finish is not None:
            self._finished(response.finish)

    def _finished(self, finish: GenerationFinish) -> None:
        finish.failovers = self.report.failovers
        finish.fallback = self.report.fallback
        self._metrics.tokens.add(finish.prompt_tokens, _INPUT)
        if self._first_token_at is not None and self._later_tokens:
            seconds = time.monotonic() - self._first_token_at
            self._metrics.per_token.record(seconds / self._later_tokens, self._labels)
        self._call.span.set_attributes(
            {
                "gen_ai.response.finish_reasons": [finish_name(finish)],
                "gen_ai.usage.output_tokens": finish.output_tokens,
                "gen_ai.usage.cache_read.input_tokens": finish.cached_tokens,
                "draftwire.target_passes": finish.target_passes,
                "draftwire.proposed": finish.drafted_tokens,
                "draftwire.accepted": finish.accepted_tokens,
            }
        )
        for usage in finish.sources:
            span = self._call.span
            span.set_attribute(f"draftwire.proposed.{usage.source}", usage.drafted_tokens)
            span.set_attribute(f"draftwire.accepted.{usage.source}", usage.accepted_tokens)

    def close(self, code: grpc.StatusCode) -> None:
        self.report.close(code)
        self._rounds.flush()
        error = {} if code == grpc.StatusCode.OK else {"error.type": code.name}
        self._metrics.duration.record(time.monotonic() - self._call.began, self._labels | error)
