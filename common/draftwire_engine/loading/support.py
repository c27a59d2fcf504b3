"""Which models the engine can run, judged from their configuration."""

from __future__ import annotations

import logging
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from draftwire_engine.errors import StartupError
from draftwire_engine.quantization import fp8

logger = logging.getLogger(__name__)

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_RECURRENT_TYPES = {"conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba", "recurrent"}


class UnsupportedModelError(StartupError):
    def __init__(self, name: str, config: Any, reason: str) -> None:
        super().__init__(f"{name} ({config.model_type}) is not supported: {reason}")


def _objection(config: Any, own_class: Any) -> str | None:
    model_class: Any = own_class or MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if config.is_encoder_decoder or model_class is None:
        return "it is not a decoder-only language model"
    layer_types = getattr(config.get_text_config(), "layer_types", None) or ()
    if others := set(layer_types) - _LAYER_TYPES:
        names = " and ".join(sorted(others))
        if others & _RECURRENT_TYPES:
            return (
                f"it is recurrent or hybrid: its {names} layers cannot roll back a rejected guess"
            )
        return f"it has {names} layers, and only full and sliding attention are implemented"
    if not model_class.is_backend_compatible():
        return "its code does not take a custom attention function"
    if objection := fp8.format_objection(config):
        return objection
    if not getattr(config.get_text_config(), "max_position_embeddings", None):
        return "its configuration has no max_position_embeddings"
    return None


def check_config(name: str, config: Any, own_class: Any = None) -> None:
    """`own_class` is the model's class, if the checkpoint brings its own code."""
    if reason := _objection(config, own_class):
        raise UnsupportedModelError(name, config, reason)


def context_length(config: Any, wanted: int | None = None) -> int:
    longest = _longest_context(config)
    if wanted and wanted > longest:
        raise StartupError(
            f"--max-model-len {wanted} is past the model's context of {longest}; "
            "--config-overrides can set max_position_embeddings and rope_parameters"
        )
    return wanted or longest


def _longest_context(config: Any) -> int:
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return int(text.max_position_embeddings)
    length = int(rope["original_max_position_embeddings"])
    logger.warning(
        "The context is limited to %d tokens: past that, longrope would change the frequencies of "
        "every request in a batch.",
        length,
    )
    return length


def expected_sliding_layers(config: Any) -> int:
    """How many layers the configuration gives a window shorter than the context."""
    text = config.get_text_config()
    window = getattr(text, "sliding_window", None)
    if not window or window >= text.max_position_embeddings:
        return 0
    return list(getattr(text, "layer_types", None) or ()).count("sliding_attention")
