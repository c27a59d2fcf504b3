"""The services' settings. Each field is also a flag and a DRAFTWIRE_* environment variable."""

from __future__ import annotations

import re
from dataclasses import dataclass

from draftwire.address import Address
from draftwire.credentials import Credentials
from draftwire.transport import DRAFT_ADDRESS, VERIFIER_ADDRESS
from draftwire_engine.errors import StartupError
from draftwire_serving.settings import (
    ADDRESS,
    ADDRESSES,
    CONTEXT_LENGTH,
    EXISTING_FILE,
    FILE,
    FRACTION,
    GENERATION_CONFIG,
    JSON_OBJECT,
    SIZE,
    SWITCH,
    Config,
    Setting,
    flag_name,
    integer,
    one_of,
    seconds,
    setting,
    text,
)

_DEVICES = "auto, cpu, cuda or cuda:N. torch also calls an AMD GPU cuda."
_TOOL_FORMATS = (
    "hermes",
    "llama3",
    "qwen3_coder",
    "harmony",
    "mistral",
    "mistral_json",
    "deepseek_v3",
    "deepseek_v31",
    "kimi_k2",
    "glm45",
    "minimax_m2",
    "gemma4",
    "pythonic",
    "phi4_mini",
)


def credential_settings(peer: str) -> dict[str, Setting]:
    """Declares the arguments of `Credentials`, for calls to `peer`."""
    return {
        "tls": Setting(SWITCH, f"Use TLS with {peer}. Each of the next four implies it.", False),
        "tls_ca": Setting(
            EXISTING_FILE, "Trust these certificate authorities instead of the public ones."
        ),
        "tls_name": Setting(text("NAME"), "The name that the server's certificate must have."),
        "client_cert": Setting(EXISTING_FILE, "Present this PEM client certificate."),
        "client_key": Setting(EXISTING_FILE, "The PEM key of the client certificate."),
        "token": Setting(text(), f"The bearer token to send to {peer}.", secret=True),
        "token_file": Setting(EXISTING_FILE, "A file whose first line is the token to send."),
    }


_VERIFIER_CREDENTIALS = credential_settings("the verifiers")


