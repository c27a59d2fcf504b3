"""Decides how a model is split over tensor-parallel ranks. transformers then does the splitting.

It starts from transformers' plan for the family, and adds three things:

- With more ranks than key heads, several ranks hold a copy of each key head.
- A mixture's experts are dealt out among the ranks, and their outputs are summed.
- gpt-oss, whose plan has no attention, gets that split by heads too.
"""

from __future__ import annotations

import logging
from types import SimpleNamespace
from typing import Any

from transformers.distributed.configuration_utils import DistributedConfig
from transformers.distributed.parallel_utils import (
    ALL_PARALLEL_STYLES,
    replace_layer_number_by_wildcard,
)
from transformers.distributed.tensor_parallel import TensorParallelLayer, UnitColwiseParallel

logger = logging.getLogger(__name__)

_ATTENTION = "layers.*.self_attn"
_KEY_PROJECTION = f"{_ATTENTION}.k_proj"
_VALUE_PROJECTION = f"{_ATTENTION}.v_proj"
_COPIED_HEADS = "draftwire_copied_heads"
# After a projection of one of these styles, every rank has all heads.
_GATHERING_STYLES = ("colwise_gather_output", "colwise_rep")
# The styles that split a weight have one of these in their names.
_SPLITTING_WORDS = ("colwise", "rowwise", "grouped_gemm")
# The rules that a family's plan lacks.
_EXTRA_RULES = {
    "gpt_oss": {
        _ATTENTION: "local_params",
        f"{_ATTENTION}.sinks": "colwise",
        f"{_ATTENTION}.q_proj": "colwise",
        _KEY_PROJECTION: "colwise",
        _VALUE_PROJECTION: "colwise",
        f"{_ATTENTION}.o_proj": "rowwise",
    },
}


class _AttentionWithCopiedHeads(TensorParallelLayer):
    """The style of an attention layer whose key heads may be fewer than the ranks.

    transformers applies it before the styles of the layer's projections.
    """

    def install_forward(self, module: Any, mesh: Any, **context: Any) -> Any:
        num_kv_heads = context["config"].num_attention_heads // module.num_key_value_groups
        # A copy of a key head serves only the query heads on its own rank.
        module.num_key_value_groups //= max(1, mesh.size() // num_kv_heads)
        for projection in module.children():
            projection.attention_head_dim = module.head_dim
        if hasattr(module, "sinks"):
            return ALL_PARALLEL_STYLES["local_params"].install_forward(module, mesh)
        return module


class _CopiedHeads(UnitColwiseParallel):
    """The style of a key or value projection that gives each rank whole heads, copied if need be.

    transformers' own style takes one head size for all layers, which Gemma 4 does not have.
    """

    def shard_param(self, module: Any, param: str, mesh: Any, **context: Any) -> None:
        context["config"] = SimpleNamespace(head_dim=module.attention_head_dim)
        super().shard_param(module, param, mesh, **context)  # type: ignore[no-untyped-call]


ALL_PARALLEL_STYLES.register("draftwire_attention", _AttentionWithCopiedHeads())  # type: ignore[arg-type]
ALL_PARALLEL_STYLES.register(_COPIED_HEADS, _CopiedHeads())  # type: ignore[arg-type]


def _family_plan(text: Any) -> dict[str, str]:
    return {**(text.base_model_tp_plan or {}), **_EXTRA_RULES.get(text.model_type, {})}


def _key_head_counts(text: Any) -> set[int]:
    layers = text.per_layer_config if text.is_heterogeneous else [text]
    return {
        getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads for layer in layers
    }


def splits_heads(config: Any) -> bool:
    """Says whether each rank attends with a share of the heads. Otherwise each has them all."""
    plan = _family_plan(config.get_text_config())
    style = plan.get(_KEY_PROJECTION) or plan.get(f"{_ATTENTION}.qkv_proj")
    return style not in _GATHERING_STYLES


def shard_count(weight_name: str, plan: dict[str, str], config: Any, ranks: int) -> int:
    """Returns into how many different parts a model's whole `plan` cuts one of its weights."""
    name = replace_layer_number_by_wildcard(weight_name)
    style = plan.get(name) or plan.get(name.rpartition(".")[0], "")
    if style == _COPIED_HEADS:
        return min(_key_head_counts(config.get_text_config()))
    return ranks if any(word in style for word in _SPLITTING_WORDS) else 1


def _expert_count(text: Any) -> int:
    """Returns the number of experts in a layer, or 0 if transformers cannot deal any out."""
    count = getattr(text, "num_local_experts", None) or getattr(text, "num_experts", None)
    return int(count or 0) if text.base_model_ep_plan else 0


def unsupported_sharding_reason(config: Any, ranks: int) -> str | None:
    """Returns why the model cannot be sharded over `ranks` tensor-parallel ranks, or None."""
    if ranks == 1:
        return None
    text = config.get_text_config()
    plan = _family_plan(text)
    if not plan:
        return "transformers has no tensor-parallel plan for it"
    if not splits_heads(config):
        return None
    can_copy = plan.get(_KEY_PROJECTION) == "colwise"
    for count in sorted(_key_head_counts(text)):
        if count % ranks and not (can_copy and ranks % count == 0):
            reason = f"--tensor-parallel {ranks} does not divide its {count} key heads"
            return f"{reason}, and is not a multiple of them" if can_copy else reason
    if text.num_attention_heads % ranks:
        return (
            f"--tensor-parallel {ranks} does not divide its {text.num_attention_heads} query heads"
        )
    return None


def plan_sharding(config: Any, ranks: int) -> DistributedConfig:
    """Writes the plan into `config`, and returns the matching argument for `from_pretrained`."""
    text = config.get_text_config()
    plan = _family_plan(text)
    if plan.get(_KEY_PROJECTION) == "colwise" and min(_key_head_counts(text)) < ranks:
        plan[_ATTENTION] = "draftwire_attention"
        plan[_KEY_PROJECTION] = _COPIED_HEADS
        plan[_VALUE_PROJECTION] = _COPIED_HEADS
    text.base_model_tp_plan = plan

    experts = _expert_count(text)
    if experts % ranks:
        logger.warning(
            "--tensor-parallel %d does not divide the %d experts, so every rank holds them all.",
            ranks,
            experts,
        )
    if not experts or experts % ranks:
        return DistributedConfig(tp_size=ranks)
    # Every rank runs its experts on the whole batch. No size is read back, so graphs can capture it.
    return DistributedConfig(tp_size=ranks, ep_size=ranks, ep_implementation="all_reduce")
