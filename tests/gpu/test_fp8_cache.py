"""--kv-cache-dtype fp8."""

from unittest import mock

import pytest
import torch
from transformers.models.llama import modeling_llama

from draftwire_engine import devices
from draftwire_engine.errors import MismatchError, StartupError
from draftwire_engine.loading import loader
from draftwire_engine.loading.checkpoint import Checkpoint
from tests.gpu.test_engine import SAMPLED, bench_on
from tests.support.bench import Bench, second_siblings
from tests.support.oracle import Oracle
from tests.support.tiny import PROMPT


@pytest.mark.parametrize("fuse", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_generation_equals_stock_with_its_keys_and_values_rounded(device, target, oracle, fuse):
    repeat_kv = modeling_llama.repeat_kv

    def rounded(tensor, repeats):
        return repeat_kv(tensor.to(devices.fp8_dtype(device)).float(), repeats)

    rounding_oracle = Oracle(target)
    rounding_oracle.model.set_attn_implementation("eager")
    with mock.patch.object(modeling_llama, "repeat_kv", rounded):
        truth = rounding_oracle.generate(PROMPT, 8, **SAMPLED)
        logits = rounding_oracle.logits(PROMPT + truth[:-1])
    assert not torch.allclose(logits, oracle.logits(PROMPT + truth[:-1]), atol=0.02)

    bench = bench_on(device, target, kv_cache_dtype="fp8", fuse=fuse, graphs=not fuse)
    assert all(bench.target.runner.fast_paths.values())
    run = bench.generate(PROMPT, second_siblings(truth, 2), max_tokens=8, top_logprobs=0, **SAMPLED)
    assert run.output == truth
    expected = logits[len(PROMPT) - 1 :].log_softmax(-1)[range(8), truth]
    logprobs = [entry.logprob for verdict in run.verdicts for entry in verdict.logprobs]
    assert logprobs == pytest.approx(expected.tolist(), abs=2e-3)


@pytest.mark.slow
def test_it_takes_a_byte_for_each_number_and_changes_the_fingerprint(device, target):
    plain, fp8 = (
        bench_on(device, target, kv_cache_dtype=name, graphs=False, fuse=False).target
        for name in ("auto", "fp8")
    )
    assert plain.info.fingerprint != fp8.info.fingerprint
    plain_bytes, fp8_bytes = (
        sum(stack[:, 0].nbytes for stack in loaded.runner.cache.stacks) for loaded in (plain, fp8)
    )
    assert plain_bytes // 4 == fp8_bytes == fp8.runner.model.cache_spec.block_bytes


def test_a_model_whose_values_are_past_its_range_is_refused(device, target):
    module = Oracle(target).model.to(device)
    for layer in module.model.layers:
        layer.self_attn.v_proj.weight.data *= 1e5
        layer.self_attn.o_proj.weight.data /= 1e5
    with pytest.raises(MismatchError, match="with --kv-cache-dtype fp8, its logits"):
        loader.model_from_module(module, device, 64, fp8_cache=True)


def test_a_cpu_refuses_it_before_the_weights_are_read(target, monkeypatch):
    monkeypatch.delattr(Checkpoint, "weight_files")
    with pytest.raises(StartupError, match="--kv-cache-dtype fp8 is for GPUs"):
        Bench(target, device="cpu", kv_cache_dtype="fp8")
