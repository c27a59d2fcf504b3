"""The draft service's metrics."""

from __future__ import annotations

from opentelemetry.metrics import Meter

from draftwire_draft.generation.vllm_metrics import VllmMetrics
from draftwire_serving.telemetry.instruments import counter, seconds

FAILOVER_CAUSES = ("broken", "stalled", "handed_over")
FALLBACK_REASONS = ("draft_error", "draft_stalled", "switched_off", "tokenizer_mismatch")


class DraftMetrics:
    def __init__(self, meter: Meter) -> None:
        # Set by the HTTP port's `/metrics`. Nothing else shows them, so they are otherwise not kept.
        self.vllm: VllmMetrics | None = None
        self.duration = seconds(meter, "gen_ai.server.request.duration", "Whole generations.")
        self.first_token = seconds(
            meter, "gen_ai.server.time_to_first_token", "From arrival to the first token."
        )
        self.per_token = seconds(
            meter, "gen_ai.server.time_per_output_token", "A reply's mean after its first token."
        )
        self.tokens = counter(
            meter, "draftwire.tokens", "{token}", "Tokens served.", type=("input", "output")
        )
        self.draft_time = seconds(
            meter, "draftwire.draft.duration", "Drafting one batch of windows."
        )
        self.network_time = seconds(
            meter, "draftwire.network.duration", "A round trip, less the verifier's share."
        )
        self.failovers = counter(
            meter,
            "draftwire.failovers",
            "{stream}",
            "Streams that lost their verifier, and went to resume.",
            cause=FAILOVER_CAUSES,
        )
        self.fallbacks = counter(
            meter,
            "draftwire.fallbacks",
            "{request}",
            "Requests whose speculation was cut back against their wish.",
            reason=FALLBACK_REASONS,
        )
