"""What a verifier is told about the draft service that the same command starts beside it."""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from draftwire_serving.config import DraftConfig, VerifierConfig

if TYPE_CHECKING:
    from draftwire_engine.loading.checkpoint import Checkpoint

_VARIABLE = "DRAFTWIRE_PAIRING"


@dataclass(frozen=True)
class Pairing:
    """The settings of a pair that only the target's checkpoint and device can check."""

    draft: DraftConfig
    # vLLM's flags: a GPU's share for both models together, and the form that the weights must have.
    gpu_memory_utilization: float | None = None
    quantization: str | None = None

    def preflight(
        self, config: VerifierConfig, target: Checkpoint, tokenizer: Any
    ) -> VerifierConfig:
        """Runs the checks. Only the engine's process may import them, since they need torch."""
        from draftwire_cli.preflight import preflight

        return preflight(
            self.draft, self.gpu_memory_utilization, self.quantization, config, target, tokenizer
        )

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(dataclasses.asdict(self))}

    @classmethod
    def from_environment(cls) -> Pairing | None:
        """Returns None in a verifier that runs on its own."""
        if _VARIABLE not in os.environ:
            return None
        fields = json.loads(os.environ[_VARIABLE])
        return cls(**fields | {"draft": DraftConfig(**fields["draft"])})
