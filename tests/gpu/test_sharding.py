"""Each family on four gloo ranks, which is more than its key heads, against one stock model."""

import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig

from draftwire_engine.loading.sharding import unsupported_sharding_reason
from tests.engine.test_models import IDS
from tests.support.oracle import Oracle
from tests.support.tiny import HYBRID_FAMILIES, RECENT_FAMILIES

RANKS = 4
# Their code needs all heads on each rank.
GATHERED = ("minimax_m2", "phi3")


@pytest.mark.parametrize(
    "families",
    [
        pytest.param(("qwen2", "gpt_oss"), id="two"),
        pytest.param(
            ("mixtral", "qwen3_moe", *RECENT_FAMILIES, *HYBRID_FAMILIES),
            id="all",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_four_ranks_equal_stock_and_each_holds_its_share(zoo, tmp_path, families):
    # With eight query heads, each copy of a key head serves two of them.
    heads = {"num_attention_heads": 8}
    folders = {
        family: zoo.model(family, **({} if family == "deepseek_v3" else heads))
        for family in families
    }
    command = [sys.executable, "-m", "tests.gpu.sharded_logits", str(RANKS), tmp_path]
    no_gpus = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    subprocess.run([*command, *folders.values()], check=True, timeout=600, env=no_gpus)
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(RANKS)]
    for family, folder in folders.items():
        oracle = Oracle(folder)
        stock_logits = oracle.logits(IDS)
        for result in results:
            held = result[folder]
            torch.testing.assert_close(held["logits"], stock_logits, rtol=1e-4, atol=5e-4)
            assert set(held["key_heads"]) == {2 if family in GATHERED else 1}, family
            assert held["weights"] < 0.45 * oracle.model.num_parameters(), family


@pytest.mark.parametrize(
    ("model_type", "settings", "ranks", "reason"),
    [
        ("llama", {"num_key_value_heads": 8}, 16, None),
        ("llama", {"num_key_value_heads": 8}, 12, "8 key heads, and is not a multiple of them"),
        ("qwen2", {"num_attention_heads": 28, "num_key_value_heads": 4}, 8, "28 query heads"),
        ("gemma4_text", {}, 8, None),
        ("gemma4_text", {}, 3, "4 key heads"),
        ("deepseek_v3", {}, 8, None),
        ("deepseek_v3", {}, 3, "128 key heads"),
        ("minimax_m2", {}, 16, None),
    ],
)
def test_the_ranks_must_suit_the_heads(model_type, settings, ranks, reason):
    found = unsupported_sharding_reason(AutoConfig.for_model(model_type, **settings), ranks)
    assert found is None if reason is None else reason in found
