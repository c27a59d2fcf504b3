"""The model families whose modules the fast paths may replace.

A family need not be listed to be served: it then keeps transformers' code for these modules.
Modules are matched by class name and not by structure, because a look-alike may clamp or scale
in a way that the start-up check's short prompt does not reveal.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import nn

# The kinds of module that have a fast path, named as their class names end in transformers.
RMS_NORM = "RMSNorm"
MLP = "MLP"
EXPERTS = "Experts"
SCALED_EMBEDDING = "TextScaledWordEmbedding"
# Llama 4's mixture, whose routing weights scale an expert's input and not its output.
INPUT_SCALED_MOE = "Moe"

_LLAMA_STYLE = (RMS_NORM, MLP, EXPERTS)


@dataclass(frozen=True)
class Family:
    """What the fast paths know about one model family."""

    # How its class names begin, as "Llama" does in `LlamaRMSNorm`.
    class_prefix: str
    # The kinds of its modules that compute exactly what the fast paths compute.
    replaceable: tuple[str, ...] = _LLAMA_STYLE
    # Whether the fused decoders, for CPUs and for GPUs, can run its whole forward pass.
    fused_decoder: bool = False


# By the configuration's `model_type`.
FAMILIES = {
    "llama": Family("Llama", fused_decoder=True),
    "mistral": Family("Mistral", fused_decoder=True),
    "qwen2": Family("Qwen2", fused_decoder=True),
    "qwen3": Family("Qwen3", fused_decoder=True),
    "mixtral": Family("Mixtral"),
    "qwen3_moe": Family("Qwen3Moe"),
    "gemma2": Family("Gemma2", replaceable=(SCALED_EMBEDDING,)),
    "gemma3_text": Family("Gemma3", replaceable=(SCALED_EMBEDDING,)),
    "gemma4_text": Family("Gemma4", replaceable=(SCALED_EMBEDDING, RMS_NORM)),
    "deepseek_v3": Family("DeepseekV3"),
    "glm4_moe": Family("Glm4Moe"),
    "gpt_oss": Family("GptOss", replaceable=(RMS_NORM,)),
    "llama4_text": Family("Llama4Text", replaceable=(RMS_NORM, MLP, INPUT_SCALED_MOE)),
    "minimax_m2": Family("MiniMaxM2"),
    "ministral3": Family("Ministral3"),
    # Their norms scale by 1 + weight.
    "qwen3_5_text": Family("Qwen3_5", replaceable=(MLP,)),
    "qwen3_5_moe_text": Family("Qwen3_5Moe", replaceable=(MLP, EXPERTS)),
    "qwen3_next": Family("Qwen3Next", replaceable=(MLP, EXPERTS)),
    "phi3": Family("Phi3", replaceable=(RMS_NORM,)),
}


def replaceable_kind(layer: nn.Module) -> str | None:
    """Returns the kind of `layer`, such as `RMS_NORM`, if a fast path may replace it."""
    # Some of Gemma 4's norms have no weight.
    if not getattr(layer, "with_scale", True):
        return None
    for family in FAMILIES.values():
        for kind in family.replaceable:
            if type(layer).__name__ == family.class_prefix + kind:
                return kind
    return None


def fused_decoder_types() -> list[str]:
    return [model_type for model_type, family in FAMILIES.items() if family.fused_decoder]


def has_fused_decoder(config: Any) -> bool:
    return config.model_type in fused_decoder_types() and config.hidden_act == "silu"


def can_fuse(module: Any) -> bool:
    """Says whether a fused decoder can run the whole of `module`, which a draft head is not."""
    return type(module).__name__.endswith("ForCausalLM") and has_fused_decoder(module.config)
