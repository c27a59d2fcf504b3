from dataclasses import replace

import numpy as np
import torch

from draftwire_engine.attention.interface import LayerOptions
from draftwire_engine.batch import Batch, synthetic_segment
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.cache.spec import CacheSpec, PagedKVSpec
from draftwire_engine.gpu.attention import TritonAttention, move_with_kernel
from draftwire_engine.gpu.metadata import upload
from draftwire_engine.gpu.tiling import Tiling
from tests.gpu.compile_cases import META

CACHE_BYTES = 100 << 30
PLAIN = LayerOptions(0.1, 0, 0.0)
SINKS = torch.empty(64, dtype=torch.bfloat16, device=META)
OTHER_FAMILIES = {
    "Gemma 2": (PagedKVSpec(16, 8, 256, 256, torch.float16), LayerOptions(0.1, 4096, 50.0)),
    "GPT-2": (PagedKVSpec(12, 12, 64, 64, torch.float32), PLAIN),
    "gpt-oss": (PagedKVSpec(64, 8, 64, 64, torch.bfloat16), LayerOptions(0.1, 128, 0.0, 0, SINKS)),
    "Llama 4": (PagedKVSpec(40, 8, 128, 128, torch.bfloat16), LayerOptions(0.1, 0, 0.0, 8192)),
    "Gemma 4, global": (PagedKVSpec(32, 4, 512, 512, torch.bfloat16), PLAIN),
    "DeepSeek-V3 / 8": (PagedKVSpec(16, 1, 576, 512, torch.bfloat16, latent=True), PLAIN),
}


def launch_layer(case, layer, options, invariant_splits=0):
    """Runs a window beside a prefill, and then moves a path."""
    spec = CacheSpec({0: layer}, transposed_keys=False)
    cache = KVCache(spec, CACHE_BYTES // spec.block_bytes, META)
    tiling = Tiling.for_programs(spec, 608, invariant_splits)
    window = synthetic_segment(5, 100, context=1000, as_guesses=True)
    metadata = upload(Batch.of([window, synthetic_segment(200, 100)]), tiling, META)
    query, key, value = (
        case.empty(1, metadata.shape.rows, heads, layer.key_dim, dtype=layer.dtype).transpose(1, 2)
        for heads in (layer.num_heads, layer.num_kv_heads, layer.num_kv_heads)
    )
    TritonAttention(tiling, cache, metadata)(0, query, key, value, options)
    cache.mover = move_with_kernel
    cache.move(np.array([[3, 2]]))


def launch(case):
    shape = case.shape
    dims = (shape.head_dim, shape.head_dim)
    layer = PagedKVSpec(shape.num_heads, shape.num_kv_heads, *dims, shape.dtype)
    launch_layer(case, layer, PLAIN)
    launch_layer(case, layer, PLAIN, invariant_splits=8)
    if shape.name == "8B":
        launch_layer(case, replace(layer, fp8_dtype=case.fp8 or torch.float8_e4m3fn), PLAIN)
    if case.is_first_shape:
        for layer, options in OTHER_FAMILIES.values():
            launch_layer(case, layer, options)
