"""FP8 checkpoints stay 8-bit or are refused. Without a GPU, an MI300 or MI350 is claimed, and the
FP8 product is computed in float32 from the same 8-bit operands.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from draftwire_engine import devices
from draftwire_engine.cpu import library
from draftwire_engine.errors import StartupError
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.loading.loader import check_placement, load_model
from draftwire_engine.quantization import fp8
from tests.engine.test_models import IDS, paged_logits
from tests.support.devices import real_gpu
from tests.support.oracle import Oracle

FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
BY_TOKEN = {**FLOAT8, "strategy": "token", "dynamic": True}
FINE_GRAINED = {
    "quant_method": "fp8",
    "weight_block_size": [16, 16],
    "activation_scheme": "dynamic",
}
CPU = torch.device("cpu")


def compressed(inputs=BY_TOKEN, **weights):
    group = {
        "targets": ["Linear"],
        "weights": {**FLOAT8, "strategy": "channel", **weights},
        "input_activations": inputs,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


@pytest.fixture
def source(zoo):
    return zoo.model(dtype=torch.bfloat16, hidden_size=64, intermediate_size=96)


def quantised_copy(source, folder, quantization):
    folder = Path(shutil.copytree(source, folder))
    tensors = {
        name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()
    }
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        weight = tensors[name].float()
        weight[0, 0] = -0.0
        if quantization is FINE_GRAINED:
            scales = weight.abs().unflatten(0, (-1, 16)).unflatten(2, (-1, 16)).amax((1, 3)) / 448
            tensors[f"{name}_scale_inv"] = scales
            spread = scales.kron(torch.ones(16, 16))
        else:
            tensors[f"{name}_scale"] = spread = weight.abs().amax(1, keepdim=True) / 448
        tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return Checkpoint.find(str(folder))


def claim_gpu(monkeypatch, name):
    """Returns the data types that products get."""
    from transformers.integrations import compressed_tensors, finegrained_fp8

    operands = set()

    def product(rows, weights, scale_a, scale_b, bias=None, out_dtype=None):
        operands.update((rows.dtype, weights.dtype))
        return (rows.float() @ weights.float() * scale_a * scale_b).to(out_dtype)

    def by_blocks(rows, weight, scales, *_, **__):
        operands.add(weight.dtype)
        return (rows.float() @ (weight.float() * scales.kron(torch.ones(16, 16))).T).to(rows.dtype)

    monkeypatch.setenv(library.OVERRIDE, "torch")
    monkeypatch.setattr(devices, "architecture", lambda device: name)
    monkeypatch.setattr(torch, "_scaled_mm", product)
    monkeypatch.setattr(compressed_tensors, "_scaled_mm_rowwise", product)
    monkeypatch.setattr(finegrained_fp8, "load_finegrained_fp8_kernel", lambda: None)
    monkeypatch.setattr(finegrained_fp8, "fp8_linear", by_blocks)
    return operands


def convince_transformers(monkeypatch):
    from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    for quantizer in (CompressedTensorsHfQuantizer, FineGrainedFP8HfQuantizer):
        validate = quantizer.validate_environment

        def validated(*arguments, validate=validate, **options):
            with monkeypatch.context() as patch:
                patch.setattr(torch.cuda, "is_available", lambda: True)
                patch.setattr(torch.cuda, "get_device_capability", lambda: (9, 4))
                validate(*arguments, **options)

        monkeypatch.setattr(quantizer, "validate_environment", validated)


def assert_narrow_and_near(model, source):
    assert fp8.count_fp8_weights(model.forward.module) == 2 * (2 * 64 * (64 + 32) + 3 * 64 * 96)
    logits = paged_logits(model).float().cpu()
    stock = Oracle(source).logits(IDS)
    assert (logits - stock).norm() < 0.3 * stock.norm()


@pytest.mark.parametrize(
    ("quantization", "gpu", "dtype"),
    [
        (compressed(), "gfx950", torch.float8_e4m3fn),
        (compressed(), "gfx942", torch.float8_e4m3fnuz),
        (FINE_GRAINED, "gfx942", torch.float8_e4m3fn),
    ],
)
def test_weights_load_through_the_quantizer_and_stay_8_bit(
    source, tmp_path, monkeypatch, quantization, gpu, dtype
):
    operands = claim_gpu(monkeypatch, gpu)
    convince_transformers(monkeypatch)
    assert_narrow_and_near(
        load_model(quantised_copy(source, tmp_path / "m", quantization), CPU, "bfloat16"), source
    )
    assert operands == {dtype}


@pytest.mark.gpu
def test_compressed_tensors_on_a_real_device(source, tmp_path):
    device = real_gpu()
    checkpoint = quantised_copy(source, tmp_path / "m", compressed())
    if reason := fp8.unsupported_device_reason(checkpoint.config, device, 1):
        pytest.skip(reason)
    assert_narrow_and_near(load_model(checkpoint, device), source)


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would not widen them here")
@pytest.mark.parametrize("quantization", [compressed(), FINE_GRAINED])
def test_weights_that_transformers_widens_after_all_are_refused(
    source, tmp_path, monkeypatch, quantization
):
    claim_gpu(monkeypatch, "gfx950")
    with pytest.raises(StartupError, match="widened its FP8 weights"):
        load_model(quantised_copy(source, tmp_path / "m", quantization), CPU, "bfloat16")


@pytest.mark.parametrize(
    ("quantization", "gpu", "ranks", "reason"),
    [
        *((FINE_GRAINED, gpu, 1, f"{gpu} has no FP8") for gpu in ("cpu", "gfx90a", "sm_80")),
        (compressed(), "gfx942", 2, "does not shard"),
        (compressed(type="int", num_bits=4), "gfx942", 1, "weights are int4"),
        (compressed(strategy="block"), "gfx942", 1, "scales by block"),
        (compressed(inputs=None), "gfx942", 1, "for weights only"),
        (compressed() | {"kv_cache_scheme": FLOAT8}, "gfx942", 1, "KV cache"),
    ],
)
def test_what_cannot_stay_8_bit_is_refused_from_its_config_alone(
    tmp_path, monkeypatch, quantization, gpu, ranks, reason
):
    monkeypatch.setattr(devices, "architecture", lambda device: gpu)
    AutoConfig.for_model("llama", quantization_config=quantization).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=reason):
        check_placement(Checkpoint.find(str(tmp_path)), CPU, ranks)
