import random

import pytest
import torch
import torch.nn.functional as F

from draftwire_engine.attention.interface import LayerOptions
from draftwire_engine.attention.reference import TorchAttention
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache.blocks import blocks_for
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.cache.spec import CacheSpec, PagedKVSpec
from draftwire_engine.cpu.attention import NativeAttention
from draftwire_engine.cpu.layers import RMSNorm
from draftwire_engine.cpu.matrix import Matrix
from draftwire_engine.memory import Arena

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def seeded_on_two_threads():
    torch.manual_seed(0)
    torch.set_num_threads(2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
def test_products_equal_float64_at_any_shape(kernels, dtype, gated):
    rng = random.Random(0)
    arena = Arena()
    for rows in [*range(15), 25, 70]:
        inputs = rng.randint(1, 130)
        outputs = 2 * rng.randint(1, 60)
        weight = torch.randn(outputs, inputs).to(dtype)
        x = torch.randn(rows, inputs)
        bias = torch.randn(outputs) if rows % 2 else torch.zeros(outputs)
        expected = F.linear(x.double(), weight.double(), bias.double())
        if gated:
            gate, up = expected.chunk(2, dim=-1)
            expected = F.silu(gate) * up
        ours = Matrix(kernels, arena, weight, bias if rows % 2 else None, gated=gated)(x)
        torch.testing.assert_close(ours.double(), expected, rtol=1e-4, atol=3e-4)
        if gated:
            pair = tuple(projection.clone() for projection in weight.chunk(2))
            of_pair = Matrix(kernels, arena, pair, bias if rows % 2 else None, gated=True)(x)
            assert torch.equal(of_pair, ours)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_weight_widens_exactly(kernels, dtype):
    weights = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    ours = Matrix(kernels, Arena(), weights[:, None])(torch.ones(1, 1))[0]
    torch.testing.assert_close(ours, weights.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("quantise", [False, True])
def test_a_row_has_the_same_bits_alone_in_a_batch_and_on_one_thread(kernels, quantise):
    matrix = Matrix(kernels, Arena(), torch.randn(200, 300).bfloat16(), quantise=quantise)
    x = torch.randn(29, 300)
    together = matrix(x)
    torch.set_num_threads(1)
    assert torch.equal(torch.cat([matrix(row[None]) for row in x]), together)


def test_eight_bit_products_are_close_even_beside_an_outlier(kernels):
    weight = torch.randn(70, 333)
    x = torch.randn(9, 333)
    weight[:, 5] = 0
    x[:, 5] = 30
    x[8] = 0
    error = Matrix(kernels, Arena(), weight, quantise=True)(x) - x @ weight.T
    assert error.norm() < 0.04 * (x @ weight.T).norm()
    assert not error[8].any()


def test_rms_norm(kernels):
    weight = torch.randn(53)
    x = torch.randn(2, 20, 53)
    torch.testing.assert_close(
        RMSNorm(kernels, weight, 1e-3)(x), F.rms_norm(x, (53,), weight, 1e-3)
    )


def random_segments(rng):
    free = rng.sample(range(24), 24)
    segments = []
    for _ in range(rng.randint(1, 3)):
        trunk = rng.randint(1, 70)
        nodes = rng.choice([0, 3, 20])
        first_slot = rng.randrange(trunk + nodes)
        parents = [rng.randint(max(-1, node - 3), node - 1) for node in range(nodes)]
        blocks = [free.pop() for _ in range(blocks_for(trunk + nodes))]
        segments.append(Segment(blocks, first_slot, [0] * (trunk + nodes - first_slot), parents))
    return segments


def test_native_attention_equals_masked_sdpa(kernels):
    for seed in range(120):
        rng = random.Random(seed)
        kv_heads = rng.randint(1, 3)
        group = rng.choice([1, 3, 4])
        dim = rng.choice([16, 48, 80])
        latent = rng.random() < 0.25
        key_dim = dim + (16 if latent else rng.choice([0, 0, 6]))
        window, chunk = rng.choice([(0, 0), (1, 0), (5, 0), (20, 0), (0, 1), (0, 7), (0, 32)])
        sinks = rng.choice([None, 4 * torch.randn(kv_heads * group)])
        options = LayerOptions(0.3, window, rng.choice([0, 1.5]), chunk, sinks)
        batch = Batch.of(random_segments(rng))
        layer = PagedKVSpec(kv_heads * group, kv_heads, key_dim, dim, torch.float32, latent=latent)
        spec = CacheSpec({0: layer})
        ours = KVCache(spec, 24, torch.device("cpu"))
        theirs = KVCache(spec, 24, torch.device("cpu"))
        theirs.layers[0].keys.copy_(ours.layers[0].keys.normal_())
        theirs.layers[0].values.copy_(ours.layers[0].values.normal_())
        inputs = [
            torch.randn(1, len(batch.token_ids), *shape).transpose(1, 2)
            for shape in ((kv_heads * group, key_dim), (kv_heads, key_dim), (kv_heads, dim))
        ]
        torch.testing.assert_close(
            NativeAttention(kernels, ours, batch)(0, *inputs, options),
            TorchAttention(theirs, batch)(0, *inputs, options),
            rtol=1e-4,
            atol=1e-4,
        )
        assert torch.equal(ours.layers[0].keys, theirs.layers[0].keys)
        assert torch.equal(ours.layers[0].values, theirs.layers[0].values)
