"""Compares the Triton attention kernels with masked SDPA, on a model's real head sizes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from draftwire_engine.attention.interface import Attention, LayerOptions
from draftwire_engine.attention.reference import TorchAttention
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache.blocks import blocks_for
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.cache.spec import CacheSpec, PagedKVSpec
from draftwire_engine.devices import is_gpu
from draftwire_engine.gpu.attention import Tiling, TritonAttention
from draftwire_engine.gpu.metadata import AttentionMetadata, build_metadata, unpadded_shape

# The largest relative error that any row may have.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
# Long enough to be split between many programs. Triton's interpreter is too slow for that.
_CONTEXT = 1500
_INTERPRETER_CONTEXT = 100


class AttentionProblem:
    """One layer with random inputs and a random cache, on which either backend can run."""

    def __init__(
        self, layer: PagedKVSpec, segments: Sequence[Segment], device: torch.device
    ) -> None:
        self._batch = Batch.of(segments)
        self._tiling = Tiling(layer)
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int) -> torch.Tensor:
            return torch.randn(*shape, generator=generator).to(device, layer.dtype)

        blocks = [block for segment in segments for block in segment.blocks]
        self.cache = KVCache(CacheSpec({0: layer}, transposed_keys=False), 1 + max(blocks), device)
        for tensor in self.cache.layers[0]:
            tensor[blocks] = random(len(blocks), *tensor.shape[1:])

        # The query, key and value, with the strides that transformers' model code gives them.
        rows = len(self._batch.token_ids)
        self.inputs = [
            random(1, rows, layer.num_heads, layer.key_dim).transpose(1, 2),
            random(1, rows, layer.num_kv_heads, layer.key_dim).transpose(1, 2),
            random(1, rows, layer.num_kv_heads, layer.value_dim).transpose(1, 2),
        ]
        shape = unpadded_shape(self._batch, self._tiling.rows)
        buffer = build_metadata(self._batch, shape, self._tiling.rows).to(device)
        self._metadata = AttentionMetadata(buffer, shape)

    def run_triton(self, options: LayerOptions) -> torch.Tensor:
        return self._run(TritonAttention(self._tiling, self.cache, self._metadata), options)

    def run_torch(self, options: LayerOptions) -> torch.Tensor:
        return self._run(TorchAttention(self.cache, self._batch), options)

    def _run(self, attention: Attention, options: LayerOptions) -> torch.Tensor:
        query, key, value = self.inputs
        return attention(0, query, key, value, options)


def check_attention(
    layer: PagedKVSpec, layer_options: Iterable[LayerOptions], device: torch.device
) -> None:
    """Raises unless both backends agree on a decode, a tree behind many blocks, and a prefill."""
    context = _CONTEXT if is_gpu(device) else _INTERPRETER_CONTEXT
    tree_blocks = list(reversed(range(4, 4 + blocks_for(context + 6))))
    decode = Segment([3], 5, [0])
    tree = Segment(tree_blocks, context, [0] * 6, parents=(-1, -1, 0, 1, 1))
    prefill = Segment([2, 0, 1], 14, [0] * 21)
    for options in set(layer_options):
        problem = AttentionProblem(layer, [decode, tree, prefill], device)
        actual = problem.run_triton(options).float()
        expected = problem.run_torch(options).float()
        error = float(((actual - expected).norm(dim=(2, 3)) / expected.norm(dim=(2, 3))).max())
        if not error <= _TOLERANCES[layer.dtype]:
            raise RuntimeError(f"it differs from masked SDPA by {error:.2g}")
