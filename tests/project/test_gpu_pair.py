"""The GPU benchmark's whole path, on a tiny shape on the CPU."""

import json
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner
from transformers import AutoModelForCausalLM

from benchmarks.gpu_pair import command
from benchmarks.gpu_pair.checkpoints import FIRST_ORDINARY_ID, LLAMA_1B, LLAMA_8B, Language
from tests.support.programs import ROOT

TINY = command.SCALES["tiny"]


@pytest.mark.parametrize("acceptance", [0.4, 0.77])
def test_stock_transformers_finds_the_rate_that_was_set(tmp_path, acceptance):
    language = Language.random(TINY.target.vocab_size, acceptance)
    language.write_target(TINY.target, tmp_path / "target")
    language.write_draft(TINY.draft, tmp_path / "draft")
    tokens = torch.arange(FIRST_ORDINARY_ID, TINY.target.vocab_size)
    models = [
        AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype=torch.float32)
        for name in ("target", "draft")
    ]
    with torch.no_grad():
        target, draft = (model(tokens[None]).logits[0] for model in models)
    assert target.argmax(1).equal(language.successors[tokens])
    assert sorted(target.argmax(1).tolist()) == tokens.tolist()
    confidence, guesses = draft.softmax(1).max(1)
    assert (guesses == target.argmax(1)).float().mean() == pytest.approx(acceptance, abs=0.05)
    assert confidence.mean() == pytest.approx(acceptance, abs=0.07)

    read = [w for name, w in models[0].named_parameters() if w.ndim == 2 and "embed" not in name]
    assert TINY.target.pass_bytes(0) == 2 * sum(weight.numel() for weight in read)
    reply = [int(language.successors[9]), int(language.successors[language.successors[9]])]
    assert language.is_reply([5, 9], reply)
    assert not language.is_reply([5, 9], reply[::-1])


def test_the_large_shapes_have_llama_3s_sizes():
    assert [shape.pass_bytes(0) / 2e9 for shape in (LLAMA_8B, LLAMA_1B)] == pytest.approx(
        [7.505, 1.236], abs=0.001
    )
    assert LLAMA_8B.pass_bytes(1) - LLAMA_8B.pass_bytes(0) == 128 << 10


def test_a_run_that_fails_still_writes_its_report(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = CliRunner().invoke(command.main, ["--device=cuda:99", f"--output={tmp_path}/r.json"])
    assert result.exit_code == 1
    assert "no such device" in json.loads((tmp_path / "r.json").read_text())["error"]


@pytest.mark.slow
def test_the_command_measures_a_real_pair(tmp_path):
    loads = ["--streams=1", "--streams=3", "--seconds=0.2"]
    arguments = ["--shape=tiny", "--device=cpu", *loads, f"--output={tmp_path}/r.json"]
    subprocess.run([sys.executable, "-m", "benchmarks.gpu_pair", *arguments], cwd=ROOT, check=True)
    report = json.loads((tmp_path / "r.json").read_text())
    decoding = report["decoding"]
    assert [(row["streams"], row["replies_are_right"]) for row in decoding] == [
        (1, True),
        (3, True),
    ]
    assert [(row["streams"], row["prompt_tokens"]) for row in report["prefill"]] == [
        (1, 32),
        (3, 32),
        (1, 128),
    ]
    assert min(row["share_of_bandwidth_bound"] for row in decoding) > 0
    assert report["verifier"]["fast_paths"]["acceptance"]
    assert any("runs on cpu" in line for line in report["log"])
