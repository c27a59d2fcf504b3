import torch

from draftwire_engine.attention.interface import LayerOptions
from draftwire_engine.batch import Batch, synthetic_segment
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.cache.spec import CacheSpec, PagedKVSpec
from draftwire_engine.gpu.attention import Tiling, TritonAttention
from draftwire_engine.gpu.metadata import AttentionMetadata, build_metadata, unpadded_shape
from tests.gpu.compile_cases import META

CACHE_BYTES = 100 << 30
PLAIN = LayerOptions(0.1, 0, 0.0)
GEMMA_2 = PagedKVSpec(16, 8, 256, 256, torch.float16), LayerOptions(0.1, 4096, 50.0)
GPT_2 = PagedKVSpec(12, 12, 64, 64, torch.float32), PLAIN


def launch_layer(case, layer, options):
    spec = CacheSpec({0: layer}, transposed_keys=False)
    cache = KVCache(spec, CACHE_BYTES // spec.block_bytes, META)
    tiling = Tiling(layer)
    batch = Batch.of([synthetic_segment(5, 100, context=1000, as_guesses=True)])
    shape = unpadded_shape(batch, tiling.rows)
    metadata = AttentionMetadata(build_metadata(batch, shape, tiling.rows).to(META), shape)
    query, key, value = (
        case.empty(1, shape.rows, heads, layer.key_dim, dtype=layer.dtype).transpose(1, 2)
        for heads in (layer.num_heads, layer.num_kv_heads, layer.num_kv_heads)
    )
    TritonAttention(tiling, cache, metadata)(0, query, key, value, options)


def launch(case):
    shape = case.shape
    dims = (shape.head_dim, shape.head_dim)
    launch_layer(case, PagedKVSpec(shape.num_heads, shape.num_kv_heads, *dims, shape.dtype), PLAIN)
    if case.is_first_shape:
        launch_layer(case, *GEMMA_2)
        launch_layer(case, *GPT_2)
