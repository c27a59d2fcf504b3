"""Tiny random checkpoints over one small tokenizer."""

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
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": EOS, "pad_token_id": 0}
    config = AutoConfig.for_model(family, **{**FAMILIES.get(family, _SHAPE), **ids, **overrides})
    model = AutoModelForCausalLM.from_config(config)
    weights, changes = (torch.Generator().manual_seed(value) for value in (seed, 1000))
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=weights)
        values += noise * torch.randn(parameter.shape, generator=changes)
        is_scale = parameter.ndim == 1 and not name.endswith("bias")
        parameter.copy_(1 + 0.1 * values if is_scale else 0.2 * values)
    if nan_token is not None:
        model.get_input_embeddings().weight[nan_token] = torch.nan
    model.to(dtype).save_pretrained(folder)
    tokenizer(tokens, template).save_pretrained(folder)
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": EOS, **(generation or {})})
    )
