"""Each layer declares what it caches, and is known by its index."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from draftwire_engine.attention.interface import LayerOptions
from draftwire_engine.attention.reference import TorchAttention
from draftwire_engine.batch import Batch, Segment, synthetic_segment
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.cache.spec import CacheSpec, PagedKVSpec
from draftwire_engine.loading.loader import model_from_module
from tests.engine.test_models import assert_equals_stock, load

CPU = torch.device("cpu")
SMALL = PagedKVSpec(2, 1, 16, 16, torch.float32)
LARGE = PagedKVSpec(4, 2, 32, 8, torch.float32, sliding_window=4)
MIXED = CacheSpec({0: SMALL, 3: LARGE, 7: SMALL})


def test_a_model_declares_each_layers_heads_and_window(zoo):
    assert load(zoo.model("gemma3_text")).cache_spec.layers == {
        0: PagedKVSpec(4, 2, 16, 16, torch.float32, sliding_window=8),
        1: PagedKVSpec(4, 2, 16, 16, torch.float32),
    }


@pytest.mark.parametrize(
    ("layer_indices", "cached_as"),
    [((5, 2), [5, 2]), ((0, 0), [0, 1]), ((None, None), [0, 1]), ((3, None), [0, 1])],
)
def test_layers_are_known_by_index_or_by_call_if_that_does_not_tell_them_apart(
    zoo, layer_indices, cached_as
):
    module = AutoModelForCausalLM.from_pretrained(zoo.model())
    for layer, layer_index in zip(module.model.layers, layer_indices, strict=True):
        layer.self_attn.layer_idx = layer_index
    model = model_from_module(module, CPU, 64)
    assert list(model.cache_spec.layers) == cached_as
    assert_equals_stock(model, zoo.model())


def test_layers_of_different_shapes_take_the_declared_bytes_and_all_move():
    cache = KVCache(MIXED, 2, CPU)
    tensors = [tensor.normal_() for layer in cache.layers.values() for tensor in layer]
    assert sum(tensor.nbytes for tensor in tensors) == 2 * MIXED.block_bytes
    sources = [tensor[1, :, 2].clone() for tensor in tensors]
    cache.move([(18, 5)])
    for tensor, source in zip(tensors, sources, strict=True):
        assert torch.equal(tensor[0, :, 5], source)


def test_a_latent_and_a_shared_cache_are_stored_once():
    latent = PagedKVSpec(4, 1, 48, 32, torch.float32, latent=True)
    spec = CacheSpec({0: latent, 1: SMALL, 2: replace(SMALL, source_layer=1)})
    cache = KVCache(spec, 2, CPU)
    storages = [tensor.untyped_storage() for layer in cache.layers.values() for tensor in layer]
    allocated = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    assert allocated == 2 * spec.block_bytes == 32 * (48 + 16 + 16) * 4
    source = cache.layers[0].keys.normal_()[1, :, 2].clone()
    cache.move([(18, 5)])
    assert torch.equal(cache.layers[0].values[0, :, 5], source[:, :32])


def test_added_layers_come_behind_the_models():
    assert MIXED.with_layers([LARGE, SMALL]).layers == {**MIXED.layers, 8: LARGE, 9: SMALL}


@pytest.mark.parametrize(
    ("reach", "expected"),
    [
        ({}, [0, 0, 0, 0, 0, 0, 0]),
        ({"sliding_window": 3}, [0, 0, 0, 1, 2, 3, 4]),
        ({"chunk_size": 3}, [0, 0, 0, 3, 3, 3, 6]),
    ],
)
def test_a_layer_knows_the_oldest_position_that_it_reads(reach, expected):
    layer = replace(SMALL, **reach)
    assert [layer.first_visible(position) for position in range(7)] == expected
    assert layer.first_visible(np.arange(7)).tolist() == expected


def test_attention_writes_only_the_layer_that_it_is_given():
    cache = KVCache(MIXED, 1, CPU)
    attention = TorchAttention(cache, Batch.of([Segment([0], 0, [0])]))
    key = torch.ones(1, 1, 1, 16)
    attention(7, torch.ones(1, 2, 1, 16), key, key, LayerOptions(1.0, 0, 0.0))
    assert [index for index, layer in cache.layers.items() if layer.keys.any()] == [7]


def test_a_synthetic_segment_fits_its_blocks_and_its_vocabulary():
    window = synthetic_segment(4, 3, context=14, as_guesses=True)
    assert list(window.blocks) == [0, 1]
    assert window.token_ids == [0, 1, 2, 0]
    assert window.trunk == 15
    assert window.positions() == [14, 15, 16, 17]
    assert list(window.logits_indices) == [0, 1, 2, 3]
    assert list(synthetic_segment(4, 3, all_logits=False).logits_indices) == [3]
