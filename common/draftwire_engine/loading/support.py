"""Decides from a model's configuration alone whether the engine can run it, and at what length."""

from __future__ import annotations

import logging
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from draftwire_engine import families
from draftwire_engine.delta_net import layer as delta_net
from draftwire_engine.errors import StartupError
from draftwire_engine.loading import configuration
from draftwire_engine.quantization import formats

logger = logging.getLogger(__name__)

_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
_RECURRENT_TYPES = {"conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba", "recurrent"}
# How the class names of models end whose head scores or labels text. With tied embeddings, such a
# checkpoint would load as a language model without any weight missing.
_OTHER_TASKS = (
    "Classification",
    "ForMaskedLM",
    "ForMultipleChoice",
    "ForQuestionAnswering",
    "RewardModel",
    "RewardModeling",
)


class UnsupportedModelError(StartupError):
    """The engine refuses a model. The message names the model, its type and the reason."""

    def __init__(self, name: str, config: Any, reason: str) -> None:
        super().__init__(f"{name} ({config.model_type}) is not supported: {reason}")


def unsupported_reason(config: Any, remote_class: Any) -> str | None:
    """Returns why no device can run the model, or None."""
    model_class: Any = remote_class or MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if model_class is None and hasattr(config, "vision_config"):
        served = ", ".join(configuration.MULTIMODAL_TYPES)
        return f"it is multimodal, and only these such types are served for text: {served}"
    if config.is_encoder_decoder or model_class is None:
        return "it is not a decoder-only language model"
    for architecture in config.architectures or ():
        if architecture.endswith(_OTHER_TASKS):
            return (
                f"it is a {architecture}, which does not generate text; use a causal language model"
            )
    layer_types = getattr(config.get_text_config(), "layer_types", None) or ()
    has_delta_nets = config.get_text_config().model_type in delta_net.MODEL_TYPES
    served_types = {"full_attention", "linear_attention"} if has_delta_nets else _LAYER_TYPES
    if others := set(layer_types) - served_types:
        names = " and ".join(sorted(others))
        if others & _RECURRENT_TYPES:
            return (
                f"it is recurrent or hybrid: its {names} layers are not the gated delta nets of "
                "Qwen3.5 or Qwen3-Next, which are the only recurrent layers that are implemented"
            )
        return (
            f"it has {names} layers, and only full, sliding and chunked attention are implemented"
        )
    if has_delta_nets and "full_attention" not in layer_types:
        return "it has only recurrent layers, and the cache needs at least one with attention"
    # transformers says so of these because of their delta nets, which the engine replaces.
    if not (model_class.is_backend_compatible() or has_delta_nets):
        return "its code does not take a custom attention function"
    if reason := formats.unsupported_format_reason(config):
        return reason
    if not getattr(config.get_text_config(), "max_position_embeddings", None):
        return "its configuration has no max_position_embeddings"
    return None


def unsupported_invariance_reason(config: Any) -> str | None:
    """Returns why the model's logits cannot be made independent of their batch, or None."""
    if families.has_fused_decoder(config):
        return None
    types = ", ".join(families.fused_decoder_types())
    return f"--batch-invariant holds only for models that run on the fused decoder: {types}"


def check_config(name: str, config: Any, remote_class: Any = None) -> None:
    """Refuses a model that cannot run. `remote_class` is its class, if it comes with remote code."""
    if reason := unsupported_reason(configuration.language_model_config(config), remote_class):
        raise UnsupportedModelError(name, config, reason)


def context_length(config: Any, wanted: int | None = None) -> int:
    """Returns the context length to serve: `wanted`, or by default the model's longest."""
    longest = _longest_context(config)
    if wanted and wanted > longest:
        raise StartupError(
            f"--max-model-len {wanted} is past the model's context of {longest}; "
            "--config-overrides can set max_position_embeddings and rope_parameters"
        )
    return wanted or longest


def _longest_context(config: Any) -> int:
    """Returns the most positions that the model can take, with its RoPE scaling as vLLM reads it."""
    text = config.get_text_config()
    stated = int(text.max_position_embeddings)
    rope = getattr(text, "rope_parameters", None) or {}
    original = int(rope.get("original_max_position_embeddings") or stated)
    match rope.get("rope_type"):
        case "linear" | "yarn":
            # Model cards tell users to add the scaling, and to leave the stated length as it is.
            return max(stated, int(original * (rope.get("factor") or 1)))
        case "longrope":
            logger.warning(
                "The context is limited to %d tokens: past that, longrope would change the "
                "frequencies of every request in a batch.",
                original,
            )
            return original
    return stated
