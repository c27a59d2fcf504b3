"""The flags that several commands share. Each has a DRAFTWIRE_* environment variable."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from draftwire.config import DraftConfig, VerifierConfig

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


def address(text: str) -> str:
    if "," in text:
        raise ValueError("give one address; put a proxy before several")
    port = text.rpartition(":")[2]
    if not text.startswith("unix:") and not (
        ":" in text and port.isdecimal() and int(port) < 1 << 16
    ):
        raise ValueError(f"{text!r} is not HOST:PORT")
    return text


def address_flag(name: str, default: str, help_text: str) -> Callable[[F], F]:
    return flag(name, type=address, metavar="HOST:PORT", default=default, help=help_text)


_POSITIVE = click.IntRange(min=1)
_DEVICES = "auto, cpu, cuda or cuda:N; torch calls an AMD GPU cuda too."

log_level = flag(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"]),
    default="info",
    help="What to log.",
)


def target_model(**attributes: Any) -> Callable[[F], F]:
    return flag(
        "--target-model", metavar="MODEL", help="A Hugging Face name or a folder.", **attributes
    )


def draft_model(**attributes: Any) -> Callable[[F], F]:
    return flag(
        "--draft-model",
        metavar="MODEL",
        help="A small model with the target's tokenizer.",
        **attributes,
    )


verifier_tuning = _group(
    flag("--device", default=VerifierConfig.device, help=f"The target's device: {_DEVICES}"),
    flag(
        "--dtype",
        type=click.Choice(["auto", "float32", "bfloat16", "float16"]),
        default=VerifierConfig.dtype,
        help="Of activations and cache. auto is float32 on a CPU, and the checkpoint's on a GPU.",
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
        help="The KV cache's memory, such as 1GiB. Unset: 2GiB on a CPU, 80% of what is free on a GPU.",
    ),
    flag(
        "--max-running",
        type=_POSITIVE,
        default=VerifierConfig.max_running,
        help="More requests than this queue.",
    ),
    flag(
        "--max-batch-rows",
        type=_POSITIVE,
        default=VerifierConfig.max_batch_rows,
        help="The most rows in a pass.",
    ),
    flag(
        "--max-wait",
        type=seconds,
        metavar="SECONDS",
        default=VerifierConfig.max_wait,
        help="The longest that a stream may wait for a window.",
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
