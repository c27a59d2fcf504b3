"""The recent families against stock transformers, and what each of them caches."""

import pytest
import torch

from draftwire_engine.cache.blocks import BLOCK_SLOTS
from draftwire_engine.cache.spec import PagedKVSpec
from draftwire_engine.cpu import library
from tests.engine.test_models import assert_equals_stock, load
from tests.support.tiny import RECENT_FAMILIES


@pytest.mark.parametrize("family", RECENT_FAMILIES)
def test_on_the_kernels_the_logits_equal_stock(zoo, family, caplog):
    folder = zoo.model(family, dtype=torch.bfloat16)
    with caplog.at_level("INFO", "draftwire_engine"):
        model = load(folder)
    assert "on torch" not in caplog.text
    assert_equals_stock(model, folder)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "gemma4_text", "llama4_text"])
def test_on_the_reference_attention_the_logits_equal_stock(zoo, family, monkeypatch):
    monkeypatch.setenv(library.OVERRIDE, "torch")
    folder = zoo.model(family, dtype=torch.bfloat16)
    assert_equals_stock(load(folder), folder)


def test_a_latent_model_caches_its_latent_and_nothing_else(zoo):
    shape = RECENT_FAMILIES["deepseek_v3"]
    spec = load(zoo.model("deepseek_v3", dtype=torch.bfloat16)).cache_spec
    elements = shape["num_hidden_layers"] * (shape["kv_lora_rank"] + shape["qk_rope_head_dim"])
    assert spec.block_bytes / BLOCK_SLOTS == elements * torch.float32.itemsize


def test_gemma_4_declares_heads_by_layer_and_its_shared_caches(zoo):
    assert load(zoo.model("gemma4_text", dtype=torch.bfloat16)).cache_spec.layers == {
        0: PagedKVSpec(4, 2, 16, 16, torch.float32, sliding_window=8),
        1: PagedKVSpec(4, 1, 32, 32, torch.float32),
        2: PagedKVSpec(4, 2, 16, 16, torch.float32, sliding_window=8, source_layer=0),
        3: PagedKVSpec(4, 1, 32, 32, torch.float32, source_layer=1),
    }


def test_llama_4_declares_its_chunks(zoo):
    layers = load(zoo.model("llama4_text", dtype=torch.bfloat16)).cache_spec.layers
    assert [layer.chunk_size for layer in layers.values()] == [15, 0]
