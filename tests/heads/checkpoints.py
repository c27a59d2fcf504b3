"""Builds checkpoints of draft heads for tests."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny import TOKENS

FIXTURES = Path(__file__).with_name("fixtures")
# The shape of a target that those heads fit.
FITTING = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 8, "tokens": TOKENS[:64]}


def read(folder):
    """Returns a checkpoint's configuration and tensors."""
    folder = Path(folder)
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def write(folder, config, tensors, copy_of=None):
    if copy_of:
        shutil.copytree(copy_of, folder)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


def with_mtp(zoo, folder, family, **options):
    """Returns a target that has a random MTP layer, under the names of published checkpoints."""
    target = zoo.model(family, **options)
    config, tensors = read(target)
    _, donor = read(zoo.model(family, **options, seed=7))
    layers = config["num_hidden_layers"]
    width = config["hidden_size"]
    if family.startswith("qwen"):
        prefix = "mtp.layers.0."
        names = [
            f"mtp.{name}" for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")
        ]
        source = config["layer_types"].index("full_attention")
    else:
        prefix = f"model.layers.{layers}."
        names = [prefix + name for name in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
        source = layers - 1
        # These copies are in the published files too, and must not be read.
        for copied in ("embed_tokens", "shared_head.head"):
            tensors[f"{prefix}{copied}.weight"] = torch.zeros(config["vocab_size"], width)
    for name, tensor in donor.items():
        if f".layers.{source}." in name:
            tensors[prefix + name.split(f".layers.{source}.")[1]] = tensor
    generator = torch.Generator().manual_seed(0)
    *norms, projection = names
    for name in norms:
        tensors[f"{name}.weight"] = 1 + 0.3 * torch.randn(width, generator=generator)
    tensors[f"{projection}.weight"] = 0.2 * torch.randn(width, 2 * width, generator=generator)
    return write(folder, config, tensors, copy_of=target)
