"""Writes calls in a dialect, for a template that cannot print them, and as the example in a prompt."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from draftwire_draft.text.chat.formats.dialects import (
    GEMMA_QUOTE,
    INDEX,
    Arguments,
    Dialect,
    GemmaArguments,
    JsonArguments,
    PythonArguments,
    TaggedArguments,
)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _gemma_value(value: Any) -> str:
    if isinstance(value, str):
        return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma_value, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma_value(value[key])}" for key in value) + "}"
    return _as_json(value)


def _arguments(syntax: Arguments, arguments: Any) -> str:
    if not isinstance(arguments, dict):
        # A model's malformed call has come back in the history.
        return str(arguments)
    match syntax:
        case JsonArguments():
            return _as_json(arguments)
        case GemmaArguments():
            return _gemma_value(arguments)
        case PythonArguments():
            return ", ".join(f"{key}={_as_json(value)}" for key, value in arguments.items())
        case TaggedArguments(before_key, after_key, after_value, padding):
            texts = {k: v if isinstance(v, str) else _as_json(v) for k, v in arguments.items()}
            return "".join(
                f"{before_key}{key}{after_key}{padding}{text}{padding}{after_value}\n"
                for key, text in texts.items()
            )


def write_calls(dialect: Dialect, functions: Sequence[dict[str, Any]]) -> str:
    """Returns one turn's calls. Each function has a `name` and `arguments`."""
    pieces = [dialect.opening]
    for index, function in enumerate(functions):
        pieces += (
            dialect.later if index else dialect.first,
            function["name"],
            dialect.after_name[0].replace(INDEX, str(index)),
            _arguments(dialect.arguments, function["arguments"]),
            dialect.after_arguments[0],
        )
    return "".join(pieces) + dialect.closing
