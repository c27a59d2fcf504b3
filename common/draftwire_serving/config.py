"""The services' settings. Each field is a flag of the `draftwire` command, which documents it."""

from __future__ import annotations

from dataclasses import dataclass, field, fields

from draftwire.credentials import Credentials
from draftwire.transport import DRAFT_ADDRESS, VERIFIER_ADDRESS
from draftwire_engine.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class ServiceConfig:
    listen: str
    health_listen: str | None = None
    metrics_listen: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_client_ca: str | None = None
    token: str | None = field(default=None, repr=False)
    token_file: str | None = None
    behind_mesh: bool = False
    grace_period: float = 20.0
    hang_timeout: float = 60.0
    trust_remote_code: bool = False
    allow_pickle: bool = False
    graphs: bool = True
    require_fast_paths: bool = False

    def __post_init__(self) -> None:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise StartupError("--tls-cert and --tls-key go together")
        if self.tls_client_ca and not self.tls_cert:
            raise StartupError("--tls-client-ca needs --tls-cert")

    @property
    def checkpoint_permissions(self) -> dict[str, bool]:
        """What the flags allow a checkpoint to do, as arguments of `Checkpoint.find`."""
        return {"trust_remote_code": self.trust_remote_code, "allow_pickle": self.allow_pickle}


@dataclass(frozen=True, kw_only=True)
class VerifierConfig(ServiceConfig):
    target_model: str
    target_revision: str | None = None
    listen: str = VERIFIER_ADDRESS
    device: str = "auto"
    dtype: str = "auto"
    fuse: bool = True
    threads: int | None = None
    tensor_parallel: int = 1
    max_model_len: int | None = None
    config_overrides: str | None = None
    cache_size: int | None = None
    memory_fraction: float = 0.9
    max_running: int = 64
    max_queued: int = 256
    max_batch_rows: int = 1024
    max_wait: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cache_size is not None and self.memory_fraction != VerifierConfig.memory_fraction:
            raise StartupError("give --cache-size or --memory-fraction, not both")
        if self.max_batch_rows < self.max_running:
            raise StartupError("--max-batch-rows must be at least --max-running: each needs a row")


@dataclass(frozen=True, kw_only=True)
class DraftConfig(ServiceConfig):
    listen: str = DRAFT_ADDRESS
    verifier_address: str = VERIFIER_ADDRESS
    verifier_tls: bool = False
    verifier_tls_ca: str | None = None
    verifier_tls_name: str | None = None
    verifier_client_cert: str | None = None
    verifier_client_key: str | None = None
    verifier_token: str | None = field(default=None, repr=False)
    verifier_token_file: str | None = None
    stall_timeout: float = 15.0
    failover_timeout: float = 60.0
    max_streams: int = 1024
    speculation_file: str | None = None
    http: str | None = None
    served_model_name: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: str | None = None
    tool_format: str = "auto"
    draft_model: str | None = None
    draft_revision: str | None = None
    draft_device: str = "auto"
    draft_threads: int | None = None
    draft_cache_size: int = 1 << 30
    draft_quantization: str = "auto"
    draft_ahead: str = "auto"
    max_branches: int = 8
    lookup: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.served_model_name is not None and not self.http:
            raise StartupError("--served-model-name needs --http")
        for name in (own.name for own in fields(self) if own.name.startswith("draft_")):
            if self.draft_model is None and getattr(self, name) != getattr(DraftConfig, name):
                raise StartupError(f"--{name.replace('_', '-')} needs --draft-model")

    def verifier_credentials(self) -> Credentials:
        try:
            return Credentials(
                tls=self.verifier_tls,
                tls_ca=self.verifier_tls_ca,
                tls_name=self.verifier_tls_name,
                client_cert=self.verifier_client_cert,
                client_key=self.verifier_client_key,
                token=self.verifier_token,
                token_file=self.verifier_token_file,
            )
        except (OSError, ValueError) as error:
            raise StartupError(f"the credentials for the verifier: {error}") from error
