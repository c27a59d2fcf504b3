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


def _draft_head(config: dict[str, Any], given: Given, translation: Translation) -> None:
    translation.set("draft_head", _take_text(config, "model"), given)
    if "revision" in config:
        translation.set("draft_head_revision", _take_text(config, "revision"), given)


def _own_mtp_layer(config: dict[str, Any], given: Given, translation: Translation) -> None:
    config.pop("model", None)
    translation.set("draft_head", "mtp", given)


_METHODS: dict[str, Method] = {
    "draft_model": _draft_model,
    "ngram": _lookup,
    "ngram_gpu": _lookup,
    "suffix": _history_lookup,
    "mtp": _own_mtp_layer,
    "eagle3": _draft_head,
    "dflash": _draft_head,
    "dspark": _draft_head,
}


def _take_method(config: dict[str, Any], target: str | None) -> str:
    """Returns the method. As in vLLM, the name of the model may stand for it."""
    model = str(config.get("model", target))
    if model in ("ngram", "[ngram]", "suffix"):
        config.setdefault("method", config.pop("model", model).strip("[]"))
    named = (name for name in ("eagle3", "dflash", "dspark", "eagle") if name in model.lower())
    method = str(config.pop("method", None) or next(named, "draft_model"))
    # Each family has a name of its own, such as deepseek_mtp.
    if method == "mtp" or method.endswith("_mtp"):
        return "mtp" if model == str(target) else "mtp from another checkpoint"
    return method


def speculative_config(given: Given, translation: Translation) -> None:
    """Chooses what guesses: a draft model, a draft head or a lookup, and how deep."""
    config = {key: value for key, value in json_object(given.value).items() if value is not None}
    method = _take_method(
        config, translation.value_of("--model", translation.value_of("--target-model"))
    )
    if method in _METHODS:
        _METHODS[method](config, given, translation)
    else:
        text = f"asks for the method {method!r}, which is not supported. Prompt lookup guesses instead."
        translation.note(given, text, logging.WARNING)
    if "num_speculative_tokens" in config:
        depth = _take_text(config, "num_speculative_tokens")
        translation.set("max_draft_depth", depth, given)
        if "draft_head" in translation.settings:
            translation.set("draft_head_depth", depth, given)
    for key in config:
        reason = _WHY_UNUSED.get(key, "it could change only speed")
        translation.note(given, f"has the key {key!r}, which has no effect: {reason}.")
