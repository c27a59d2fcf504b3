"""The flags that several commands share. Each has a DRAFTWIRE_* environment variable.

The services' flags are declared in `draftwire_serving.config`. This module turns them into click
options, and groups them in the order that `--help` shows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from draftwire_serving.config import DraftConfig, ServiceConfig, VerifierConfig, credential_settings
from draftwire_serving.settings import ADDRESS, ADDRESSES, SWITCH, Config, Setting, flag_name

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENVIRONMENT_PREFIX = "DRAFTWIRE_"


def flag(name: str, *declarations: str, **attributes: Any) -> Callable[[F], F]:
    """Returns a click option that also reads the environment variable named after it."""
    words = name.partition("/")[0].removeprefix("--")
    variable = ENVIRONMENT_PREFIX + words.upper().replace("-", "_")
    return click.option(
        name, *declarations, envvar=variable, show_envvar=True, show_default=True, **attributes
    )


def _none_unless_given(context: click.Context, option: click.Parameter, value: Any) -> Any:
    """Lets `--help` show a default, while the config learns that the user gave no value."""
    source = context.get_parameter_source(str(option.name))
    return value if source in (ParameterSource.COMMANDLINE, ParameterSource.ENVIRONMENT) else None


def setting_flag(name: str, declared: Setting, **overrides: Any) -> Callable[[F], F]:
    """Returns the click option for a declared setting. `overrides` are arguments of click's."""
    spelling = flag_name(name)
    attributes: dict[str, Any] = {"help": declared.help}
    if declared.kind is SWITCH:
        spelling += "/" + flag_name(f"no_{name}")
    else:
        attributes |= {"type": declared.kind.parse, "metavar": declared.kind.metavar}
    if declared.default is not None:
        attributes["default"] = declared.default
    if declared.track_unset:
        attributes["callback"] = _none_unless_given
    return flag(spelling, **attributes | overrides)


def _group(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def of(config_class: type[Config], *names: str, **overrides: Any) -> Callable[[F], F]:
    """Returns the flags for the named fields of a config."""
    declared = config_class.settings()
    return _group(*(setting_flag(name, declared[name], **overrides) for name in names))


def fields_of(config_class: type[Config], values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of `values` that are fields of a config."""
    declared = config_class.settings()
    return {name: value for name, value in values.items() if name in declared}


def address_flag(name: str, default: str | None, help_text: str) -> Callable[[F], F]:
    """Returns a flag that takes one HOST:PORT."""
    return flag(name, type=ADDRESS.parse, metavar=ADDRESS.metavar, default=default, help=help_text)


def addresses_flag(name: str, default: str | None, help_text: str) -> Callable[[F], F]:
    """Returns a flag that takes a list of HOST:PORT with commas."""
    return flag(
        name, type=ADDRESSES.parse, metavar=ADDRESSES.metavar, default=default, help=help_text
    )


def credentials(prefix: str, peer: str) -> Callable[[F], F]:
    """Returns a flag for each argument of `Credentials`, for calls to `peer`."""
    declared = credential_settings(peer)
    return _group(*(setting_flag(prefix + name, declared[name]) for name in declared))


def target_model(**overrides: Any) -> Callable[[F], F]:
    """Returns --target-model, which each command requires or defaults, and --target-revision."""
    return _group(
        of(VerifierConfig, "target_model", **overrides), of(VerifierConfig, "target_revision")
    )


def draft_model(**overrides: Any) -> Callable[[F], F]:
    """Returns --draft-model and --draft-revision."""
    return _group(of(DraftConfig, "draft_model", **overrides), of(DraftConfig, "draft_revision"))


logging = _group(
    flag(
        "--log-level",
        type=click.Choice(["debug", "info", "warning", "error"]),
        default="info",
        help="The least severe level to log.",
    ),
    flag(
        "--log-format",
        type=click.Choice(["text", "json"]),
        default="text",
        help="Write each log line as text or as a JSON object.",
    ),
)

serving = of(
    ServiceConfig,
    "metrics_listen",
    "health_listen",
    "tls_cert",
    "tls_key",
    "tls_client_ca",
    "token",
    "extra_tokens",
    "token_file",
    "behind_mesh",
    "grace_period",
    "hang_timeout",
)

loading = of(
    ServiceConfig,
    "graphs",
    "prefix_caching",
    "require_fast_paths",
    "trust_remote_code",
    "allow_pickle",
)

chat_templates = of(
    DraftConfig, "chat_template", "chat_template_kwargs", "tool_format", "reasoning_format"
)

generating = _group(
    of(DraftConfig, "http", "served_model_name", "ignore_unknown_fields"),
    chat_templates,
    of(DraftConfig, "workers", "reuse_port"),
    of(DraftConfig, "max_streams", "stall_timeout", "failover_timeout", "speculation_file"),
    of(DraftConfig, "history_lookup", "history_size"),
)

device = of(VerifierConfig, "device")
dtype = of(VerifierConfig, "dtype")

target_tuning = of(
    VerifierConfig,
    "device",
    "dtype",
    "kv_cache_dtype",
    "batch_invariant",
    "tensor_parallel",
    "max_model_len",
    "config_overrides",
    "generation_config",
    "override_generation_config",
    "fuse",
    "threads",
    "cache_size",
    "memory_fraction",
    "max_running",
    "max_queued",
    "max_batch_rows",
    "max_wait",
    "status_interval",
)

head_tuning = of(VerifierConfig, "draft_head_revision", "draft_head_taps", "draft_head_depth")

verifier_tuning = _group(target_tuning, of(VerifierConfig, "draft_head"), head_tuning)

draft_tuning = of(
    DraftConfig,
    "draft_device",
    "draft_threads",
    "draft_cache_size",
    "draft_quantization",
    "draft_ahead",
    "max_branches",
    "max_draft_depth",
    "lookup",
)
