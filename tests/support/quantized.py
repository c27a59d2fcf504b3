"""Quantised copies of the tiny checkpoints, laid out as the published ones are."""

import json
import shutil
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from draftwire_engine import devices

FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True}
BY_TOKEN = {**FLOAT8, "strategy": "token", "dynamic": True}
FINE_GRAINED = {
    "quant_method": "fp8",
    "weight_block_size": [32, 32],
    "activation_scheme": "dynamic",
}
# Without `dequantize`, stock transformers would fetch a kernel from the hub.
MXFP4 = {"quant_method": "mxfp4", "dequantize": True}
_PROJECTIONS = ("proj.weight", "w1.weight", "w2.weight", "w3.weight")


def compressed(inputs=BY_TOKEN, **weights):
    """Returns the settings of compressed-tensors, by default for FP8 by channel."""
    weights = {**FLOAT8, "strategy": "channel", **weights}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized" if weights["type"] == "float" else "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


def int4(inputs=None, **weights):
    defaults = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
    return compressed(inputs, **defaults | weights)


def _as_fp8(name, weight, block, scale_name):
    # MI300 would read this as NaN.
    weight.view(-1)[weight.abs().argmin()] = -0.0
    largest = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
    spread = (largest / 448).kron(torch.ones(block))[: weight.shape[0], : weight.shape[1]]
    scales = largest.view(1) if largest.numel() == 1 else largest
    return {name: (weight / spread).to(torch.float8_e4m3fn), name + scale_name: scales / 448}


def _as_int4(name, weight, scheme, scale_dtype):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    groups = weight.unflatten(1, (-1, scheme["group_size"] or weight.shape[1]))
    scales = (groups.abs().amax(2) / 7).to(scale_dtype)
    stored = {f"{name}_scale": scales, f"{name}_shape": torch.tensor(weight.shape)}
    zero_points = torch.zeros(scales.shape, dtype=torch.int8)
    if not scheme["symmetric"]:
        zero_points.random_(-3, 4, generator=torch.Generator().manual_seed(0))
        stored[f"{name}_zero_point"] = pack_to_int32(zero_points, 4, packed_dim=0)
    codes = ((groups / scales[..., None]).round() + zero_points[..., None]).clamp(-8, 7)
    return stored | {f"{name}_packed": pack_to_int32(codes.flatten(1).to(torch.int8), 4)}


def _as_mxfp4(name, weight):
    """Returns random codes in the place of experts that are [experts, inputs, outputs]."""
    experts, inputs, outputs = weight.shape
    generator = torch.Generator().manual_seed(inputs)
    shape = (experts, outputs, inputs // 32)
    blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
    scales = torch.randint(121, 125, shape, generator=generator, dtype=torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}


def _quantized(name, tensor, quantization):
    if quantization["quant_method"] == "mxfp4":
        return _as_mxfp4(name, tensor) if name.endswith("_proj") else {name: tensor}
    if not name.endswith(_PROJECTIONS):
        return {name: tensor}
    weight = tensor.float()
    if quantization["quant_method"] == "fp8":
        return _as_fp8(name, weight, quantization["weight_block_size"], "_scale_inv")
    scheme = quantization["config_groups"]["group_0"]["weights"]
    if scheme["type"] == "int":
        return _as_int4(name, weight, scheme, tensor.dtype)
    blocks = {"channel": (1, weight.shape[1]), "tensor": tuple(weight.shape)}
    block = blocks.get(scheme["strategy"]) or scheme["block_structure"]
    return _as_fp8(name, weight, block, "_scale")


def quantized_copy(source, folder, quantization):
    """Returns the folder, as a string."""
    folder = Path(shutil.copytree(source, folder))
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors |= _quantized(name, tensor.clone(), quantization)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return str(folder)


@contextmanager
def claiming_gpu(name):
    """Makes the CPU pass for a GPU with FP8 arithmetic. Yields the types that the library multiplies."""
    operands = set()

    def product(rows, weights, row_scales, scales, bias=None, scale_result=None, out_dtype=None):
        operands.update((rows.dtype, weights.dtype))
        output = rows.float() @ weights.float() * row_scales * scales
        return (output if bias is None else output + bias).to(out_dtype)

    with (
        mock.patch.object(devices, "architecture", return_value=name),
        torch.library._scoped_library("aten", "IMPL") as library,
    ):
        # torch's own CPU kernel takes only one scale for a whole matrix.
        with warnings.catch_warnings(action="ignore"):
            library.impl("_scaled_mm", product, "CPU")
        yield operands
