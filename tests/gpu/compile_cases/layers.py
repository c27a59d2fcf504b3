from types import SimpleNamespace

import torch
from transformers import AutoConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from draftwire_engine.cache.kv_cache import PagedKV
from draftwire_engine.gpu.layers import activations, experts, products, rope
from draftwire_engine.quantization.weight import Weight
from tests.gpu.compile_cases import META

ROWS = 5
CACHE_BLOCKS = 100_000


def weights_of(case, *shape):
    """Returns a weight of that shape in each format that the architecture runs."""
    *leading, outputs, inputs = shape

    def tensor(rows, columns, dtype=None):
        return case.empty(*leading, rows, columns, dtype=dtype)

    packed = tensor(outputs, inputs // 2, torch.uint8)
    groups = inputs // 128
    weights = {
        "plain": Weight(case.empty(*shape)),
        "int4": Weight(packed, None, tensor(outputs, groups), tensor(outputs, groups, torch.uint8)),
        "mxfp4": Weight(packed, None, tensor(outputs, inputs // 32, torch.uint8)),
    }
    if case.fp8:
        values = case.empty(*shape, dtype=case.fp8)
        weights["fp8"] = Weight(values, None, tensor(outputs, 1, torch.float32))
        weights["fp8 blocks"] = Weight(values, None, tensor(outputs // 128, groups, torch.float32))
    return weights


def launch_row_kernels(case):
    shape = case.shape
    hidden = case.empty(ROWS, shape.hidden_size)
    norm = SimpleNamespace(weight=case.empty(shape.hidden_size), variance_epsilon=1e-5)
    for consumer in weights_of(case, 128, shape.hidden_size).values():
        activations.add_and_norm(consumer, norm, hidden, None)
        activations.add_and_norm(consumer, norm, hidden, hidden)
        activations.inputs_for(consumer, hidden)
    for consumer in weights_of(case, 128, shape.intermediate_size).values():
        activations.Gate()(consumer, case.empty(ROWS, 2 * shape.intermediate_size))


def launch_rope(case):
    shape = case.shape
    qkv = case.empty(ROWS, (shape.num_heads + 2 * shape.num_kv_heads) * shape.head_dim)
    table = case.empty(1 << 17, shape.head_dim)
    column = case.empty(ROWS, dtype=torch.int32)
    norm = SimpleNamespace(weight=case.empty(shape.head_dim), variance_epsilon=1e-6)
    llama, qwen3 = SimpleNamespace(), SimpleNamespace(q_norm=norm, k_norm=norm)
    for attention, cache_dtype in ((llama, None), (qwen3, None), (llama, case.fp8)):
        cache = case.empty(CACHE_BLOCKS, shape.num_kv_heads, 16, shape.head_dim, dtype=cache_dtype)
        rope.rotate_and_store(qkv, attention, table, column, PagedKV(cache, cache), column)


def launch_products(case):
    """Each shape's largest product gets the tiles for decoding, and the first shape's all others."""
    shape = case.shape
    weights = weights_of(case, shape.hidden_size, shape.intermediate_size)
    hidden = case.empty(ROWS, shape.intermediate_size)
    for name, weight in weights.items():
        inputs = activations.inputs_for(weight, hidden)
        if name == "plain" or (case.is_first_shape and name != "mxfp4"):
            products.multiply_invariantly(inputs, weight)
        if name in ("int4", "fp8 blocks"):
            for tile in products.TILES if case.is_first_shape else products.TILES[:1]:
                products.multiply_in_tiles(inputs, weight, tile)


def launch_experts(case, layer, formats, top_k, row_counts):
    gate_up, down = (Weight.of(layer, name) for name in ("gate_up_proj", "down_proj"))
    for name in formats:
        for weight_name, stock in (("gate_up_proj", gate_up), ("down_proj", down)):
            weight = stock if name == "plain" else weights_of(case, *stock.values.shape)[name]
            tensors = (weight.values, stock.bias, weight.scales, weight.zero_points)
            Weight(*tensors).assign_to(layer, weight_name)
        for rows in row_counts:
            chosen = case.empty(rows, top_k, dtype=torch.int64)
            hidden = case.empty(rows, down.outputs)
            experts.apply_experts(layer, hidden, chosen, case.empty(rows, top_k))


def launch(case):
    launch_row_kernels(case)
    launch_rope(case)
    launch_products(case)
    if case.is_first_shape:
        with META:
            qwen3 = Qwen3MoeExperts(AutoConfig.for_model("qwen3_moe")).to(case.shape.dtype)
            gpt_oss = GptOssExperts(AutoConfig.for_model("gpt_oss")).to(case.shape.dtype)
        launch_experts(case, qwen3, ["plain"], 8, (ROWS, 1000, 8000))
        launch_experts(case, qwen3, ["int4", *["fp8 blocks"] * bool(case.fp8)], 8, (ROWS,))
        launch_experts(case, gpt_oss, ["mxfp4"], 4, (ROWS, 2000, 8000))
