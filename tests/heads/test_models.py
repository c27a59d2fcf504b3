"""Each kind of head gives the logits of an independent implementation, across a rejection.

scripts/make_head_fixtures.py made the fixtures. MTP is compared with transformers as the test runs.
"""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache.blocks import BLOCK_SLOTS
from draftwire_engine.cpu.library import load_kernels
from draftwire_engine.errors import StartupError
from draftwire_engine.heads.checkpoint import find_head
from draftwire_engine.heads.loader import load_head
from draftwire_engine.heads.tensors import TensorFiles
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.model import Model
from tests.heads.checkpoints import FIXTURES, read, with_mtp, write

INPUTS = load_file(FIXTURES / "target/inputs.safetensors")
TEXT = INPUTS["text"].numpy()
ROUNDS = list(zip(INPUTS["anchors"].tolist(), INPUTS["guesses"].numpy(), strict=True))
TAPS = (2, 4, 5)
BLOCKS = [3, 1]
SLOTS = (np.array(BLOCKS)[:, None] * BLOCK_SLOTS + np.arange(BLOCK_SLOTS)).ravel()
CPU = torch.device("cpu")
HEADS = ["eagle3", "eagle3_normed", "eagle3_deep", "dflash", "dflash_speculators", "dspark"]
# transformers takes the class of the MTP norms from the last layer, as in published checkpoints.
HYBRID = {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
MTP_FAMILIES = {
    "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "deepseek_v3": {},
    "qwen3_next": HYBRID,
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID,
}


def found(head, target=FIXTURES / "target", **options):
    return find_head(str(head), Checkpoint.find(str(target)), **options)


def runner_for(checkpoint, kernels=None, device=CPU, blocks=4):
    kernels = kernels or load_kernels().name
    target = Model(None, None, device, torch.float32, 512, 0, kernels)
    fast_paths = {}
    runner = load_head(checkpoint, target).runner(
        blocks, 128, fast_paths, graphs=kernels == "triton"
    )
    assert all(fast_paths.values())
    assert bool(fast_paths) == (kernels != "torch")
    return runner


def stepped_logits(runner, taps):
    """Drafts three steps in each round. The second level of the tree has a sibling to be ignored."""
    rounds = []
    cached = 0
    if runner.can_store:
        cached = 9
        runner.store(taps[:cached], TEXT[1 : cached + 1], np.arange(cached), SLOTS[:cached])
    for anchor, guesses in ROUNDS:
        root = Segment(BLOCKS, cached, TEXT[cached + 1 : anchor + 1], (), [anchor - cached - 1])
        first, features = runner.step(Batch.of([root]), runner.project(taps[cached:anchor]))
        level = Segment(BLOCKS, anchor, [0, guesses[0]], (-1, -1), [1])
        second, features = runner.step(Batch.of([level]), features[[0, 0]])
        level = Segment(BLOCKS, anchor + 2, [guesses[1]], (-1, -1, 1), [0])
        third, _ = runner.step(Batch.of([level]), features)
        rounds.append(torch.cat((first, second, third)))
        cached = anchor
    return {"logits": torch.stack(rounds)}


def block_logits(runner, taps):
    """Fills a block in each round, behind another request's."""
    results = {"logits": [], "confidences": []}
    cached = 0
    count = runner.config.num_guesses
    for anchor, guesses in ROUNDS:
        new = np.arange(cached, anchor)
        runner.store(taps[cached:anchor], TEXT[new + 1], new, SLOTS[new])
        batch = Batch.of([Segment([0], 0, [5]), Segment(BLOCKS, anchor, [TEXT[anchor]])])
        states, logits = runner.fill(batch)
        previous_ids = np.array([TEXT[anchor], *guesses])[:count]
        results["logits"].append(runner.logits_after(logits[count:], previous_ids))
        if runner.config.has_confidence:
            results["confidences"].append(runner.confidence(states[count:], previous_ids))
        cached = anchor
    return {name: torch.stack(rounds) for name, rounds in results.items() if rounds}


def assert_equals_fixture(runner, name):
    draft = stepped_logits if name.startswith("eagle3") else block_logits
    actual = draft(runner, INPUTS["hidden_states"].to(runner.cache.device))
    expected = load_file(FIXTURES / name / "expected.safetensors")
    if (is_known := read(FIXTURES / name)[1].get("t2d")) is not None:
        spread = torch.full((*expected["logits"].shape[:2], len(is_known)), -torch.inf)
        spread[..., is_known] = expected["logits"]
        expected["logits"] = spread
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, check_device=False)


