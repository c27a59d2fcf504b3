"""Works out what a request gets for the options that it leaves unset."""

from __future__ import annotations

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from draftwire.errors import InvalidFieldError
from draftwire.v1.options_pb2 import SamplingOptions
from draftwire_engine.errors import StartupError
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_serving import options
from draftwire_serving.config import VerifierConfig

logger = logging.getLogger(__name__)

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# transformers has no such options, so only an override can set them.
_PENALTY_KEYS = ("presence_penalty", "frequency_penalty")
_LIMIT_KEY = "max_new_tokens"
_OVERRIDABLE_KEYS = (*_SAMPLING_KEYS, *_PENALTY_KEYS, "do_sample", _LIMIT_KEY)
# Keys of generation_config.json that do not change which tokens are chosen.
_INERT_KEYS = {
    "_from_model_config",
    "bos_token_id",
    "cache_implementation",
    "eos_token_id",
    "output_attentions",
    "output_hidden_states",
    "pad_token_id",
    "transformers_version",
    "use_cache",
}
_MAX_INT32 = (1 << 31) - 1


class GenerationDefaults(NamedTuple):
    sampling: SamplingOptions
    # The most tokens in any reply, or 0 for no limit.
    max_output_tokens: int


def generation_defaults(config: VerifierConfig, checkpoint: Checkpoint) -> GenerationDefaults:
    """Returns the defaults of --generation-config, with --override-generation-config on top."""
    stated = _stated_values(config.generation_config, checkpoint)
    defaults = _apply("generation_config.json", stated, options.neutral_sampling(), 0)
    overrides = json.loads(config.override_generation_config or "{}")
    if unknown := sorted(overrides.keys() - set(_OVERRIDABLE_KEYS)):
        raise StartupError(
            f"--override-generation-config cannot set {unknown[0]}; it takes "
            + ", ".join(_OVERRIDABLE_KEYS)
        )
    if overrides.get("do_sample") and stated.get("do_sample") is False:
        overrides.setdefault("temperature", stated.get("temperature", 1.0))
    return _apply("--override-generation-config", overrides, *defaults)


def _stated_values(source: str, checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the values that are applied from a generation_config.json, and warns of the others."""
    applied = {*_SAMPLING_KEYS, "do_sample"}
    if source == "vllm":
        return {}
    if source == "auto":
        values = checkpoint.generation_config()
    else:
        values = replace(checkpoint, folder=Path(source)).generation_config()
        applied.add(_LIMIT_KEY)
    if unused := sorted(values.keys() - applied - _INERT_KEYS):
        advice = f" --override-generation-config can set {_LIMIT_KEY}." * (_LIMIT_KEY in unused)
        logger.warning(
            "generation_config.json sets %s, which is not applied.%s", ", ".join(unused), advice
        )
    return {key: value for key, value in values.items() if key in applied}


def _apply(
    source: str, values: dict[str, Any], sampling: SamplingOptions, max_output_tokens: int
) -> GenerationDefaults:
    try:
        keys = (*_SAMPLING_KEYS, *_PENALTY_KEYS)
        sampling.MergeFrom(SamplingOptions(**{key: values.get(key) for key in keys}))
        # Some checkpoints write -1 for no top-k filter.
        sampling.top_k = max(sampling.top_k, 0)
        if values.get("do_sample") is False:
            sampling.temperature = 0
        options.check_sampling(sampling, vocabulary_size=1)
        if (limit := values.get(_LIMIT_KEY)) is not None:
            if type(limit) is not int or not 1 <= limit <= _MAX_INT32:
                raise ValueError(f"{_LIMIT_KEY} must be a whole number from 1 to {_MAX_INT32}")
            max_output_tokens = limit
    except (InvalidFieldError, TypeError, ValueError) as error:
        raise StartupError(f"{source} has a bad value: {error}") from error
    return GenerationDefaults(sampling, max_output_tokens)
