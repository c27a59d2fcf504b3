"""The engine against stock transformers, for each family, data type and code path."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from draftwire_engine import devices, families
from draftwire_engine.attention import reference
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache.blocks import BLOCK_SLOTS
from draftwire_engine.cpu import library
from draftwire_engine.errors import StartupError
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.loading.loader import load_model
from draftwire_engine.runner import Runner
from tests.support.oracle import Oracle
from tests.support.tiny import FAMILIES, VOCABULARY

IDS = [(index * 29 + 3) % VOCABULARY for index in range(40)]


def load(folder, *arguments, **options):
    return load_model(Checkpoint.find(str(folder)), torch.device("cpu"), *arguments, **options)


def paged_logits(model):
    """The logits of IDS, from two chunks, a tree that crosses a block, and a commit of its path."""
    runner = Runner(model, 1 << 20, 8)
    blocks = [5, 1, 3]
    neighbour = Segment([0], 0, IDS[30:37], (), (6,))
    first = runner.forward([Segment(blocks, 0, IDS[:9], (), range(9), state=0)])
    second = runner.forward([neighbour, Segment(blocks, 9, IDS[9:13], (), range(4), state=0)])[1:]
    tree = [IDS[13], 7, IDS[14], 8, 9, IDS[15], IDS[16]]
    third = runner.forward(
        [Segment(blocks, 13, tree, (-1, -1, 0, 1, 1, 4), (0, 2, 5, 6), state=0), neighbour]
    )[:-1]
    # The path is nodes 1, 4 and 5, in slots 15, 18 and 19. It goes to slots 14, 15 and 16.
    physical = (np.array(blocks)[:, None] * BLOCK_SLOTS + np.arange(BLOCK_SLOTS)).ravel()
    runner.move_slots(physical[[15, 18, 19]], physical[[14, 15, 16]])
    # A recurrent model replays those nodes' records instead.
    rest = Batch.of([Segment(blocks, 17, IDS[17:], (), range(23), state=0)])
    path = {"path_lens": np.array([3]), "path_records": np.array([1, 4, 5])}
    states = replace(rest.states, write_steps=rest.states.write_steps + 3, **path)
    fourth = runner.launch(replace(rest, states=states)).result().logits
    return torch.cat([first, second, third, fourth])


def assert_equals_stock(model, folder):
    torch.testing.assert_close(
        paged_logits(model), Oracle(folder).logits(IDS), rtol=1e-4, atol=2e-4
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_transformers_code_on_the_kernels_equals_stock_float32(zoo, family, dtype):
    folder = zoo.model(family, dtype=dtype)
    model = load(folder, fuse=False)
    assert not model.fused
    assert_equals_stock(model, folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_torch_alone_equals_stock(zoo, family, monkeypatch):
    monkeypatch.setenv(library.OVERRIDE, "torch")
    folder = zoo.model(family, dtype=torch.bfloat16)
    model = load(folder)
    assert model.kernels == "torch"
    assert_equals_stock(model, folder)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in ("llama", "mistral", "qwen2", "qwen3")),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        (
            "llama",
            {
                "rope_parameters": {
                    "rope_type": "yarn",
                    "factor": 4.0,
                    "rope_theta": 1e4,
                    "original_max_position_embeddings": 128,
                }
            },
        ),
    ],
)
def test_the_fused_decoder_equals_stock(zoo, kernels, family, options):
    folder = zoo.model(family, dtype=torch.bfloat16, **options)
    model = load(folder)
    assert (model.fused, model.kernels) == (True, kernels.name)
    assert_equals_stock(model, folder)


def test_fused_logits_have_the_same_bits_however_the_rows_arrive(zoo, kernels):
    model = load(zoo.model("mistral", dtype=torch.bfloat16))
    runner = Runner(model, 1 << 20, 8)
    one_by_one = [
        runner.forward([Segment([0, 1, 2], slot, [token], (), (0,))])
        for slot, token in enumerate(IDS)
    ]
    assert torch.equal(paged_logits(model), torch.cat(one_by_one))


@pytest.mark.parametrize(
    ("family", "options"),
    [("phi3", {"head_dim": 12}), ("llama", {"head_dim": 6}), ("olmo2", {}), ("granite", {})],
)
def test_other_families_and_head_sizes_work(zoo, family, options):
    folder = zoo.model(family, **options)
    assert_equals_stock(load(folder), folder)


def test_bfloat16_activations_stay_near_stock(zoo):
    folder = zoo.model(dtype=torch.bfloat16)
    logits = paged_logits(load(folder, "bfloat16"))
    stock = Oracle(folder).logits(IDS)
    assert logits.dtype == torch.bfloat16
    assert (logits - stock).norm() < 0.1 * stock.norm()


def test_large_keys_in_bfloat16_are_not_taken_for_a_fault(zoo, tmp_path):
    folder = Path(shutil.copytree(zoo.model("qwen2", dtype=torch.bfloat16), tmp_path / "model"))
    tensors = {
        name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()
    }
    # As in Qwen2's first layer, on the slowest frequency.
    for name, size in (("q", 66), ("k", 170)):
        tensors[f"model.layers.0.self_attn.{name}_proj.bias"][7::8] = size
    save_file(tensors, folder / "model.safetensors")
    assert load(folder, "bfloat16").dtype == torch.bfloat16


def test_float32_weights_are_not_rounded_when_the_config_misnames_them(zoo, tmp_path):
    folder = Path(shutil.copytree(zoo.model(), tmp_path / "model"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    assert_equals_stock(load(folder), zoo.model())


@pytest.mark.parametrize(
    ("model_type", "options", "reason"),
    [
        ("mamba", {}, "recurrent or hybrid"),
        ("jamba", {}, "recurrent or hybrid"),
        ("kimi_linear", {}, "recurrent or hybrid"),
        ("qwen3_next", {"layer_types": ["linear_attention"] * 48}, "only recurrent layers"),
        ("lfm2", {"full_attn_idxs": [0]}, "recurrent or hybrid"),
        ("rwkv", {}, "custom attention"),
        ("deepseek_v32", {}, "only full, sliding and chunked attention"),
        ("t5", {}, "not a decoder-only"),
        ("bloom", {}, "custom attention|max_position_embeddings"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, r"quantised \(gptq\)"),
    ],
)
def test_unsupported_models_are_refused_by_name_from_their_config_alone(
    tmp_path, model_type, options, reason
):
    AutoConfig.for_model(model_type, **options).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=rf"\({model_type}\) is not supported: .*({reason})"):
        Checkpoint.find(str(tmp_path))


def test_a_model_that_differs_from_stock_is_refused_at_load(zoo, monkeypatch):
    monkeypatch.setenv(library.OVERRIDE, "torch")
    monkeypatch.setattr(
        reference.SegmentMetadata, "mask", lambda self, options: torch.ones_like(self._causal_mask)
    )
    with pytest.raises(StartupError, match="differ from stock"):
        load(zoo.model())


def test_a_fused_decoder_that_differs_from_stock_gives_way(zoo, kernels, monkeypatch, caplog):
    # Granite scales its residuals, which the fused decoder does not.
    monkeypatch.setitem(
        families.FAMILIES, "granite", families.Family("Granite", (), fused_decoder=True)
    )
    folder = zoo.model("granite", residual_multiplier=0.3)
    assert_equals_stock(load(folder), folder)
    assert "runs unfused" in caplog.text


def test_missing_kernels_say_what_is_lost(zoo, monkeypatch, caplog):
    monkeypatch.setattr(library, "__file__", "/absent/library.py")
    assert load(zoo.model()).kernels == "torch"
    assert "twice the memory" in caplog.text


def test_broken_checkpoints_name_the_cause(zoo, tmp_path):
    with pytest.raises(StartupError, match=r"no config\.json"):
        load(tmp_path)
    folder = Path(shutil.copytree(zoo.model(), tmp_path / "model"))
    weights = folder / "model.safetensors"
    tensors = {
        name: tensor.clone()
        for name, tensor in load_file(weights).items()
        if name != "model.norm.weight"
    }
    save_file(tensors, weights)
    with pytest.raises(StartupError, match=r"lacks 1 weights, such as model\.norm\.weight"):
        load(folder)
    weights.write_bytes(weights.read_bytes()[:500])
    with pytest.raises(StartupError, match="cannot be read"):
        load(folder)
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match="pickled weights need --allow-pickle"):
        load(folder)


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "meta"])
def test_an_absent_device_is_refused(name):
    with pytest.raises(StartupError, match=f"--device {name}"):
        devices.choose_device(name)
    with pytest.raises(StartupError, match=f"--draft-device {name}"):
        devices.choose_device(name, "--draft-device")


@pytest.mark.parametrize(
    ("error", "raised", "message"),
    [
        (TypeError("a bug"), TypeError, "^a bug$"),
        (torch.OutOfMemoryError("no room"), StartupError, "does not fit on cpu: no room"),
    ],
)
def test_a_bug_or_a_lack_of_memory_is_not_called_an_unsupported_model(
    zoo, monkeypatch, error, raised, message
):
    def fail(*_):
        raise error

    monkeypatch.setenv(library.OVERRIDE, "torch")
    monkeypatch.setattr(reference.TorchAttention, "__call__", fail)
    with pytest.raises(raised, match=message):
        load(zoo.model())