@pytest.mark.parametrize("kernels", [None, "torch"])
@pytest.mark.parametrize("name", HEADS)
def test_a_head_equals_its_authors_implementation(name, kernels):
    checkpoint = found(FIXTURES / name)
    assert checkpoint.taps == TAPS
    assert_equals_fixture(runner_for(checkpoint, kernels), name)


def flattened(name, **fields):
    """Returns a fixture that speculators saved, with its layer's sizes at the top level."""
    config, tensors = read(FIXTURES / name)
    flat = config["transformer_layer_config"] | {"draft_vocab_size": config["draft_vocab_size"]}
    # Older files give RoPE's base this way.
    flat["rope_theta"] = flat.pop("rope_parameters")["rope_theta"]
    return flat | fields, tensors


NESTED = "eagle_aux_hidden_state_layer_ids"
DSPARK = {
    "target_layer_ids": [1, 3, 4],
    "block_size": 4,
    "mask_token_id": 63,
    "markov_rank": 8,
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}
LAYOUTS = {
    "original": ("eagle3", "LlamaForCausalLM", {}),
    "SpecForge": ("eagle3", "LlamaForCausalLMEagle3", {"eagle_config": {NESTED: [1, 3, 4]}}),
    "NVIDIA": ("eagle3", "LlamaForCausalLMEagle3", {"eagle_config": {NESTED: [2, 4, 5]}}),
    "DeepSpec": (
        "eagle3_normed",
        "Qwen3Eagle3Model",
        {"target_layer_ids": [1, 3, 4], "fc_norm": True, "norm_output": True},
    ),
    "DSpark of DeepSpec": ("dspark", "Qwen3DSparkModel", DSPARK),
    "DSpark of SpecForge": ("dspark", "DSparkDraftModel", {"dflash_config": DSPARK}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_published_layout_is_the_same_head(layout, tmp_path, caplog):
    name, architecture, fields = LAYOUTS[layout]
    config, tensors = flattened(name, architectures=[architecture], **fields)
    if architecture.startswith("Llama"):
        tensors = {key.replace("layers.0.", "midlayer."): value for key, value in tensors.items()}
    with caplog.at_level(logging.INFO):
        assert_equals_fixture(runner_for(found(write(tmp_path, config, tensors))), name)
    assert "hidden states after 2, 4, 5 layers" in caplog.text


def test_pickled_weights_load_only_if_allowed(tmp_path):
    config, tensors = read(FIXTURES / "eagle3")
    write(tmp_path, config, {})
    (tmp_path / "model.safetensors").unlink()
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    with pytest.raises(StartupError, match="--allow-pickle"):
        found(tmp_path)
    target = replace(Checkpoint.find(str(FIXTURES / "target")), allow_pickle=True)
    assert_equals_fixture(runner_for(find_head(str(tmp_path), target)), "eagle3")


REFUSALS = [
    ("eagle3", {"speculators_model_type": "peagle"}, {}, "it is a peagle"),
    ("dflash", {"architectures": ["DFlash2DraftModel"]}, {}, "it is a DFlash2DraftModel"),
    ("target", {"architectures": ["LlamaForCausalLM"]}, {}, "goes in --draft-model"),
    ("eagle3", {"eagle_config": {"use_mtp_layernorm": True}}, {}, "use_mtp_layernorm=True"),
    ("eagle3", {"spec_config": {"norm_output": True}}, {}, "in spec_config"),
    ("dspark", {"markov_head_type": "rnn"}, {}, "markov_head_type='rnn'"),
    ("dflash", {"attention_sink_bias": True}, {}, "attention_sink_bias"),
    ("dflash", {"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor"),
    ("dflash", {"model_type": "gemma3"}, {}, "of type gemma3"),
    ("dflash", {"vocab_size": 70}, {}, "whose vocab_size is 70"),
    ("dflash", {"num_target_layers": 36}, {}, "whose num_hidden_layers is 36"),
    ("dflash", {"num_attention_heads": "many"}, {}, "config.json is not valid"),
    ("dspark", {"mask_token_id": None}, {}, "no mask_token_id"),
    ("dspark", {"aux_hidden_state_layer_ids": None}, {}, "--draft-head-taps"),
    ("eagle3", {"target_hidden_size": 64}, {}, "whose hidden_size is 64"),
    ("eagle3", {NESTED: [2, 4, 9]}, {}, "the target has 8 layers"),
    ("eagle3", {NESTED: [2, 4]}, {}, r"fc.weight is \[32, 96\]"),
    ("eagle3", {"fc_norm": True}, {}, "lacks the tensor fc_norm.0.weight"),
    ("eagle3", {}, {"layers.0.self_attn.g_proj.weight": torch.ones(2)}, "g_proj"),
    ("eagle3", {}, {"d2t": torch.full((40,), 30)}, "d2t leads outside"),
]


@pytest.mark.parametrize(("name", "fields", "added", "reason"), REFUSALS)
def test_a_head_that_cannot_be_used_is_refused_by_name(name, fields, added, reason, tmp_path):
    config, tensors = read(FIXTURES / name)
    with pytest.raises(StartupError, match=f"--draft-head .* cannot be used: .*{reason}"):
        found(write(tmp_path, config | fields, tensors | added))


def test_mtp_is_refused_for_a_target_that_has_none(zoo):
    with pytest.raises(StartupError, match="the target is a llama"):
        found("mtp", zoo.model())
    with pytest.raises(StartupError, match=r"has no MTP layer: it lacks model\.layers\.2\.enorm"):
        found("mtp", zoo.model("deepseek_v3"))


def test_taps_can_be_overridden():
    assert found(FIXTURES / "dflash", taps=(0, 3, 8)).taps == (0, 3, 8)


@torch.no_grad()
def transformers_mtp_logits(folder, states):
    target = AutoModelForCausalLM.from_pretrained(folder)
    # Its classes know only the layer numbers of the published checkpoints, and not Qwen's count.
    target._keys_to_ignore_on_load_unexpected = [r"^mtp.*", r"model\.layers\.2\..*"]
    if target.config.model_type.startswith("qwen"):
        target._keys_to_ignore_on_load_unexpected.pop()
        target.config.num_mtp_layers = 1
        target.config.mtp_layer_types = ["full_attention"]
    mtp = MtpModel.from_pretrained(target)
    rounds = []
    for anchor, guesses in ROUNDS:
        # With no cache to go stale, each step runs the whole text again.
        token_ids = torch.tensor([*TEXT[1 : anchor + 1], *guesses[:2]])[None]
        features = states[None, :anchor]
        for length in range(anchor, anchor + 3):
            positions = torch.arange(length)[None]
            cache = MtpCache(config=mtp.config)
            output = mtp.forward_layer(0, features, positions, cache, token_ids[:, :length])
            features = torch.cat((features, output[:, -1:]), dim=1)
        rounds.append(target.lm_head(features[0, anchor:]))
    return torch.stack(rounds)


@pytest.mark.parametrize("family", MTP_FAMILIES)
def test_mtp_equals_transformers(zoo, family, tmp_path):
    folder = with_mtp(zoo, tmp_path / "target", family, **MTP_FAMILIES[family])
    checkpoint = found("mtp", folder)
    states = INPUTS["hidden_states"][:, : checkpoint.target_config.hidden_size]
    actual = stepped_logits(runner_for(checkpoint), states)["logits"]
    torch.testing.assert_close(
        actual, transformers_mtp_logits(folder, states), rtol=1e-3, atol=1e-3
    )


def test_fp8_weights_are_scaled_as_they_are_read(tmp_path):
    levels = torch.arange(15.0).view(3, 5).to(torch.float8_e4m3fn)
    scales = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    write(tmp_path, {}, {"a.weight": levels, "a.weight_scale_inv": scales})
    files = TensorFiles([tmp_path / "model.safetensors"], block_size=(2, 4))
    expected = [[0, 1, 2, 3, 8], [5, 6, 7, 8, 18], [30, 33, 36, 39, 56]]
    assert files.read_weight("a.weight", torch.float32).tolist() == expected
