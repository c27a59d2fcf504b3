"""Tiny random checkpoints over one small tokenizer."""

import copy
import json
import string
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIALS = ["<unk>", "<open>", "<close>"]
TOKENS = SPECIALS + list(string.ascii_letters + string.digits + string.punctuation + " \n")
VOCABULARY, EOS = len(TOKENS), 2
TEMPLATE = (
    "{% for m in messages %}<open>{{ m.role }}\n{{ m.content }}<close>{% endfor %}"
    "{% if add_generation_prompt %}<open>assistant\n{% endif %}"
)
PROMPT = [5, 40, 17, 62, 9, 33, 71, 5, 28]

_SHAPE = {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
}
FAMILIES = {
    "llama": _SHAPE,
    "qwen2": _SHAPE,
    "qwen3": _SHAPE,
    "mistral": {**_SHAPE, "sliding_window": 8},
    "gemma2": {
        **_SHAPE,
        "sliding_window": 8,
        "attn_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 9,
        "tie_word_embeddings": False,
    },
    "gemma3_text": {
        **_SHAPE,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 9,
        "tie_word_embeddings": False,
    },
    "mixtral": {**_SHAPE, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {
        **_SHAPE,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
    },
    "gpt2": {
        "n_embd": 64,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 512,
        "scale_attn_by_inverse_layer_idx": True,
    },
}
_ROUTED = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# Whatever depends on position does so within a test's few dozen tokens.
RECENT_FAMILIES = {
    "gpt_oss": {
        **_SHAPE,
        **_LOCAL_EXPERTS,
        "sliding_window": 8,
        "swiglu_limit": 1.5,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 16,
        },
    },
    "deepseek_v3": {
        **_SHAPE,
        **_ROUTED,
        "num_key_value_heads": 4,
        "kv_lora_rank": 32,
        "q_lora_rank": 24,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 20,
        "v_head_dim": 12,
    },
    "gemma4_text": {
        **_SHAPE,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": 8,
        "global_head_dim": 32,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": False,
    },
    "llama4_text": {
        **_SHAPE,
        **_LOCAL_EXPERTS,
        "intermediate_size_mlp": 56,
        "interleave_moe_layer_step": 2,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 15,
        "floor_scale": 4,
        "attn_scale": 0.5,
    },
    "glm4_moe": {**_SHAPE, **_ROUTED, "use_qk_norm": True, "attention_bias": True},
    "minimax_m2": {**_SHAPE, **_LOCAL_EXPERTS, "rotary_dim": 8},
    "ministral3": {
        **_SHAPE,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 64.0,
            "original_max_position_embeddings": 8,
            "llama_4_scaling_beta": 0.5,
        },
    },
    "phi3": {**_SHAPE, "sliding_window": 8},
}
_DELTA_NETS = {
    **_SHAPE,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 8,
}
_SHARED_EXPERT = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 16,
}
HYBRID_FAMILIES = {
    "qwen3_5_text": _DELTA_NETS,
    "qwen3_5_moe_text": {**_DELTA_NETS, **_SHARED_EXPERT},
    "qwen3_next": {**_DELTA_NETS, **_SHARED_EXPERT},
}


def tokenizer(tokens=TOKENS, template=TEMPLATE):
    vocabulary = {token: index for index, token in enumerate(tokens) if token is not None}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(SPECIALS)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<close>", chat_template=template
    )


def text_of(token_ids):
    return "".join(TOKENS[token] for token in token_ids if token >= len(SPECIALS))


class Zoo:
    def __init__(self, root: Path):
        self._root, self._made = root, {}

    def model(self, family="llama", **options):
        key = repr((family, sorted(options.items())))
        if key not in self._made:
            self._made[key] = str(self._root / f"{family}-{len(self._made)}")
            _save(Path(self._made[key]), family, **options)
        return self._made[key]


def shape_of(family):
    """Returns the settings of a family's tiny configuration."""
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": EOS, "pad_token_id": 0}
    return copy.deepcopy((FAMILIES | RECENT_FAMILIES | HYBRID_FAMILIES).get(family, _SHAPE)) | ids


@torch.no_grad()
def randomise(model, seed=0, noise=0.0):
    """Gives a model random weights, its norms' included."""
    weights, changes = (torch.Generator().manual_seed(value) for value in (seed, 1000))
    # Some trained weights are buffers, such as the bias of DeepSeek's router.
    buffers = [
        (name, buffer) for name, buffer in model.named_buffers() if name in model.state_dict()
    ]
    for name, parameter in [*model.named_parameters(), *buffers]:
        values = torch.randn(parameter.shape, generator=weights)
        values += noise * torch.randn(parameter.shape, generator=changes)
        is_scale = parameter.ndim == 1 and not name.endswith("bias")
        parameter.copy_(1 + 0.1 * values if is_scale else 0.2 * values)
        if name.endswith("A_log"):
            # A delta net's heads then remember for dozens of tokens, so a wrong state shows.
            parameter.copy_(values - 4)


@torch.no_grad()
def _save(
    folder,
    family,
    seed=0,
    noise=0.0,
    dtype=torch.float32,
    tokens=TOKENS,
    template=TEMPLATE,
    generation=None,
    nan_token=None,
    **overrides,
):
    """`noise` makes a near copy of the model of that seed: a draft that is often right."""
    config = AutoConfig.for_model(family, **shape_of(family) | copy.deepcopy(overrides))
    model = AutoModelForCausalLM.from_config(config)
    randomise(model, seed, noise)
    if nan_token is not None:
        model.get_input_embeddings().weight[nan_token] = torch.nan
    model.to(dtype).save_pretrained(folder)
    tokenizer(tokens, template).save_pretrained(folder)
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": EOS, **(generation or {})})
    )
