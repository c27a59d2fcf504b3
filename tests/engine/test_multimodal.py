"""Multimodal checkpoints, as transformers saves them and as they are published, served for text."""

import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from draftwire_engine.errors import StartupError
from draftwire_engine.loading.checkpoint import Checkpoint
from tests.engine.test_models import IDS, assert_equals_stock, load, paged_logits
from tests.support import tiny
from tests.support.quantized import int4, quantized_copy

TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
LLAMA_4_TOWER = {
    "intermediate_size": 64,
    "vision_output_dim": 16,
    "projector_input_dim": 16,
    "projector_output_dim": 16,
}
GEMMA_4_TOWER = {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}
QWEN_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 48,
}
# By the wrapper's type: its language model's type, and its tower's shape.
WRAPPERS = {
    "gemma3": ("gemma3_text", TOWER),
    "gemma4": ("gemma4_text", TOWER | GEMMA_4_TOWER),
    "llama4": ("llama4_text", TOWER | LLAMA_4_TOWER),
    "mistral3": ("ministral3", TOWER | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_5": ("qwen3_5_text", QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_TOWER),
    "kimi_k25": ("deepseek_v3", TOWER),
}


def save_wrapper(folder, model_type, **settings):
    """Saves a tiny multimodal model, and returns its stock logits for IDS."""
    text_type, tower = WRAPPERS[model_type]
    text = tiny.shape_of(text_type) | {"model_type": text_type}
    settings = {"tie_word_embeddings": False} | settings
    config = AutoConfig.for_model(
        model_type, text_config=text, vision_config=copy.deepcopy(tower), **settings
    )
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    tiny.randomise(model)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    with torch.no_grad():
        return model(torch.tensor([IDS]), use_cache=False).logits[0]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_serves(folder, stock_logits):
    torch.testing.assert_close(paged_logits(load(folder)), stock_logits, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("model_type", WRAPPERS)
def test_the_language_model_alone_gives_the_whole_models_logits(tmp_path, model_type, caplog):
    assert_serves(tmp_path, save_wrapper(tmp_path, model_type))
    assert "does not use" not in caplog.text
    checkpoint = Checkpoint.find(str(tmp_path))
    assert checkpoint.config.model_type == WRAPPERS[model_type][0]
    keys = [tensor.key for tensor in checkpoint.stored_tensors]
    assert all("language_model" in key or "lm_head" in key for key in keys)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_each_published_layout_loads_with_tied_embeddings_and_mixed_types(tmp_path, prefix):
    save_wrapper(tmp_path, "mistral3", tie_word_embeddings=True)
    tensors = {}
    for key, tensor in load_file(tmp_path / "model.safetensors").items():
        _, found, rest = key.partition("language_model.")
        name = prefix + rest.removeprefix("model.") if found else key
        tensors[name] = tensor.bfloat16() if tensor.ndim > 1 else tensor.clone()
    assert not any("lm_head" in key for key in tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    stock = AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    with torch.no_grad():
        assert_serves(tmp_path, stock(torch.tensor([IDS])).logits[0])


def test_a_wrapped_language_model_may_be_quantised_as_kimi_is(zoo, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32}
    original = zoo.model("deepseek_v3", **sizes, q_lora_rank=32, v_head_dim=16)
    quantization = int4() | {"ignore": ["lm_head", "re:.*kv_a_proj_with_mqa"]}
    alone = quantized_copy(original, tmp_path / "alone", quantization)
    wrapped = quantized_copy(original, tmp_path / "wrapped", quantization)
    tensors = load_file(f"{alone}/model.safetensors")
    renamed = {f"language_model.{key}": tensor for key, tensor in tensors.items()}
    save_file(renamed, f"{wrapped}/model.safetensors")
    text = json.loads(Path(alone, "config.json").read_text()) | {"model_type": "kimi_k2"}
    config = {"model_type": "kimi_k25", "text_config": text}
    Path(wrapped, "config.json").write_text(json.dumps(config))
    assert_equals_stock(load(wrapped), alone)


@pytest.mark.parametrize("trust_remote_code", [False, True])
def test_kimi_k2_runs_on_transformers_code_for_deepseek(zoo, tmp_path, trust_remote_code):
    original = Checkpoint.find(zoo.model("deepseek_v3", dtype=torch.bfloat16)).folder
    for path in original.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    code = {"AutoConfig": "absent.Config", "AutoModelForCausalLM": "absent.Model"}
    edit_config(tmp_path, model_type="kimi_k2", auto_map=code)
    checkpoint = Checkpoint.find(str(tmp_path), trust_remote_code=trust_remote_code)
    assert checkpoint.config.model_type == "deepseek_v3"
    assert checkpoint.tokenizer().eos_token_id == tiny.EOS
    assert_equals_stock(load(tmp_path), original)


def test_the_wrappers_settings_and_template_reach_the_language_model(tmp_path):
    AutoConfig.for_model("gemma3").save_pretrained(tmp_path)
    quantization = {"quant_method": "fp8"}
    edit_config(tmp_path, eos_token_id=[1, 6], quantization_config=quantization)
    tiny.tokenizer(template=None).save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    checkpoint = Checkpoint.find(str(tmp_path))
    tokenizer = checkpoint.tokenizer()
    assert tokenizer.chat_template == tiny.TEMPLATE
    assert checkpoint.eos_token_ids(tokenizer, 100) == [1, 6, tiny.EOS]
    assert checkpoint.config.quantization_config == quantization
    for overrides in ('{"sliding_window": 9}', '{"text_config": {"sliding_window": 9}}'):
        assert checkpoint.overridden(overrides).config.sliding_window == 9


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("llava", {}, "it is multimodal, and only"),
        ("mistral3", {"text_config": {"model_type": "jamba"}}, "recurrent or hybrid"),
        ("gemma3", {"architectures": ["Gemma3ForSequenceClassification"]}, "does not generate"),
    ],
)
def test_others_are_refused_by_name_from_their_config_alone(tmp_path, model_type, settings, reason):
    AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=rf"\({model_type}\) is not supported: .*{reason}"):
        Checkpoint.find(str(tmp_path))
