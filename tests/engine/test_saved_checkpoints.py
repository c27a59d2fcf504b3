"""Checkpoints as people save and publish them: each gives stock's output, or a clear error."""

import base64
import hashlib
import json
import shutil
from functools import partial
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from draftwire_draft.text.processor import load_tokenizer
from draftwire_engine.errors import StartupError
from draftwire_engine.loading import hub as hub_files
from draftwire_engine.loading import loader
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.loading.support import context_length
from draftwire_verifier.loading import tokenizer_files
from tests.engine.test_models import assert_equals_stock, load, paged_logits
from tests.support import tiny
from tests.support.bench import Bench
from tests.support.hub import COMMIT, Hub
from tests.support.oracle import Oracle
from tests.support.tiny import EOS, PROMPT, VOCABULARY

ADAPTER = json.dumps({"peft_type": "LORA", "base_model_name_or_path": "acme/base"})


@pytest.fixture
def copy_of(zoo, tmp_path):
    def copy(*family, **options):
        return Path(shutil.copytree(zoo.model(*family, **options), tmp_path / "model"))

    return copy


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def shard(folder):
    """Replaces model.safetensors with an index and shards, whose names follow no convention."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {key: f"part[{index % 2}].safetensors" for index, key in enumerate(tensors)}
    for name in set(files.values()):
        save_file({key: tensors[key] for key in files if files[key] == name}, folder / name)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return sorted({folder / name for name in files.values()})


def test_the_tokenizers_eos_ends_a_reply_as_the_stated_one_does(copy_of, oracle):
    truth = oracle.generate(PROMPT, 6, temperature=0)
    assert truth[2] not in truth[:2]
    folder = copy_of()
    edit(folder / "tokenizer_config.json", eos_token=tiny.TOKENS[truth[2]])
    bench = Bench(str(folder))
    assert bench.target.info.eos_token_ids == [EOS, truth[2]]
    assert bench.generate(PROMPT, max_tokens=6, temperature=0).output == truth[:3]


@pytest.mark.parametrize(
    ("stated", "ids"),
    [(None, [7, EOS]), ([], [EOS]), (-1, [EOS]), ([9, EOS, 9, VOCABULARY], [9, EOS])],
)
def test_eos_ids_in_each_form(copy_of, stated, ids):
    folder = copy_of(eos_token_id=7)
    edit(folder / "generation_config.json", eos_token_id=stated)
    assert Checkpoint.find(str(folder)).eos_token_ids(tiny.tokenizer(), VOCABULARY) == ids


@pytest.mark.parametrize(
    ("family", "key", "stays_narrow"),
    [
        ("llama", "model.norm.weight", True),
        ("llama", "model.layers.0.self_attn.k_proj.weight", True),
        ("gpt2", "transformer.ln_f.bias", True),
        ("mixtral", "model.layers.1.block_sparse_moe.gate.weight", True),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.2.w1.weight", False),
    ],
)
def test_one_float32_tensor_is_neither_rounded_nor_widens_the_rest(
    copy_of, caplog, family, key, stays_narrow
):
    folder = copy_of(family, dtype=torch.bfloat16)
    tensors = load_file(folder / "model.safetensors")
    # bfloat16 would round this change away.
    tensors[key] = tensors[key].float() * 1.0015
    save_file(tensors, folder / "model.safetensors")
    checkpoint = Checkpoint.find(str(folder))
    assert checkpoint.stored_dtype() == torch.bfloat16

    module = loader._read_exact_weights(checkpoint, torch.device("cpu"))
    assert (module.get_input_embeddings().weight.dtype == torch.bfloat16) == stays_narrow
    assert ("is held in float32" in caplog.text) != stays_narrow
    stock = Oracle(folder).model.state_dict()
    assert all(value.float().equal(stock[name]) for name, value in module.state_dict().items())
    assert_equals_stock(load(folder), folder)


@pytest.mark.parametrize(
    ("family", "dtype", "options"),
    [
        ("qwen2", torch.float32, {}),
        ("llama", torch.bfloat16, {}),
        ("qwen3", torch.float32, {"quantise": True}),
        ("qwen2", torch.float32, {"fuse": False}),
        ("mixtral", torch.float32, {}),
        ("gemma2", torch.float32, {}),
        ("gpt2", torch.float32, {}),
        ("llama", torch.bfloat16, {"dtype_name": "bfloat16"}),
    ],
)
def test_overwriting_the_weights_file_changes_nothing(copy_of, family, dtype, options):
    folder = copy_of(family, dtype=dtype)
    model = load(folder, **options)
    before = paged_logits(model)
    path = folder / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert paged_logits(model).equal(before)
    # Only now is truncation tried, since it would end the process if the file were still read.
    path.write_bytes(b"")
    assert paged_logits(model).equal(before)


@pytest.mark.parametrize(
    ("files", "name", "complaint"),
    [
        ({"adapter_config.json": ADAPTER}, "", "a LoRA adapter for acme/base: merge it first"),
        ({"adapter_config.json": "{"}, "", "a LoRA adapter for another model"),
        ({"m.Q4_K_M.gguf": "GGUF"}, "", "GGUF is not supported"),
        ({"m.gguf": "GGUF"}, "m.gguf", "GGUF is not supported"),
        ({}, "m-GGUF:Q4_K_M", "GGUF is not supported"),
        ({"params.json": "{}", "consolidated.safetensors": ""}, "", "own format"),
        ({"checkpoint-500/config.json": "{}"}, "", r"did you mean .*checkpoint-500\?"),
        ({"model.safetensors": ""}, "model.safetensors", "is a file; give the folder"),
        ({}, "misspelt", "no such path exists"),
    ],
)
def test_what_is_not_a_checkpoint_is_named(tmp_path, files, name, complaint):
    for file, text in files.items():
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(text)
    with pytest.raises(StartupError, match=complaint):
        Checkpoint.find(str(tmp_path / name))


def test_an_adapter_beside_weights_gets_a_warning_and_without_them_an_error(
    copy_of, target, caplog
):
    folder = copy_of()
    (folder / "adapter_config.json").write_text(ADAPTER)
    assert_equals_stock(load(folder), target)
    assert "the adapter is not applied" in caplog.text
    with Checkpoint.find(str(folder)).folder_without_adapter() as loaded_from:
        assert not (loaded_from / "adapter_config.json").exists()
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="a LoRA adapter for acme/base"):
        load(folder)


def test_a_model_for_another_task_is_not_served_in_silence(copy_of, caplog):
    folder = copy_of(tie_word_embeddings=True)
    load(folder)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]

    edit(folder / "config.json", architectures=["LlamaForSequenceClassification"])
    with pytest.raises(StartupError, match="LlamaForSequenceClassification, which does not"):
        load(folder)

    edit(folder / "config.json", architectures=["LlamaModel"], num_hidden_layers=1)
    load(folder)
    assert "saved as an embedding model" in caplog.text
    assert "weights that its configuration does not use, such as model.layers.1" in caplog.text


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
def test_settings_left_from_training_change_nothing(copy_of, zoo, family):
    folder = copy_of(family)
    edit(
        folder / "config.json",
        attention_dropout=0.5,
        gradient_checkpointing=True,
        output_attentions=True,
        output_hidden_states=True,
        output_router_logits=True,
        return_dict=False,
        router_jitter_noise=0.5,
        use_cache=False,
    )
    assert_equals_stock(load(folder, fuse=False), zoo.model(family))


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("stated", "rope", "context"),
    [
        (64, YARN, 256),
        (256, YARN, 256),
        (80, YARN, 256),
        (64, {"rope_type": "linear", "factor": 2.0}, 128),
        (64, {"rope_type": "dynamic", "factor": 2.0}, 64),
    ],
)
def test_rope_scaling_extends_the_context(copy_of, stated, rope, context):
    folder = copy_of()
    edit(folder / "config.json", max_position_embeddings=stated, rope_parameters=rope)
    assert context_length(Checkpoint.find(str(folder)).config) == context


def test_a_prompt_past_the_stated_length_equals_stock_under_yarn(zoo):
    folder = zoo.model(max_position_embeddings=64, rope_parameters=dict(YARN))
    prompt = (PROMPT * 18)[:159]
    output = Bench(folder).generate(prompt, max_tokens=8, seed=1).output
    assert output == Oracle(folder).generate(prompt, 8, seed=1)


def test_the_index_decides_which_files_are_the_weights(copy_of, target):
    folder = copy_of()
    shards = shard(folder)
    digest = Checkpoint.find(str(folder)).weights_digest()
    (folder / "model-00001-of-00009.safetensors").write_text("a stale shard")
    checkpoint = Checkpoint.find(str(folder))
    assert (checkpoint.weight_files, checkpoint.weights_digest()) == (shards, digest)
    assert_equals_stock(load(folder), target)

    shards[1].unlink()
    with pytest.raises(StartupError, match=r"lacks the weight file part\[1\]"):
        load(folder)
    edit(folder / "model.safetensors.index.json", weight_map={"lm_head.weight": "head.bin"})
    with pytest.raises(StartupError, match="--allow-pickle"):
        load(folder)


def test_a_single_file_beside_shards_is_what_transformers_loads(copy_of, good_draft, caplog):
    folder = copy_of()
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(folder, max_shard_size="50KB")
    shutil.copy(Path(good_draft) / "model.safetensors", folder)
    assert Checkpoint.find(str(folder)).weight_files == [folder / "model.safetensors"]
    assert "The shards are not used" in caplog.text
    assert_equals_stock(load(folder), good_draft)


def test_a_checkpoint_with_only_tekken_json_has_a_tokenizer(copy_of):
    folder = copy_of("mistral")
    for path in folder.glob("token*"):
        path.unlink()
    pieces = [*(bytes([byte]) for byte in range(256)), b"ab"]
    specials = ["<unk>", "<s>", "</s>"]
    tekken = {
        "config": {"pattern": r"\S+|\s+", "default_num_special_tokens": 3, "version": "v7"},
        "vocab": [{"token_bytes": base64.b64encode(piece).decode()} for piece in pieces],
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(specials)],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    sent = load_tokenizer(tokenizer_files(Checkpoint.find(str(folder)).tokenizer()))
    assert sent.encode("abc", add_special_tokens=False) == [3 + 256, 3 + ord("c")]


@pytest.mark.parametrize(("family", "pieces"), [("mistral", ["1", "2"]), ("llama", ["12"])])
def test_mistrals_regex_is_corrected_and_no_other(copy_of, family, pieces):
    folder = copy_of(family)
    edit(folder / "config.json", transformers_version="4.50.0")
    # transformers knows the faulty tokenizers by their size.
    backend = Tokenizer(models.BPE({str(number): number for number in range(100_001)}, []))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(r"\p{N}{1,3}"), "isolated")]
    )
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    sent = load_tokenizer(tokenizer_files(Checkpoint.find(str(folder)).tokenizer()))
    split = sent.backend_tokenizer.pre_tokenizer.pre_tokenize_str("12")
    assert [piece for piece, _ in split] == pieces


def test_a_blob_is_known_by_its_first_link_and_not_by_its_xet_hash(tmp_path):
    sha256, xet_hash = "a" * 64, "b" * 64
    shared = tmp_path / "blobs/bb" / xet_hash
    blob = tmp_path / "models--a--b/blobs" / sha256
    file = tmp_path / "models--a--b/snapshots" / COMMIT / "model.safetensors"
    for path in (shared, blob, file):
        path.parent.mkdir(parents=True)
    shared.write_bytes(b"weights")
    blob.symlink_to(f"../../blobs/bb/{xet_hash}")
    file.symlink_to(f"../../blobs/{sha256}")
    assert hub_files.sha256(file) == sha256
    assert hub_files.sha256(shared) == hashlib.sha256(b"weights").hexdigest()


def test_a_cache_smaller_than_the_context_gets_a_warning(target, caplog):
    Bench(target, cache_size=6 * 8192)
    assert "holds 96 tokens, so no request can use the whole context of 512" in caplog.text


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        download = partial(huggingface_hub.snapshot_download, endpoint=server.url, token=False)
        monkeypatch.setattr(hub_files, "snapshot_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        yield server


@pytest.mark.parametrize(
    ("name", "revision", "complaint"),
    [
        ("acme/gated", None, "it is gated; .* HF_TOKEN"),
        ("acme/misspelt", None, "no such model; check the spelling, or set HF_TOKEN"),
        ("acme/model", "v9", "no branch, tag or commit called v9"),
        ("acme/gguf", None, "GGUF is not supported"),
    ],
)
def test_a_failed_download_names_its_cause(hub, target, tmp_path, name, revision, complaint):
    (tmp_path / "gguf/Q8").mkdir(parents=True)
    (tmp_path / "gguf/Q8/m.gguf").touch()
    shutil.copy(Path(target) / "config.json", tmp_path / "gguf")
    hub.repositories = dict.fromkeys(("acme/gated", "acme/model"), Path(target))
    hub.repositories["acme/gguf"] = tmp_path / "gguf"
    hub.gated = {"acme/gated"}
    with pytest.raises(StartupError, match=complaint):
        Checkpoint.find(name, revision).tokenizer()


def test_a_download_has_the_named_templates_and_shards_and_nothing_else(hub, copy_of, target):
    folder = hub.repositories["acme/model"] = copy_of()
    shard(folder)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("with tools")
    needed = {str(path.relative_to(folder)) for path in folder.rglob("*.*")}
    for name in ("trainer_state.json", "model-00001-of-00009.safetensors", "pytorch_model.bin"):
        (folder / name).write_text(name)

    sent = load_tokenizer(tokenizer_files(Checkpoint.find("acme/model").tokenizer()))
    assert sent.chat_template == {"default": tiny.TEMPLATE, "tool_use": "with tools"}
    assert_equals_stock(load("acme/model"), target)
    assert hub.requested == needed


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_offline_the_cache_needs_only_the_files_that_are_used(hub, copy_of, monkeypatch, revision):
    folder = hub.repositories["acme/model"] = copy_of()
    unused = ["trainer_state.json", "tokenizer.model"]
    for name in unused:
        (folder / name).write_text(name)
    cached = Path(hub_files.snapshot_download("acme/model", ignore_patterns=unused))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    checkpoint = Checkpoint.find("acme/model", revision)
    assert checkpoint.weight_files == [cached / "model.safetensors"]
    assert checkpoint.tokenizer().chat_template == tiny.TEMPLATE
    for name in ("model.safetensors", "generation_config.json"):
        (cached / name).resolve().unlink()
        with pytest.raises(StartupError, match=f"missing .{name}"):
            Checkpoint.find("acme/model", revision).weights_digest()
