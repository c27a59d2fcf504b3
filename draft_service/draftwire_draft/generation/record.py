"""What one generation adds to the metrics and to its trace."""

from __future__ import annotations

import time

import grpc

from draftwire.v1.generation_pb2 import GenerateRequest, GenerateResponse, GenerationFinish
from draftwire.v1.options_pb2 import FINISH_REASON_STOP
from draftwire.v1.verifier_pb2 import GetModelInfoResponse, Verdict, VerifyStart
from draftwire_draft.generation.metrics import DraftMetrics
from draftwire_serving.telemetry.calls import Call
from draftwire_serving.telemetry.spans import Rounds

_SAMPLING_ATTRIBUTES = ("temperature", "top_k", "top_p", "frequency_penalty", "presence_penalty")


def finish_name(finish: GenerationFinish) -> str:
    return "stop" if finish.reason == FINISH_REASON_STOP else "length"


class GenerationRecord:
    def __init__(self, call: Call, metrics: DraftMetrics, request: GenerateRequest) -> None:
        self._call, self._metrics = call, metrics
        self._labels = {
            "gen_ai.operation.name": "chat" if request.HasField("chat") else "text_completion",
            "gen_ai.provider.name": "draftwire",
        }
        self._rounds = Rounds(call.timeline, "draft")
        self._drafting_seconds = self._drafted_at = 0.0
        self._first_token: float | None = None
        self._later_tokens = self._failovers = 0
        self._fallback = ""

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
        """A round can have several windows, when the draft works ahead."""
        self._drafting_seconds += seconds
        self._drafted_at = time.monotonic()

    def verdict_came(self, verdict: Verdict) -> None:
        seconds, self._drafting_seconds = self._drafting_seconds, 0.0
        if seconds or verdict.verified_nodes:
            self._metrics.draft_time.record(seconds)
            end, accepted = self._drafted_at, len(verdict.accepted_token_ids)
            self._rounds.add(end - seconds, end, verdict.verified_nodes, accepted)

    def fell_back(self, reason: str) -> None:
        if reason != self._fallback:
            self._fallback = reason
            self._metrics.fallbacks.add(1, {"reason": reason})
            self._call.span.add_event("fallback", {"draftwire.reason": reason})

    def failed_over(self, cause: str) -> None:
        self._failovers += 1
        self._metrics.failovers.add(1, {"cause": str(cause)})
        self._call.span.add_event("failover", {"draftwire.cause": str(cause)})

    def noted(self, response: GenerateResponse) -> GenerateResponse:
        """Counts a response, and completes its `finish`."""
        metrics, now = self._metrics, time.monotonic()
        metrics.tokens.add(len(response.token_ids), {"type": "output"})
        if self._first_token is not None:
            self._later_tokens += len(response.token_ids)
        elif response.token_ids:
            self._first_token = now
            metrics.first_token.record(now - self._call.began, self._labels)
        if response.HasField("finish"):
            finish = response.finish
            finish.failovers, finish.fallback = self._failovers, self._fallback
            metrics.tokens.add(finish.prompt_tokens, {"type": "input"})
            if self._first_token is not None and self._later_tokens:
                metrics.per_token.record(
                    (now - self._first_token) / self._later_tokens, self._labels
                )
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
        return response

    def close(self, code: grpc.StatusCode) -> None:
        self._rounds.flush()
        error = {} if code == grpc.StatusCode.OK else {"error.type": code.name}
        self._metrics.duration.record(time.monotonic() - self._call.began, self._labels | error)
