"""What a checkpoint may bring with it: only what was asked for."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from draftwire_cli.flags import DEFAULT_DRAFT
from draftwire_engine.errors import StartupError
from draftwire_engine.loading.checkpoint import Checkpoint
from tests.support.bench import Bench
from tests.support.oracle import Oracle
from tests.support.tiny import PROMPT

CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({marker!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def copy(target, tmp_path):
    return Path(shutil.copytree(target, tmp_path / "model"))


def generates_as_the_target(folder, oracle, **settings):
    run = Bench(str(folder), **settings).generate(PROMPT, max_tokens=8, temperature=0)
    return run.output == oracle.generate(PROMPT, 8, temperature=0)


def test_pickled_weights_load_only_when_allowed(copy, oracle):
    torch.save(load_file(copy / "model.safetensors"), copy / "pytorch_model.bin")
    (copy / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="--allow-pickle"):
        Bench(str(copy))
    assert generates_as_the_target(copy, oracle, allow_pickle=True)


def test_a_checkpoints_own_code_runs_only_when_trusted(copy, oracle, tmp_path):
    marker = tmp_path / "ran"
    (copy / "own.py").write_text(CODE.format(marker=str(marker)))
    config = json.loads((copy / "config.json").read_text())
    config["model_type"] = "own"
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (copy / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match="--trust-remote-code"):
        Bench(str(copy))
    assert not marker.exists()
    assert generates_as_the_target(copy, oracle, trust_remote_code=True)
    assert marker.exists()


@pytest.mark.slow
def test_a_pinned_revision_loads_from_the_cache_with_no_network(target):
    (weights,) = Checkpoint.find(DEFAULT_DRAFT).weight_files
    script = f"""
from draftwire_engine.loading.checkpoint import Checkpoint
print(*Checkpoint.find({DEFAULT_DRAFT!r}, {weights.parent.name!r}).weight_files)
Checkpoint.find({DEFAULT_DRAFT!r}, "0" * 40)
"""
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run(
        [sys.executable, "-c", script], env=offline, capture_output=True, text=True
    )
    assert result.stdout == f"{weights}\n"
    assert "did not download" in result.stderr
    with pytest.raises(StartupError, match="is a folder, so it has no revision"):
        Checkpoint.find(target, "main")


def test_overrides_and_a_shorter_context_apply_and_change_the_fingerprint(zoo, target, oracle):
    longer = {"max_position_embeddings": 900, "rope_parameters": {"rope_theta": 50.0}}
    benches = [
        Bench(target, **settings)
        for settings in ({}, {"max_model_len": 12}, {"config_overrides": json.dumps(longer)})
    ]
    assert [bench.target.info.context_length for bench in benches] == [512, 12, 900]
    assert len({bench.target.info.fingerprint for bench in benches}) == 3
    assert benches[1].generate(PROMPT, seed=1).output == oracle.generate(PROMPT, 3, seed=1)
    stock = Oracle(zoo.model(rope_parameters={"rope_type": "default", "rope_theta": 50.0}))
    output = benches[2].generate(PROMPT, seed=1, max_tokens=20).output
    assert output == stock.generate(PROMPT, 20, seed=1) != oracle.generate(PROMPT, 20, seed=1)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"max_model_len": 513}, "past the model's context of 512"),
        ({"config_overrides": '{"max_length_typo": 1}'}, "has no max_length_typo"),
        ({"config_overrides": '{"hidden_size": "wide"}'}, "--config-overrides"),
        ({"memory_fraction": 0.5}, "is for GPUs"),
        ({"require_fast_paths": True, "dtype": "float16"}, "these are off: kernels"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(target, settings, complaint):
    with pytest.raises(StartupError, match=complaint):
        Bench(target, **settings)
