"""Translates vLLM's --speculative-config. No key of it can change the output here."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from draftwire_cli.vllm.arguments import Given, json_object
from draftwire_cli.vllm.translation import Translation

# Takes the keys that it honours out of the configuration.
Method = Callable[[dict[str, Any], Given, Translation], None]

_WHY_UNUSED = {
    "prompt_lookup_max": "the lookup weighs matches of every length",
    "prompt_lookup_min": "the lookup weighs matches of every length",
    "draft_tensor_parallel_size": "the draft runs on one device, which is --draft-device",
    "draft_sample_method": "the draft shares the target's sampling noise",
    "num_speculative_tokens_per_batch_size": "windows shrink by themselves as the load grows",
    "disable_by_batch_size": "windows shrink by themselves as the load grows",
}


def _take_text(config: dict[str, Any], key: str) -> str:
    if key not in config:
        raise ValueError(f"this method needs {key}")
    return str(config.pop(key))


def _draft_model(config: dict[str, Any], given: Given, translation: Translation) -> None:
    translation.set("draft_model", _take_text(config, "model"), given)
    if "revision" in config:
        translation.set("draft_revision", _take_text(config, "revision"), given)


def _lookup(config: dict[str, Any], given: Given, translation: Translation) -> None:
    translation.set("lookup", True, given)


def _history_lookup(config: dict[str, Any], given: Given, translation: Translation) -> None:
    _lookup(config, given, translation)
    translation.set("history_lookup", True, given)


_METHODS: dict[str, Method] = {
    "draft_model": _draft_model,
    "ngram": _lookup,
    "ngram_gpu": _lookup,
    "suffix": _history_lookup,
}


def _take_method(config: dict[str, Any]) -> str:
    """Returns the method. As in vLLM, `model` may name it instead."""
    if str(config.get("model")) in ("ngram", "[ngram]", "suffix"):
        config.setdefault("method", config.pop("model").strip("[]"))
    return str(config.pop("method", "draft_model"))


def speculative_config(given: Given, translation: Translation) -> None:
    """Chooses what guesses. num_speculative_tokens is --max-draft-depth."""
    config = {key: value for key, value in json_object(given.value).items() if value is not None}
    method = _take_method(config)
    if "num_speculative_tokens" in config:
        translation.set("max_draft_depth", _take_text(config, "num_speculative_tokens"), given)
    if method in _METHODS:
        _METHODS[method](config, given, translation)
    else:
        text = f"asks for the method {method!r}, which is not supported. Prompt lookup guesses instead."
        translation.note(given, text, logging.WARNING)
    for key in config:
        reason = _WHY_UNUSED.get(key, "it could change only speed")
        translation.note(given, f"has the key {key!r}, which has no effect: {reason}.")
