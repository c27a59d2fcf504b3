"""Reads config.json, and finds the language model inside a multimodal checkpoint.

A multimodal checkpoint is served as its language model alone. Its towers, which encode images and
audio, are never built, and their weights are never read.
"""

from __future__ import annotations

import copy
import re
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

# The multimodal types whose wrapper does nothing to text but pass it to the language model.
MULTIMODAL_TYPES = (
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "kimi_k25",
    "llama4",
    "mistral3",
    "qwen3_5",
    "qwen3_5_moe",
)
# Renames a multimodal checkpoint's weights to the language model's own names. Each rule applies
# in turn.
LANGUAGE_MODEL_KEYS = {
    r"^model\.language_model\.": "model.",
    r"^language_model\.model\.": "model.",
    r"^language_model\.lm_head": "lm_head",
    r"^language_model\.": "model.",
    # transformers saves Kimi's layers under this name.
    r"^model\.blocks\.": "model.layers.",
}
_TOWER_KEY = re.compile(r"(model\.)?\w*(vision|visual|audio|multi_modal|mm_projector)\w*\.")
# These are published with code of their own, which takes no custom attention function. Each runs on
# transformers' code for the type that it maps to.
_BUILT_IN_TYPES = {"deepseek_v3": "deepseek_v3", "kimi_k2": "deepseek_v3", "kimi_k25": "kimi_k25"}


def read_config(folder: Path, *, trust_remote_code: bool) -> Any:
    """Returns the configuration of the whole checkpoint. It raises whatever transformers raises."""
    stated, _ = PreTrainedConfig.get_config_dict(folder)
    model_type = _BUILT_IN_TYPES.get(stated.get("model_type", ""))
    config: Any
    if model_type:
        for section in (stated, stated.get("text_config") or {}):
            section.pop("auto_map", None)
        config = CONFIG_MAPPING[model_type].from_dict(stated | {"model_type": model_type})
    else:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    # The wrapper's default is not taken, since it is true even for models whose head is separate.
    if is_multimodal(config) and stated.get("tie_word_embeddings"):
        config.get_text_config().tie_word_embeddings = True
    return config


def is_multimodal(config: Any) -> bool:
    return config.model_type in MULTIMODAL_TYPES


def language_model_config(config: Any) -> Any:
    """Returns the configuration of the model that is served: the language model in a wrapper."""
    if not is_multimodal(config):
        return config
    text = copy.deepcopy(config.get_text_config())
    text.architectures = config.architectures
    text.dtype = text.dtype or config.dtype
    if hasattr(config, "transformers_weights"):
        text.transformers_weights = config.transformers_weights
    # The wrapper often has the longer list.
    if eos_token_id := getattr(config, "eos_token_id", None):
        text.eos_token_id = eos_token_id
    if quantization := getattr(config, "quantization_config", None):
        text.quantization_config = quantization
    return text


def is_tower_key(key: str) -> bool:
    """Says whether a multimodal checkpoint's weight belongs to a tower or to its projector."""
    return _TOWER_KEY.match(key) is not None
