"""`draftwire doctor MODEL`, from a config.json with no weights beside it."""

import re

import pytest
import torch
from click.testing import CliRunner
from transformers import AutoConfig

from draftwire_cli.main import main
from draftwire_engine.cache.blocks import BLOCK_SLOTS
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.loading.estimate import Estimator
from tests.engine.test_models import load

MIB = 1 << 20
GIB = 1 << 30
LLAMA_8B = {
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    monkeypatch.setattr("draftwire_cli.process.prepare", lambda level: None)

    def run(model_type, settings, *arguments):
        AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path)
        result = CliRunner().invoke(main, ["doctor", str(tmp_path), *arguments])
        return result.exit_code, re.sub(r"\s+", " ", result.output)

    return run


def estimator_for(folder, model_type, context, ranks=1, **settings):
    AutoConfig.for_model(model_type, **settings).save_pretrained(folder)
    return Estimator(Checkpoint.find(str(folder)), context, ranks)


def test_it_gives_the_published_sizes_of_llama_3_8b(doctor):
    status, output = doctor("llama", LLAMA_8B)
    assert status == 0, output
    assert "(llama) is served parameters 8,030,261,248" in output
    assert "has no tokenizer files" in output
    on_gpu, on_cpu = output.split("On this CPU (float32)")
    assert (
        "On a GPU (bfloat16) fast paths attention, graphs, fused, norms weights 14.96 GiB" in on_gpu
    )
    assert "each token 128 KiB and for each request 0 bytes cache at full context 1 GiB" in on_gpu
    assert "cache for each token 256 KiB" in on_cpu


def test_it_says_which_devices_and_fast_paths_a_model_cannot_use(doctor):
    settings = {"num_hidden_layers": 2, "quantization_config": {"quant_method": "fp8"}}
    status, output = doctor("mixtral", settings)
    assert status == 0, output
    assert "experts, quantized not for this model fused" in output
    assert "On this CPU (float32) not served its weights are FP8" in output


@pytest.mark.parametrize(
    ("model_type", "settings", "arguments", "message"),
    [
        ("mamba", {}, [], "(mamba) is not supported: it is recurrent"),
        ("llama", LLAMA_8B, ["--tensor-parallel=3"], "does not divide its 8 key heads"),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, ["--device=cpu"], "are FP8"),
        ("llama", {}, ["--target-model=other"], "give MODEL for an estimate"),
    ],
)
def test_it_fails_with_the_reason(doctor, model_type, settings, arguments, message):
    status, output = doctor(model_type, settings, *arguments)
    assert status != 0
    assert message in output


def test_deepseek_v3_needs_its_latent_for_each_token_on_every_rank(tmp_path):
    estimator = estimator_for(tmp_path, "deepseek_v3", 4096, ranks=8, num_hidden_layers=6)
    memory = estimator.gpu_memory(torch.bfloat16)
    assert memory.per_token == 6 * (512 + 64) * 2
    assert memory.weights == pytest.approx(2 * estimator.parameters / 8, rel=0.03)


def test_gpt_oss_needs_a_fixed_amount_for_its_windows(tmp_path):
    """gpt-oss-20b, whose published weights take 12.8 GiB."""
    shape = {"num_hidden_layers": 24, "num_local_experts": 32}
    quantization = {"quantization_config": {"quant_method": "mxfp4"}}
    estimator = estimator_for(tmp_path, "gpt_oss", 4096, **shape, **quantization)
    memory = estimator.gpu_memory(torch.bfloat16)
    half_the_layers = 12 * 8 * 2 * 64 * 2
    assert memory.per_token == half_the_layers
    assert memory.per_request == half_the_layers * (128 + BLOCK_SLOTS)
    assert memory.weights == pytest.approx(12.8 * GIB, rel=0.01)


def test_a_longrope_model_is_estimated_at_its_original_context(doctor):
    factors = {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 4096, **factors}
    settings = {"num_hidden_layers": 1, "max_position_embeddings": 8192, "rope_parameters": rope}
    status, output = doctor("phi3", settings)
    assert (status, "context 4,096 tokens" in output) == (0, True), output


def test_a_hybrid_needs_a_state_for_each_request(tmp_path):
    estimator = estimator_for(tmp_path, "qwen3_5", 4096)
    memory = estimator.gpu_memory(torch.bfloat16)
    assert memory.per_token == 8 * 4 * 2 * 256 * 2
    assert memory.per_request == pytest.approx(48 * MIB, rel=0.03)


@pytest.mark.parametrize("family", ["gemma4_text", "llama4_text", "gpt2"])
def test_the_estimated_cache_is_the_loaded_models(zoo, family):
    folder = zoo.model(family, dtype=torch.bfloat16)
    memory = Estimator(Checkpoint.find(folder), BLOCK_SLOTS).cpu_memory(torch.float32, None)
    assert memory.longest_request == load(folder).cache_spec.block_bytes