@dataclass(frozen=True, kw_only=True)
class ServiceConfig(Config):
    """The settings that both services have."""

    listen: str = setting(ADDRESS, "Where to serve gRPC.", required=True)
    health_listen: str | None = setting(ADDRESS, "Also serve gRPC health here, without TLS.")
    metrics_listen: str | None = setting(ADDRESS, "Serve Prometheus metrics here.")
    tls_cert: str | None = setting(EXISTING_FILE, "Serve TLS with this PEM certificate chain.")
    tls_key: str | None = setting(EXISTING_FILE, "The PEM key of --tls-cert.")
    tls_client_ca: str | None = setting(
        EXISTING_FILE, "Require client certificates from these certificate authorities."
    )
    token: str | None = setting(
        text(),
        "Require this bearer token. Prefer the variable, which ps does not show.",
        secret=True,
    )
    extra_tokens: str | None = setting(
        text(), "Also accept these bearer tokens, which are separated by spaces.", secret=True
    )
    token_file: str | None = setting(
        EXISTING_FILE, "Require one of the bearer tokens in this file, one to a line."
    )
    behind_mesh: bool = setting(
        SWITCH,
        "A service mesh provides TLS and access control, so do not warn of an open port.",
        False,
    )
    grace_period: float = setting(
        seconds(), "How long streams may keep running after SIGTERM.", 20.0
    )
    hang_timeout: float = setting(
        seconds(at_least=0.1), "Fail liveness when one model step takes longer than this.", 60.0
    )
    trust_remote_code: bool = setting(SWITCH, "Run the Python code that a checkpoint ships.", False)
    allow_pickle: bool = setting(SWITCH, "Load pickled weights if there are no safetensors.", False)
    graphs: bool = setting(
        SWITCH,
        "On a GPU, replay forward passes of up to 1,024 tokens from CUDA or HIP graphs.",
        True,
    )
    prefix_caching: bool = setting(
        SWITCH, "Let requests with the same cache_salt share the KV cache of a common prefix.", True
    )
    require_fast_paths: bool = setting(
        SWITCH, "Refuse to start if a fast path is missing or fails its start-up check.", False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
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
    """The settings of the verifier service, which hosts the target model."""

    target_model: str = setting(
        text("MODEL"), "The model to serve: a Hugging Face name or a folder.", required=True
    )
    target_revision: str | None = setting(text("REVISION"), "The target's commit, tag or branch.")
    listen: str = setting(ADDRESS, "Where to serve VerifierService.", VERIFIER_ADDRESS)
    device: str = setting(text(), f"The target's device: {_DEVICES}", "auto")
    dtype: str = setting(
        one_of("auto", "float32", "bfloat16", "float16"),
        "The type of activations and the KV cache. auto is float32 on a CPU, and the checkpoint's "
        "type on a GPU.",
        "auto",
    )
    kv_cache_dtype: str = setting(
        one_of("auto", "fp8"),
        "The KV cache's type. auto is --dtype. On a GPU, fp8 halves a 16-bit cache, and changes the "
        "output.",
        "auto",
    )
    fuse: bool = setting(
        SWITCH,
        "Run a Llama-shaped target on the device's fused decoder instead of transformers' code.",
        True,
    )
    batch_invariant: bool = setting(
        SWITCH,
        "Give a token's logits the same bits in any batch, so that a seed always gives one text. "
        "It needs a Llama-shaped target, and on a GPU it leaves out the tuned products.",
        False,
    )
    threads: int | None = setting(integer(1), "The target's CPU threads. Unset: one for each core.")
    tensor_parallel: int = setting(
        integer(1), "Shard the target over this many GPUs, starting at --device.", 1
    )
    max_model_len: int | str | None = setting(
        CONTEXT_LENGTH,
        "Limit the context to this many tokens: 32k is 32,000, and 32K is 32,768. auto or -1 limits "
        "it to what the KV cache holds. Unset: the model's own limit.",
    )
    generation_config: str = setting(
        GENERATION_CONFIG,
        "Where the sampling defaults come from: the checkpoint's generation_config.json (auto), "
        "another folder's, or nowhere (vllm).",
        "auto",
    )
    override_generation_config: str | None = setting(
        JSON_OBJECT, "Sampling defaults that replace those. Its max_new_tokens limits every reply."
    )
    config_overrides: str | None = setting(
        JSON_OBJECT, "An object to merge into the target's config.json."
    )
    cache_size: int | None = setting(
        SIZE,
        "The most memory for the KV cache, such as 1GiB. Unset: 2GiB on a CPU, and what "
        "--memory-fraction leaves on a GPU.",
    )
    memory_fraction: float | None = setting(
        FRACTION,
        "The share of each GPU's memory for the target's weights, activations and KV cache.",
        0.9,
        track_unset=True,
    )
    max_running: int | None = setting(
        integer(1),
        "The most requests that run at once. Others queue. On a GPU the default is 256, or 1024 "
        "with 70 GiB of memory.",
        64,
        track_unset=True,
    )
    max_queued: int = setting(
        integer(0), "The most requests that queue beyond --max-running. Others are refused.", 256
    )
    max_batch_rows: int | None = setting(
        integer(1),
        "The most tokens in one forward pass, prompts and guesses included. On a GPU the default is "
        "2048, or 8192 with 70 GiB of memory.",
        1024,
        track_unset=True,
    )
    max_wait: float = setting(
        seconds(), "The longest that a request waits for the draft service's next guesses.", 1.0
    )
    draft_head: str | None = setting(
        text("HEAD"),
        "Also guess from the target's hidden states: mtp for the target's own MTP layer, or the "
        "Hugging Face name or folder of an EAGLE-3, DFlash or DSpark head.",
    )
    draft_head_revision: str | None = setting(text("REVISION"), "The head's commit, tag or branch.")
    draft_head_taps: str | None = setting(
        text("N[,...]"),
        "The head reads the hidden states after these numbers of the target's layers. Unset: as "
        "its configuration says.",
    )
    draft_head_depth: int | None = setting(
        integer(1), "The most tokens that the head guesses in a row. Unset: as many as pay."
    )
    status_interval: float = setting(
        seconds(),
        "Log the throughput and load this often while there is work. 0 turns it off.",
        10.0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_invariant and not self.fuse:
            raise StartupError(
                "--batch-invariant needs the fused decoder, which --no-fuse turns off"
            )
        if self.cache_size is not None and self.memory_fraction is not None:
            raise StartupError("give --cache-size or --memory-fraction, not both")
        if self.max_batch_rows and self.max_batch_rows < self.or_default("max_running"):
            raise StartupError(
                "--max-batch-rows must be at least --max-running: each running request needs a row"
            )
        self._check_head()

    def _check_head(self) -> None:
        for name in ("draft_head_revision", "draft_head_taps", "draft_head_depth"):
            if getattr(self, name) is None:
                continue
            if self.draft_head is None:
                raise StartupError(f"{flag_name(name)} needs --draft-head")
            if self.draft_head == "mtp" and name != "draft_head_depth":
                raise StartupError(f"{flag_name(name)} does not apply to --draft-head mtp")
        taps = self.draft_head_taps
        if taps is not None and not re.fullmatch(r" *[0-9]{1,4}( *, *[0-9]{1,4})* *", taps):
            raise StartupError("--draft-head-taps takes numbers of layers, such as 2,16,29")

    @property
    def context_limit(self) -> int | None:
        """The number that --max-model-len gives, if it gives one."""
        return self.max_model_len if isinstance(self.max_model_len, int) else None


@dataclass(frozen=True, kw_only=True)
class DraftConfig(ServiceConfig):
    """The settings of the draft service, which clients call."""

    listen: str = setting(ADDRESS, "Where to serve GenerationService.", DRAFT_ADDRESS)
    verifier_address: str = setting(
        ADDRESSES,
        "The verifiers, or proxies in front of them. A DNS name stands for all its addresses.",
        VERIFIER_ADDRESS,
    )
    verifier_tls: bool = _VERIFIER_CREDENTIALS["tls"].field()
    verifier_tls_ca: str | None = _VERIFIER_CREDENTIALS["tls_ca"].field()
    verifier_tls_name: str | None = _VERIFIER_CREDENTIALS["tls_name"].field()
    verifier_client_cert: str | None = _VERIFIER_CREDENTIALS["client_cert"].field()
    verifier_client_key: str | None = _VERIFIER_CREDENTIALS["client_key"].field()
    verifier_token: str | None = _VERIFIER_CREDENTIALS["token"].field()
    verifier_token_file: str | None = _VERIFIER_CREDENTIALS["token_file"].field()
    stall_timeout: float = setting(
        seconds(at_least=0.2),
        "Fail over from a verifier that is silent, or stuck in one pass, for longer than this.",
        15.0,
    )
    failover_timeout: float = setting(
        seconds(), "How long a running generation waits for another verifier.", 60.0
    )
    max_streams: int = setting(
        integer(1), "The most generations that are open at once. Others are refused.", 1024
    )
    workers: int = setting(
        integer(1),
        "Serve from this many processes on the same ports. Each holds its own copy of the draft "
        "model and its cache, and an equal share of --max-streams.",
        1,
    )
    reuse_port: bool = setting(
        SWITCH, "Let other processes listen on --listen and --http too, as workers do.", False
    )
    speculation_file: str | None = setting(
        FILE, 'Speculation is off while this file says "off". It is read every second.'
    )
    http: str | None = setting(ADDRESS, "Also serve OpenAI's and Anthropic's APIs here.")
    ignore_unknown_fields: bool = setting(
        SWITCH, "Log and ignore an HTTP request's unknown fields, instead of refusing it.", False
    )
    served_model_name: str | None = setting(
        text("NAME[,...]"),
        "The model's names in the HTTP APIs. Unset: the verifier's --target-model.",
    )
    chat_template: str | None = setting(
        EXISTING_FILE, "A Jinja chat template to use instead of the target's."
    )
    chat_template_kwargs: str | None = setting(
        JSON_OBJECT, "Default variables for the chat template."
    )
    tool_format: str = setting(
        one_of("auto", *_TOOL_FORMATS),
        "How the model writes tool calls. auto detects it from the chat template.",
        "auto",
    )
    reasoning_format: str = setting(
        one_of("auto", "none", "think", "mistral", "seed", "gemma4", "harmony"),
        "How the model marks its reasoning. auto detects it from the chat template, and none leaves "
        "the reasoning in the reply's text.",
        "auto",
    )
    draft_model: str | None = setting(
        text("MODEL"), "A small model with the target's tokenizer, which guesses the next tokens."
    )
    draft_revision: str | None = setting(text("REVISION"), "The draft's commit, tag or branch.")
    draft_device: str | None = setting(
        text(), f"The draft's device: {_DEVICES}", "auto", track_unset=True
    )
    draft_threads: int | None = setting(
        integer(1),
        "The CPU threads of --draft-model. Unset: one for each core, or with --workers one in each.",
    )
    draft_cache_size: int | None = setting(
        SIZE, "The memory of the draft's KV cache.", "1GiB", track_unset=True
    )
    draft_quantization: str | None = setting(
        one_of("auto", "none"),
        "auto runs the draft model in 8 bits on a CPU. It cannot change the output.",
        "auto",
        track_unset=True,
    )
    draft_ahead: str | None = setting(
        one_of("auto", "on", "off"),
        "Keep drafting while the verifier runs a pass. auto does so unless it would slow the "
        "verifier on shared hardware.",
        "auto",
        track_unset=True,
    )
    max_branches: int = setting(
        integer(1, 8),
        "The most children of a guess. 1 drafts chains, and 8 sets no limit.",
        8,
    )
    max_draft_depth: int | None = setting(
        integer(1),
        "The most guesses on one path of a window. Unset: as many as are worth their time.",
    )
    lookup: bool = setting(
        SWITCH, "Use n-gram prompt lookup, which guesses text that has already appeared.", True
    )
    history_lookup: bool = setting(
        SWITCH, "Also guess from earlier replies to requests with the same cache_salt.", False
    )
    history_size: int | None = setting(
        SIZE, "The memory for those replies, at 32 bytes a token.", "64MiB", track_unset=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.served_model_name is not None and not self.http:
            raise StartupError("--served-model-name needs --http")
        if self.ignore_unknown_fields and not self.http:
            raise StartupError("--ignore-unknown-fields needs --http")
        if self.draft_model is None:
            for name in self.settings():
                if name.startswith("draft_") and getattr(self, name) is not None:
                    raise StartupError(f"{flag_name(name)} needs --draft-model")
        if self.history_size is not None:
            self._check_history_size(self.history_size)
        if self.workers > 1:
            self._check_workers()

    def _check_history_size(self, size: int) -> None:
        if not self.history_lookup:
            raise StartupError("--history-size needs --history-lookup")
        if not 1 << 20 <= size <= 8 << 30:
            raise StartupError("--history-size must be from 1MiB to 8GiB")

    def _check_workers(self) -> None:
        if self.max_streams < self.workers:
            raise StartupError("--max-streams must be at least --workers")
        for name, value in (("listen", self.listen), ("http", self.http)):
            address = Address.try_parse(value or "")
            if value and not (address and address.port):
                raise StartupError(f"--workers needs {flag_name(name)} to be a fixed TCP port")

    @property
    def has_proposer(self) -> bool:
        """Whether anything guesses for an ordinary request. If nothing does, no drafter runs."""
        return self.draft_model is not None or self.lookup or self.history_lookup

    def verifier_credentials(self) -> Credentials:
        """Reads what the draft service presents to verifiers, and whom it trusts."""
        arguments = {name: getattr(self, f"verifier_{name}") for name in _VERIFIER_CREDENTIALS}
        try:
            return Credentials(**arguments)
        except (OSError, ValueError) as error:
            raise StartupError(f"the credentials for the verifier: {error}") from error
