"""A cache that is a tenth larger than what the architecture needs holds a full batch."""

import numpy as np
import pytest
import torch

from draftwire_accept import InputBatch, SamplingParams
from draftwire_engine.cache import sizing
from draftwire_engine.cache.blocks import blocks_for
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.cache.spec import CacheSpec, PagedKVSpec
from draftwire_engine.cache.states import StateSpec
from draftwire_engine.errors import StartupError
from draftwire_engine.hybrid_tables import tables_for

BF16 = torch.bfloat16
META = torch.device("meta")
LENGTH = 8192
LOAD = sizing.Load(sequences=16, rows=512)
GUESSES = 2


def layers(count, kv_heads, dim, **window):
    return [PagedKVSpec(kv_heads, kv_heads, dim, dim, BF16, **window)] * count


def spec_of(*groups, states=None):
    return CacheSpec(dict(enumerate(layer for group in groups for layer in group)), states=states)


def key_value_bytes(count, kv_heads, dim, tokens):
    return count * kv_heads * 2 * dim * 2 * tokens


QWEN_3_5 = spec_of(
    layers(8, 4, 256), states=StateSpec(tuple(range(8, 32)), 16, 32, 128, 128, 4, BF16)
)
# Published shapes, each with the bytes that one request of `LENGTH` tokens needs.
MODELS = {
    "Qwen3.5-9B": (
        QWEN_3_5,
        key_value_bytes(8, 4, 256, LENGTH) + 24 * (32 * 128 * 128 * 4 + 3 * 8192 * 2),
    ),
    "Gemma 3 27B": (
        spec_of(layers(10, 16, 128), layers(52, 16, 128, sliding_window=1024)),
        key_value_bytes(10, 16, 128, LENGTH) + key_value_bytes(52, 16, 128, 1024),
    ),
    "gpt-oss-120b": (
        spec_of(layers(18, 8, 64), layers(18, 8, 64, sliding_window=128)),
        key_value_bytes(18, 8, 64, LENGTH) + key_value_bytes(18, 8, 64, 128),
    ),
    "Mistral-7B": (
        spec_of(layers(32, 8, 128, sliding_window=4096)),
        key_value_bytes(32, 8, 128, 4096),
    ),
}


def allocate(spec, cache_bytes, load=LOAD, context=LENGTH):
    max_blocks = load.sequences * blocks_for(context + 256)
    blocks, pools = sizing.divide(spec, cache_bytes, max_blocks, context, load)
    return KVCache(spec, blocks, META, pools)


def tensor_bytes(cache):
    tensors = [*cache.stacks, *cache.window_stacks]
    if cache.states:
        tensors += [tensor for layer in cache.states.layers.values() for tensor in layer]
    return sum(tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize("name", MODELS)
def test_a_full_batch_of_long_requests_fits_within_a_tenth_of_its_need(name):
    spec, request_bytes = MODELS[name]
    cache_bytes = int(1.1 * LOAD.sequences * request_bytes)
    cache = allocate(spec, cache_bytes)
    assert tensor_bytes(cache) == sizing.bytes_for(spec, cache.block_count, cache.pools)
    assert tensor_bytes(cache) <= cache_bytes

    inputs = InputBatch(LOAD.sequences)
    tables = tables_for(cache, inputs)
    for index in range(LOAD.sequences):
        seq = inputs.add(SamplingParams(), [index] * LENGTH, LENGTH, frozenset())
        tables.register(seq, "")
        assert tables.open(seq)
        seqs = np.array([seq])
        for end in np.arange(LOAD.rows, LENGTH + 1, LOAD.rows)[:, None]:
            assert tables.grow(seqs, end).all()
            tables.mark_computed(seqs, end)
        assert tables.grow(seqs, np.array([LENGTH + GUESSES])).all()
    tables.check_integrity()


def test_a_guess_costs_a_fiftieth_of_a_state():
    states = QWEN_3_5.states
    assert states.record_bytes / states.state_bytes < 0.02


@pytest.mark.parametrize("name", ["Gemma 3 27B", "gpt-oss-120b"])
def test_windows_give_way_to_one_long_request_but_keep_half_of_their_blocks(name):
    spec, _ = MODELS[name]
    cache_bytes = 20 << 30
    undivided = cache_bytes // spec.block_bytes
    crowd = sizing.Load(sequences=4096, rows=2048)
    assert allocate(spec, cache_bytes, crowd).pools.window_blocks == undivided
    cache = allocate(spec, cache_bytes, crowd, context=undivided * 24)
    assert cache.block_count >= blocks_for(undivided * 24)
    assert cache.pools.window_blocks >= undivided // 2


def test_a_cache_too_small_for_one_state_is_refused_with_the_size_that_it_needs():
    with pytest.raises(StartupError, match=r"less than one request's recurrent state .*, 59\d{6}"):
        allocate(QWEN_3_5, 40 << 20)
