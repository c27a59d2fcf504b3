"""What tensor parallelism needs of the process, and what a user hears when a rank fails."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

from draftwire_cli import doctor, rank_check
from draftwire_cli.main import main
from draftwire_engine.errors import StartupError

needs_no_gpu = pytest.mark.skipif(
    torch.cuda.is_available(), reason="ranks on the CPU need the GPUs hidden"
)
VARIABLES = ("GPU_PINNED_MIN_XFER_SIZE", "HSA_NO_SCRATCH_RECLAIM", "NCCL_GRAPH_MIXING_SUPPORT")
# It prints the variables as they are when torch is about to be imported.
START_A_VERIFIER = f"""
import json, os, sys
from draftwire_cli import main

def on_event(event, arguments):
    if event == "import" and arguments[0] == "torch":
        print(json.dumps([os.environ.get(name) for name in {VARIABLES}]), flush=True)
        os._exit(0)

assert "torch" not in sys.modules
sys.addaudithook(on_event)
main.main(["verifier", "--target-model=m", *sys.argv[1:]])
"""
FAIL_ON_RANK_1 = """
import sys, torch
from draftwire_engine import distributed
from draftwire_engine.errors import MismatchError
from draftwire_engine.fast_paths import check_fast_path

rank = int(sys.argv[1])
distributed.join(sys.argv[2], rank, 2, torch.device("cpu"))

def check():
    if rank == 1:
        raise MismatchError("off by 3")

assert not check_fast_path({}, "attention", check, fallback="torch runs")
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("ranks", "given", "expected"),
    [
        (1, {}, ["4194304", None, None]),
        (2, {}, ["4194304", "1", "1"]),
        (2, {"HSA_NO_SCRATCH_RECLAIM": "0"}, ["4194304", "0", "1"]),
    ],
)
def test_rocms_variables_are_set_before_it_starts(ranks, given, expected):
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    command = [sys.executable, "-c", START_A_VERIFIER, f"--tensor-parallel={ranks}"]
    assert json.loads(subprocess.check_output(command, env=environment | given)) == expected


@pytest.mark.slow
def test_rank_0_gives_the_reason_of_the_rank_whose_check_failed(tmp_path):
    def rank(number):
        command = [sys.executable, "-c", FAIL_ON_RANK_1, str(number), tmp_path / "ranks"]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)

    with rank(0) as first, rank(1) as second:
        assert "(on rank 1, MismatchError: off by 3)" in first.stderr.read()
        assert (first.wait(), second.wait()) == (0, 0)


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        (
            '[ "$6" = 0 ] && exec sleep 60; echo "old firmware"; exit 3',
            "1 exited with status 3:\nold",
        ),
        ('echo "$HSA_NO_SCRATCH_RECLAIM"; exec sleep 60', "0 did not finish within 2 s:\n1"),
    ],
)
def test_doctor_quotes_a_rank_that_exits_or_hangs(monkeypatch, tmp_path, script, complaint):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\n{script}\n")
    python.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(python))
    if "did not finish" in complaint:
        monkeypatch.setattr(rank_check, "_TIMEOUT_SECONDS", 2)
    monkeypatch.delenv("HSA_NO_SCRATCH_RECLAIM", raising=False)
    with pytest.raises(StartupError, match=complaint):
        rank_check.check_ranks("model", "cpu", 2)


@pytest.mark.slow
@needs_no_gpu
def test_doctor_shards_a_model_over_two_ranks(monkeypatch):
    monkeypatch.setattr("draftwire_cli.process.prepare", lambda level: None)
    monkeypatch.setattr(doctor, "_show_timings", lambda runner: None)
    result = CliRunner().invoke(main, ["doctor", "--device=cpu", "--tensor-parallel=2"])
    assert result.exit_code == 0, result.output
    assert re.search(r"2 ranks.*\n +sharded logits +passed\n +all-reduce +[\d.]+ ms", result.output)
