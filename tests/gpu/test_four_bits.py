"""4-bit checkpoints: packed on a GPU, widened on a CPU, and in both the ids of stock transformers."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from draftwire_engine.errors import StartupError
from draftwire_engine.quantization.layers import EXPERT_WEIGHTS, QuantizedLinear, is_experts
from tests.engine.test_models import IDS, paged_logits
from tests.gpu.test_engine import SAMPLED
from tests.gpu.test_fused import SMALL, assert_generates_as_stock, load
from tests.support.bench import Bench, right_for
from tests.support.oracle import Oracle
from tests.support.quantized import MXFP4, int4, quantized_copy
from tests.support.tiny import PROMPT

slow = pytest.mark.slow
CPU = torch.device("cpu")
MIXTURE = {"moe_intermediate_size": 32}


def stock(folder):
    oracle = Oracle(folder)
    # transformers widens MXFP4 to bfloat16, whatever type it is asked for.
    for parameter in oracle.model.parameters():
        if parameter.dtype == torch.bfloat16:
            parameter.data = parameter.data.float()
    return oracle


@pytest.mark.parametrize(
    ("family", "settings", "quantization"),
    [
        ("qwen2", {"dtype": torch.bfloat16}, int4()),
        ("llama", {"dtype": torch.float16}, int4(symmetric=False)),
        ("gemma2", {}, int4(strategy="channel", group_size=None)),
        ("qwen3_moe", MIXTURE, int4()),
        ("mixtral", {}, int4()),
        ("gpt_oss", {"dtype": torch.bfloat16}, MXFP4),
    ],
)
def test_a_cpu_gives_the_logits_and_ids_of_stock(
    zoo, tmp_path, caplog, family, settings, quantization
):
    folder = quantized_copy(zoo.model(family, **SMALL, **settings), tmp_path / "m", quantization)
    bench = Bench(folder, device="cpu")
    assert "does not use" not in caplog.text
    oracle = stock(folder)
    logits = paged_logits(bench.target.runner.model)
    torch.testing.assert_close(logits, oracle.logits(IDS), rtol=1e-4, atol=2e-4)
    truth = oracle.generate(PROMPT, 8, **SAMPLED)
    assert bench.generate(PROMPT, right_for(truth, 2, 3), max_tokens=8, **SAMPLED).output == truth


@pytest.mark.parametrize(
    ("family", "settings", "quantization", "fast_path", "weights"),
    [
        pytest.param("gpt_oss", {}, MXFP4, "experts", 4 * 3 * 64 * 96, marks=slow),
        pytest.param("llama", {}, int4(symmetric=False), "fused", 64 * (192 + 3 * 96), marks=slow),
        pytest.param(
            "qwen3_moe", MIXTURE, int4(), "quantized", 64 * (192 + 4 * 3 * 32), marks=slow
        ),
    ],
)
def test_a_gpu_keeps_them_packed_and_gives_the_ids_of_stock(
    device, zoo, tmp_path, family, settings, quantization, fast_path, weights
):
    folder = quantized_copy(zoo.model(family, **SMALL, **settings), tmp_path / "m", quantization)
    bench = assert_generates_as_stock(device, folder, stock(folder), fast_path)
    layers = list(bench.target.runner.model.forward.module.modules())
    held = [layer.weight for layer in layers if isinstance(layer, QuantizedLinear)]
    held += [
        getattr(layer, name) for layer in filter(is_experts, layers) for name in EXPERT_WEIGHTS
    ]
    assert sum(tensor.nbytes for tensor in held) == weights // 2


def without_scales(tensors):
    del tensors["model.layers.0.mlp.up_proj.weight_scale"]


def with_odd_scales(tensors):
    tensors["model.layers.0.mlp.up_proj.weight_scale"] = torch.ones(96, 5)


def with_group_numbers(tensors):
    tensors["model.layers.0.mlp.up_proj.weight_g_idx"] = torch.zeros(64, dtype=torch.int32)


def with_packed_embeddings(tensors):
    embeddings = tensors.pop("model.embed_tokens.weight")
    tensors["model.embed_tokens.weight_packed"] = embeddings[:, :8].int()


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (without_scales, "up_proj.weight do not fit it: the checkpoint has none"),
        (with_odd_scales, "up_proj.weight do not fit it: 5 scales do not divide"),
        (with_group_numbers, "activation order"),
        (with_packed_embeddings, "embed_tokens.weight is quantised"),
    ],
)
def test_tensors_that_the_format_does_not_explain_are_refused(zoo, tmp_path, damage, reason):
    folder = quantized_copy(zoo.model(**SMALL), tmp_path / "m", int4())
    path = Path(folder, "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    damage(tensors)
    save_file(tensors, path)
    with pytest.raises(StartupError, match=reason):
        load(folder, CPU)


def test_a_configuration_that_only_claims_quantisation_is_refused(zoo, tmp_path):
    folder = quantized_copy(zoo.model(**SMALL), tmp_path / "m", MXFP4)
    assert json.loads(Path(folder, "config.json").read_text())["quantization_config"] == MXFP4
    with pytest.raises(StartupError, match="says that it is quantised, but no weight is"):
        load(folder, CPU)
