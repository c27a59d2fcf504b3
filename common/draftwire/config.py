"""The services' settings. Each field is a flag of the `draftwire` command, which documents it."""

from __future__ import annotations

from dataclasses import dataclass, fields

from draftwire.errors import StartupError
from draftwire.transport import DRAFT_ADDRESS, VERIFIER_ADDRESS


@dataclass(frozen=True, kw_only=True)
class VerifierConfig:
    target_model: str
    listen: str = VERIFIER_ADDRESS
    device: str = "auto"
    dtype: str = "auto"
    fuse: bool = True
    threads: int | None = None
    cache_size: int | None = None
    max_running: int = 64
    max_batch_rows: int = 1024
    max_wait: float = 1.0

    def __post_init__(self) -> None:
        if self.max_batch_rows < self.max_running:
            raise StartupError("--max-batch-rows must be at least --max-running: each needs a row")


@dataclass(frozen=True, kw_only=True)
class DraftConfig:
    verifier_address: str = VERIFIER_ADDRESS
    listen: str = DRAFT_ADDRESS
    draft_model: str | None = None
    draft_device: str = "auto"
    draft_threads: int | None = None
    draft_cache_size: int = 1 << 30
    draft_quantization: str = "auto"
    draft_ahead: str = "auto"
    max_branches: int = 8
    lookup: bool = True

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.name.startswith("draft_")):
            if self.draft_model is None and getattr(self, name) != getattr(DraftConfig, name):
                raise StartupError(f"--{name.replace('_', '-')} needs --draft-model")
