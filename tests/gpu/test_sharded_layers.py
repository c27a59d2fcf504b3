"""The layers' kernels under tensor parallelism, on gloo and in Triton's interpreter.

The test runs this file as a program, which forks the ranks.
"""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from draftwire_engine import distributed
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.cpu import library
from draftwire_engine.gpu.runtime import GpuRuntime
from tests.engine.test_models import IDS
from tests.gpu.sharded_logits import fork_ranks, local_weights
from tests.gpu.test_fused import load
from tests.support.interpreter import mend_interpreter
from tests.support.programs import ROOT
from tests.support.quantized import (
    FINE_GRAINED,
    MXFP4,
    claiming_gpu,
    compressed,
    int4,
    quantized_copy,
)

CPU = torch.device("cpu")
RANKS = 3
# The ranks do not divide the vocabulary, and their shares cut through blocks and groups of scales.
SHAPE = {
    "hidden_size": 96,
    "intermediate_size": 192,
    "num_hidden_layers": 1,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "vocab_size": 100,
    "attention_bias": True,
}


class Case(NamedTuple):
    family: str
    settings: dict
    quantization: dict | None
    # With scales by channel, a rank scales its own share of a row to FP8, and so rounds differently.
    tolerance: float = 1e-4
    invariant: bool = False


CASES = [
    Case("qwen3", {"tie_word_embeddings": True}, None, invariant=True),
    Case("llama", {"mlp_bias": True}, int4(group_size=48, symmetric=False)),
    Case("llama", {"num_key_value_heads": 1}, compressed(), 0.1),
    Case("qwen3", {}, FINE_GRAINED),
    Case("gpt_oss", {"num_local_experts": 3, "intermediate_size": 32}, MXFP4),
]


def prompt_logits(model):
    batch = Batch.of([Segment([0], 0, IDS[:5], (), range(5))])
    return model.forward(KVCache(model.cache_spec, 1, CPU), batch)


def run_rank(rank, ranks, root):
    torch.set_num_threads(1)
    distributed.join(f"{root}/ranks", rank, ranks, CPU)
    for index, case in enumerate(CASES):
        with claiming_gpu("gfx942"):
            options = {"gpu_runtime": GpuRuntime(), "batch_invariant": case.invariant}
            model = load(f"{root}/{index}", CPU, **options)
            logits = prompt_logits(model)
        result = (logits, dict(model.fast_paths), local_weights(model.forward.module))
        torch.save(result, root / f"{index}-{rank}.pt")


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="ranks on the CPU need the GPUs hidden")
def test_three_ranks_give_the_logits_of_one_in_every_format(zoo, tmp_path, monkeypatch):
    """The one rank runs on torch, which other tests compare with stock transformers."""
    for index, case in enumerate(CASES):
        source = zoo.model(case.family, **SHAPE | case.settings)
        if case.quantization:
            quantized_copy(source, tmp_path / str(index), case.quantization)
        else:
            (tmp_path / str(index)).symlink_to(source)
    subprocess.run([sys.executable, "-m", __name__, tmp_path], cwd=ROOT, check=True)

    monkeypatch.setenv(library.OVERRIDE, "torch")
    for index, case in enumerate(CASES):
        with claiming_gpu("gfx942"):
            whole = load(f"{tmp_path}/{index}", CPU)
            expected = prompt_logits(whole)
        for rank in range(RANKS):
            logits, fast_paths, weights = torch.load(tmp_path / f"{index}-{rank}.pt")
            assert all(fast_paths.values()), case
            assert ("experts" if case.family == "gpt_oss" else "fused") in fast_paths
            assert (logits - expected).norm() < case.tolerance * expected.norm(), case
            assert weights < 0.5 * local_weights(whole.forward.module)


if __name__ == "__main__":
    mend_interpreter()
    sys.exit(fork_ranks(run_rank, RANKS, Path(sys.argv[1])))
