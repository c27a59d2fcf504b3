"""FP8 checkpoints stay 8-bit or are refused. Without a GPU, an MI300 or MI350 is claimed, and the
library's FP8 product is computed in float32 from the same 8-bit operands.
"""

import pytest
import torch
from transformers import AutoConfig

from draftwire_engine import devices
from draftwire_engine.cpu import library
from draftwire_engine.errors import StartupError
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.loading.loader import check_placement
from draftwire_engine.quantization import formats
from draftwire_engine.quantization.layers import EXPERT_WEIGHTS, count_fp8_weights
from draftwire_engine.quantization.weight import Weight
from tests.engine.test_models import IDS, paged_logits
from tests.gpu.test_fused import SMALL, assert_generates_as_stock, load
from tests.support.devices import real_gpu
from tests.support.oracle import Oracle
from tests.support.quantized import (
    BY_TOKEN,
    FINE_GRAINED,
    FLOAT8,
    claiming_gpu,
    compressed,
    int4,
    quantized_copy,
)

CPU = torch.device("cpu")
IN_BLOCKS = compressed(strategy="block", block_structure=[32, 32])
# The keys and values have 32 outputs, and the MLP 96, so these blocks overhang.
OVERHANGING = FINE_GRAINED | {"weight_block_size": [64, 64]}


@pytest.fixture
def source(zoo):
    return zoo.model(dtype=torch.bfloat16, hidden_size=64, intermediate_size=96)


def assert_narrow_and_near(model, source):
    assert count_fp8_weights(model.forward.module) == 2 * (2 * 64 * (64 + 32) + 3 * 64 * 96)
    logits = paged_logits(model).float().cpu()
    stock = Oracle(source).logits(IDS)
    assert (logits - stock).norm() < 0.3 * stock.norm()


@pytest.mark.parametrize(
    ("quantization", "gpu", "library_types"),
    [
        (compressed(), "gfx950", {torch.float8_e4m3fn}),
        (compressed(), "gfx942", {torch.float8_e4m3fnuz}),
        (compressed(strategy="tensor"), "gfx942", {torch.float8_e4m3fnuz}),
        (IN_BLOCKS, "gfx950", set()),
        (FINE_GRAINED, "gfx942", set()),
        (OVERHANGING, "gfx942", {torch.float8_e4m3fnuz}),
    ],
)
def test_weights_stay_8_bit_in_the_type_that_the_gpu_multiplies(
    source, tmp_path, monkeypatch, quantization, gpu, library_types
):
    monkeypatch.setenv(library.OVERRIDE, "torch")
    with claiming_gpu(gpu) as operands:
        model = load(quantized_copy(source, tmp_path / "m", quantization), CPU, "bfloat16")
        assert_narrow_and_near(model, source)
    assert operands == library_types
    held = {tensor.dtype for tensor in model.forward.module.parameters() if tensor.itemsize == 1}
    assert held == {torch.float8_e4m3fnuz if gpu == "gfx942" else torch.float8_e4m3fn}


@pytest.mark.parametrize("quantization", [FINE_GRAINED, compressed()])
def test_a_mixtures_experts_stay_8_bit(zoo, tmp_path, monkeypatch, quantization):
    monkeypatch.setenv(library.OVERRIDE, "torch")
    source = zoo.model("qwen3_moe", **SMALL, moe_intermediate_size=32)
    with claiming_gpu("gfx942"):
        model = load(quantized_copy(source, tmp_path / "m", quantization), CPU)
        logits = paged_logits(model)
    assert count_fp8_weights(model.forward.module) == 64 * (192 + 4 * 3 * 32)
    oracle = Oracle(source)
    assert (logits - oracle.logits(IDS)).norm() < 0.3 * oracle.logits(IDS).norm()
    for name in EXPERT_WEIGHTS:
        ours, stock = (
            Weight.of(module.model.layers[0].mlp.experts, name).dequantize(torch.float32)
            for module in (model.forward.module, oracle.model)
        )
        torch.testing.assert_close(ours, stock, rtol=1 / 16, atol=2e-3)


@pytest.mark.slow
def test_a_generation_through_the_kernels_equals_stock(device, zoo, tmp_path):
    """On a CPU, stock transformers rounds the same inputs to FP8 and multiplies them in float32."""
    if device.type != "cpu":
        pytest.skip("a GPU's FP8 products come out in 16 bits")
    folder = quantized_copy(zoo.model(**SMALL), tmp_path / "m", compressed())
    with claiming_gpu("gfx950"):
        assert_generates_as_stock(device, folder, Oracle(folder), "fused")


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", [compressed(), FINE_GRAINED])
def test_on_a_real_device(source, tmp_path, quantization):
    device = real_gpu()
    if not formats.has_fp8_arithmetic(devices.architecture(device)):
        pytest.skip("the GPU has no FP8 arithmetic")
    model = load(quantized_copy(source, tmp_path / "m", quantization), device)
    assert (model.fused, all(model.fast_paths.values())) == (True, True)
    assert_narrow_and_near(model, source)


@pytest.mark.parametrize(
    ("quantization", "gpu", "reason"),
    [
        *((FINE_GRAINED, gpu, f"{gpu} has no FP8") for gpu in ("cpu", "gfx90a", "sm_80")),
        (compressed(type="int", num_bits=8), "gfx942", "weights are int8"),
        (compressed(num_bits=4), "gfx942", "weights are float4"),
        (compressed(strategy="group"), "gfx942", "scales by group"),
        (compressed(inputs=None), "gfx942", "for weights only"),
        (compressed() | {"kv_cache_scheme": FLOAT8}, "gfx942", "KV cache"),
        (int4(BY_TOKEN), "gfx942", "rounds the inputs to float8"),
        (int4(actorder="group"), "gfx942", "activation order"),
        (int4() | {"transform_config": {"config_groups": {}}}, "gfx942", "rotates"),
        (int4() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "gfx942", "sparse"),
    ],
)
def test_what_has_no_kernel_is_refused_from_its_config_alone(tmp_path, quantization, gpu, reason):
    AutoConfig.for_model("llama", quantization_config=quantization).save_pretrained(tmp_path)
    with claiming_gpu(gpu), pytest.raises(StartupError, match=reason):
        check_placement(Checkpoint.find(str(tmp_path)), CPU, 2)
