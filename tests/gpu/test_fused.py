"""Whole models on the fused decoder and the fused experts."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.gpu.metadata import upload
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.loading.loader import load_model
from draftwire_engine.taps import Taps
from tests.engine.test_models import IDS
from tests.engine.test_taps import TAPS, assert_taps_equal_stock
from tests.gpu.test_engine import SAMPLED, bench_on
from tests.support.bench import second_siblings
from tests.support.devices import launches_through, reads_back
from tests.support.oracle import Oracle
from tests.support.quantized import FINE_GRAINED, claiming_gpu, compressed, int4, quantized_copy
from tests.support.tiny import PROMPT

slow = pytest.mark.slow
# Quantised groups and blocks divide these sizes.
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}


def load(folder, device, *arguments, **options):
    return load_model(Checkpoint.find(folder), device, *arguments, **options)


def assert_prompt_equals_stock(model, folder):
    batch = Batch.of([Segment([0], 0, IDS[:10], logits_indices=range(10))])
    logits = model.forward(KVCache(model.cache_spec, 1, model.device), batch)
    torch.testing.assert_close(logits.cpu(), Oracle(folder).logits(IDS[:10]), rtol=1e-3, atol=1e-3)


def assert_generates_as_stock(device, folder, oracle, fast_path, prompt=PROMPT[:4]):
    """Verifies trees in replayed passes, each of which may read back once."""
    bench = bench_on(device, folder, require_fast_paths=True)
    assert bench.target.runner.fast_paths[fast_path]
    truth = oracle.generate(prompt, 7, **SAMPLED)
    run = bench.submit(prompt, second_siblings(truth, 2), max_tokens=7, **SAMPLED)
    while not run.done:
        with reads_back() as reads:
            bench.step()
        assert len(reads) == (1 if run.verdicts else 0), reads
    assert run.output == truth
    assert max(run.accepted) == 2
    return bench


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            "llama",
            {"attention_bias": True, "mlp_bias": True, "num_attention_heads": 6, "head_dim": 24},
        ),
        pytest.param("qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True}, marks=slow),
    ],
)
def test_the_fused_decoder_equals_stock_and_records_its_hidden_states(
    device, zoo, family, settings
):
    folder = zoo.model(family, **settings)
    model = load(folder, device, graphs=False, taps=Taps(TAPS, max_rows=16))
    assert (model.fused, model.fast_paths["fused"]) == (True, True)
    assert_prompt_equals_stock(model, folder)
    assert_taps_equal_stock(model, folder)


@slow
def test_a_generation_past_a_sliding_window_equals_stock(device, zoo):
    """The prompt comes in two chunks, and its first block leaves the window."""
    folder = zoo.model("mistral", num_hidden_layers=1)
    assert_generates_as_stock(device, folder, Oracle(folder), "fused", prompt=IDS[:27])


class Launches(TorchDispatchMode):
    """Lists the operations that would launch a kernel: all but views and allocations."""

    def __init__(self):
        super().__init__()
        self.recorded = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view and not any(word in str(operation) for word in ("empty", "view")):
            self.recorded.append(operation)
        return operation(*args, **kwargs or {})


def count_launches(forward, cache, metadata):
    launches = Launches()
    with launches_through(launches.recorded.append), launches:
        forward.run(cache, metadata)
    return len(launches.recorded)


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        (None, 10),
        (compressed(), 11),
        pytest.param(FINE_GRAINED, 11, marks=slow),
        pytest.param(int4(), 10, marks=slow),
    ],
)
def test_a_decoding_layer_takes_at_most_12_launches(device, zoo, tmp_path, quantization, expected):
    """The pass is recorded with a layer and with none. Its context is long enough to be split."""
    if device.type != "cpu":
        pytest.skip("the launches are counted in Triton's interpreter")
    folder = zoo.model("qwen3", dtype=torch.bfloat16, **SMALL)
    if quantization:
        folder = quantized_copy(folder, tmp_path / "m", quantization)
    with claiming_gpu("gfx942"):
        model = load(folder, device, "bfloat16")
        assert all(model.fast_paths.values())
        forward = model.forward
        cache = KVCache(model.cache_spec, 32, device)
        batch = Batch.of([Segment(range(32), 500, [7], logits_indices=(0,))])
        metadata = upload(batch, forward.tiling, device)
        whole = count_launches(forward, cache, metadata)
        outside = count_launches(replace(forward, layers=[]), cache, metadata)
    assert whole - outside == expected <= 12


def test_merging_leaves_no_second_copy_and_the_stock_layers_still_work(device, zoo):
    from draftwire_engine.gpu.layers.decoder import fuse_layers

    module = Oracle(zoo.model("qwen2", **SMALL)).model.to(device).requires_grad_(False)
    ids = torch.tensor([IDS[:5]], device=device)
    before = module(ids).logits
    attention = module.model.layers[0].self_attn
    originals = [weakref.ref(tensor.untyped_storage()) for tensor in attention.k_proj.parameters()]

    (layer,) = fuse_layers(module, {0: None})
    gc.collect()
    assert [original() for original in originals] == [None, None]
    for merged, names in ((layer.qkv, ("q_", "k_", "v_")), (layer.gate_up, ("gate_", "up_"))):
        parts = [
            tensor
            for name, tensor in layer.module.named_parameters()
            if name.endswith(tuple(f"{prefix}proj.weight" for prefix in names))
        ]
        assert {part.untyped_storage().data_ptr() for part in parts} == {merged.values.data_ptr()}
        assert sum(part.nbytes for part in parts) == merged.values.untyped_storage().nbytes()
    torch.testing.assert_close(module(ids).logits, before)


def test_a_mixture_keeps_its_graphs_and_a_step_reads_back_once(device, zoo):
    folder = zoo.model("mixtral", num_hidden_layers=1)
    assert_generates_as_stock(device, folder, Oracle(folder), "experts")


@pytest.mark.parametrize(
    ("family", "quantization", "broken", "off"),
    [
        ("llama", None, "rope.rope_table", ["fused"]),
        pytest.param("mixtral", None, "products.multiply_in_tiles", ["experts"], marks=slow),
        pytest.param(
            "llama", int4(), "products.multiply_in_tiles", ["fused", "quantized"], marks=slow
        ),
    ],
)
def test_a_wrong_kernel_is_turned_off_loudly_and_the_logits_stay_right(
    device, zoo, tmp_path, monkeypatch, caplog, family, quantization, broken, off
):
    from draftwire_engine.gpu import layers
    from draftwire_engine.gpu.layers import products, rope  # noqa: F401

    file, name = broken.split(".")
    right = getattr(getattr(layers, file), name)
    monkeypatch.setattr(getattr(layers, file), name, lambda *arguments: 1.1 * right(*arguments))
    folder = zoo.model(family, **SMALL)
    if quantization:
        folder = quantized_copy(folder, tmp_path / "m", quantization)
    model = load(folder, device)
    assert sorted(name for name, is_on in model.fast_paths.items() if not is_on) == off
    assert all(f"FAST PATH OFF: {name}" in caplog.text for name in off)
    assert not model.fused
    assert_prompt_equals_stock(model, folder)
