"""A model that cannot fit on its GPUs is refused from its configuration alone."""

import shutil
from pathlib import Path

import pytest
from transformers import LlamaConfig

from draftwire_engine import devices
from draftwire_engine.errors import StartupError
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.loading.size import check_weights_fit
from draftwire_verifier.loading import load_target
from tests.support.services import verifier_config

GIB = 1 << 30
MI210 = 0.9 * 64 * GIB
MI300X = 0.9 * 192 * GIB


def llama_70b(**more):
    config = LlamaConfig(
        vocab_size=128_256,
        hidden_size=8192,
        intermediate_size=28_672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        **more,
    )
    return Checkpoint("70B", Path(), config)


def test_a_70b_needs_four_mi210_and_fits_on_two_mi300x():
    with pytest.raises(StartupError, match=r"about 65\.7 GiB .* 57\.6 GiB .*parallel 4 or more"):
        check_weights_fit(llama_70b(), "auto", 2, MI210)
    check_weights_fit(llama_70b(), "auto", 4, MI210)
    check_weights_fit(llama_70b(), "auto", 2, MI300X)


def test_the_size_follows_the_weights_type():
    check_weights_fit(llama_70b(quantization_config={"quant_method": "fp8"}), "auto", 2, MI210)
    check_weights_fit(llama_70b(), "auto", 1, MI300X)
    with pytest.raises(StartupError, match="--tensor-parallel 2 or more"):
        check_weights_fit(llama_70b(), "float32", 1, MI300X)


def test_the_verifier_refuses_before_it_looks_for_the_weights(target, tmp_path, monkeypatch):
    folder = shutil.copytree(target, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setattr(devices, "gpu_memory_bytes", lambda device: 1000)
    with pytest.raises(StartupError, match="does not fit: its weights take"):
        load_target(verifier_config(str(folder)))
