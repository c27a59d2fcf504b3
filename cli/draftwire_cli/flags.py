"""The flags that several commands share. Each has a DRAFTWIRE_* environment variable."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from draftwire.transport import split_addresses
from draftwire_serving.config import DraftConfig, ServiceConfig, VerifierConfig

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENVIRONMENT_PREFIX = "DRAFTWIRE_"


def flag(name: str, *declarations: str, **attributes: Any) -> Callable[[F], F]:
    variable = ENVIRONMENT_PREFIX + name.partition("/")[0].removeprefix("--").upper().replace(
        "-", "_"
    )
    return click.option(
        name, *declarations, envvar=variable, show_envvar=True, show_default=True, **attributes
    )


def _group(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def byte_size(text: str | int) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(text).strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 512MiB or 2GiB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def seconds(text: str | float) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(f"{text!r} is not a number of seconds")
    return float(text)


def share(text: str | float) -> float:
    if not 0 < float(text) <= 1:
        raise ValueError(f"{text!r} is not above 0 and at most 1")
    return float(text)


def json_object(text: str) -> str:
    if not isinstance(json.loads(text), dict):
        raise ValueError(f"{text!r} is not a JSON object")
    return text


def _at_least(shortest: float) -> Callable[[str | float], float]:
    def checked(text: str | float) -> float:
        if seconds(text) < shortest:
            raise ValueError(f"must be at least {shortest:g} seconds")
        return float(text)

    return checked


def address(text: str) -> str:
    port = text.rpartition(":")[2]
    is_host_and_port = ":" in text and "," not in text and port.isdecimal() and int(port) < 1 << 16
    if not (is_host_and_port or text.startswith(("unix:", "ipv4:", "ipv6:"))):
        raise ValueError(f"{text!r} is not HOST:PORT")
    return text


def addresses(text: str) -> str:
    return ",".join(map(address, split_addresses(text)))


def address_flag(name: str, default: str | None, help_text: str) -> Callable[[F], F]:
    return flag(name, type=address, metavar="HOST:PORT", default=default, help=help_text)


def addresses_flag(name: str, default: str | None, help_text: str) -> Callable[[F], F]:
    return flag(name, type=addresses, metavar="HOST:PORT[,...]", default=default, help=help_text)


def _file_flag(name: str, help_text: str) -> Callable[[F], F]:
    return flag(name, type=click.Path(exists=True, dir_okay=False), help=help_text)


def _seconds_flag(
    name: str, default: float, help_text: str, shortest: float = 0
) -> Callable[[F], F]:
    return flag(name, type=_at_least(shortest), metavar="SECONDS", default=default, help=help_text)


_POSITIVE = click.IntRange(min=1)
_DEVICES = "auto, cpu, cuda or cuda:N; torch calls an AMD GPU cuda too."

logging = _group(
    flag(
        "--log-level",
        type=click.Choice(["debug", "info", "warning", "error"]),
        default="info",
        help="What to log.",
    ),
    flag("--log-format", type=click.Choice(["text", "json"]), default="text", help="How to log."),
)

serving = _group(
    address_flag("--metrics-listen", None, "Serve Prometheus metrics here."),
    address_flag("--health-listen", None, "Also serve gRPC health here, without TLS."),
    _file_flag("--tls-cert", "Serve TLS with this PEM certificate chain."),
    _file_flag("--tls-key", "Its PEM key."),
    _file_flag("--tls-client-ca", "Require client certificates from these authorities."),
    flag("--token", help="Require this bearer token. Prefer the variable, which ps does not show."),
    _file_flag("--token-file", "Require one of the bearer tokens in this file, one to a line."),
    flag(
        "--behind-mesh/--no-behind-mesh", help="A mesh does TLS and access control, so do not warn."
    ),
    _seconds_flag(
        "--grace-period", ServiceConfig.grace_period, "How long streams may run on after SIGTERM."
    ),
    _seconds_flag(
        "--hang-timeout", ServiceConfig.hang_timeout, "A longer step fails liveness.", shortest=0.1
    ),
)

loading = _group(
    flag(
        "--graphs/--no-graphs",
        default=ServiceConfig.graphs,
        help="On a GPU, replay passes of up to 256 rows from captured graphs.",
    ),
    flag(
        "--require-fast-paths/--no-require-fast-paths",
        help="Do not start if a fast path is missing or fails its check.",
    ),
    flag("--trust-remote-code/--no-trust-remote-code", help="Run a checkpoint's own Python code."),
    flag(
        "--allow-pickle/--no-allow-pickle", help="Load pickled weights if there are no safetensors."
    ),
)


def credentials(prefix: str, peer: str) -> Callable[[F], F]:
    """The arguments of `Credentials`."""
    return _group(
        flag(
            f"--{prefix}tls/--no-{prefix}tls", help=f"Use TLS with {peer}. The next four imply it."
        ),
        _file_flag(f"--{prefix}tls-ca", "Trust these authorities instead of the public ones."),
        flag(
            f"--{prefix}tls-name", metavar="NAME", help="The name that its certificate must have."
        ),
        _file_flag(f"--{prefix}client-cert", "Present this PEM certificate."),
        _file_flag(f"--{prefix}client-key", "Its PEM key."),
        flag(f"--{prefix}token", help=f"The bearer token for {peer}."),
        _file_flag(f"--{prefix}token-file", "A file whose first line is that token."),
    )


chat_templates = _group(
    _file_flag("--chat-template", "A Jinja template to use instead of the target's."),
    flag(
        "--chat-template-kwargs",
        type=json_object,
        metavar="JSON",
        help="Default variables for the template.",
    ),
    flag(
        "--tool-format",
        type=click.Choice(["auto", "hermes", "llama3"]),
        default=DraftConfig.tool_format,
        help="How the model writes tool calls. auto reads that off the template.",
    ),
)

generating = _group(
    address_flag("--http", None, "Also serve the OpenAI API here."),
    flag(
        "--served-model-name",
        metavar="NAME[,...]",
        help="The model's names in that API. Unset: the verifier's --target-model.",
    ),
    chat_templates,
    flag(
        "--max-streams",
        type=_POSITIVE,
        default=DraftConfig.max_streams,
        help="More generations than this are refused.",
    ),
    _seconds_flag(
        "--stall-timeout",
        DraftConfig.stall_timeout,
        "Leave a verifier that is silent, or in one pass, for longer.",
        shortest=0.2,
    ),
    _seconds_flag(
        "--failover-timeout",
        DraftConfig.failover_timeout,
        "How long a running generation waits for another verifier.",
    ),
    flag(
        "--speculation-file",
        type=click.Path(dir_okay=False),
        help="While this file says off, all decoding is plain. It is read every second.",
    ),
)


def target_model(**attributes: Any) -> Callable[[F], F]:
    return _group(
        flag(
            "--target-model", metavar="MODEL", help="A Hugging Face name or a folder.", **attributes
        ),
        flag("--target-revision", metavar="REVISION", help="Its commit, tag or branch."),
    )


def draft_model(**attributes: Any) -> Callable[[F], F]:
    help_text = "A small model with the target's tokenizer."
    return _group(
        flag("--draft-model", metavar="MODEL", help=help_text, **attributes),
        flag("--draft-revision", metavar="REVISION", help="Its commit, tag or branch."),
    )


device = flag("--device", default=VerifierConfig.device, help=f"The target's device: {_DEVICES}")
dtype = flag(
    "--dtype",
    type=click.Choice(["auto", "float32", "bfloat16", "float16"]),
    default=VerifierConfig.dtype,
    help="Of activations and cache. auto is float32 on a CPU, and the checkpoint's on a GPU.",
)

verifier_tuning = _group(
    device,
    dtype,
    flag(
        "--tensor-parallel",
        type=_POSITIVE,
        default=VerifierConfig.tensor_parallel,
        help="Shard the target over this many GPUs, from --device on.",
    ),
    flag("--max-model-len", type=_POSITIVE, help="A shorter context than the model's."),
    flag(
        "--config-overrides",
        type=json_object,
        metavar="JSON",
        help="An object to merge into the target's config.json.",
    ),
    flag(
        "--fuse/--no-fuse",
        default=VerifierConfig.fuse,
        help="On a CPU, run a Llama-shaped target as one native call instead of transformers' code.",
    ),
    flag("--threads", type=_POSITIVE, help="The target's CPU threads. Unset: one for each core."),
    flag(
        "--cache-size",
        type=byte_size,
        metavar="SIZE",
        help="The KV cache's memory, such as 1GiB. Unset: 2GiB on a CPU; on a GPU, see the next.",
    ),
    flag(
        "--memory-fraction",
        type=share,
        metavar="SHARE",
        default=VerifierConfig.memory_fraction,
        help="The share of each GPU's memory for the target's weights, passes and cache.",
    ),
    flag(
        "--max-running",
        type=_POSITIVE,
        default=VerifierConfig.max_running,
        help="More requests than this queue.",
    ),
    flag(
        "--max-queued",
        type=click.IntRange(min=0),
        default=VerifierConfig.max_queued,
        help="More requests than this, beyond --max-running, are refused.",
    ),
    flag(
        "--max-batch-rows",
        type=_POSITIVE,
        default=VerifierConfig.max_batch_rows,
        help="The most rows in a pass.",
    ),
    _seconds_flag(
        "--max-wait", VerifierConfig.max_wait, "The longest that a stream may wait for a window."
    ),
)

draft_tuning = _group(
    flag(
        "--draft-device", default=DraftConfig.draft_device, help=f"The draft's device: {_DEVICES}"
    ),
    flag(
        "--draft-threads", type=_POSITIVE, help="The draft's CPU threads. Unset: one for each core."
    ),
    flag(
        "--draft-cache-size",
        type=byte_size,
        metavar="SIZE",
        default=f"{DraftConfig.draft_cache_size >> 30}GiB",
        help="The memory of the draft's KV cache.",
    ),
    flag(
        "--draft-quantization",
        type=click.Choice(["auto", "none"]),
        default=DraftConfig.draft_quantization,
        help="auto runs the draft in 8 bits on a CPU. It cannot change the output.",
    ),
    flag(
        "--draft-ahead",
        type=click.Choice(["auto", "on", "off"]),
        default=DraftConfig.draft_ahead,
        help="Draft while a pass runs. auto does so when that takes nothing from the verifier.",
    ),
    flag(
        "--max-branches",
        type=click.IntRange(1, 8),
        default=DraftConfig.max_branches,
        help="The most guesses for one position of a path. 1 drafts chains.",
    ),
    flag(
        "--lookup/--no-lookup",
        default=DraftConfig.lookup,
        help="Guess repeats of the prompt and the output.",
    ),
)


def fields_of(config_class: type, values: Mapping[str, Any]) -> dict[str, Any]:
    names = {field.name for field in dataclasses.fields(config_class)}
    return {name: value for name, value in values.items() if name in names}
