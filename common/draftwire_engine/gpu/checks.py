"""Compares the attention kernels with masked SDPA, on a model's own shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch

from draftwire_engine.attention.interface import Attention, LayerOptions, TorchAttention
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache.blocks import blocks_for
from draftwire_engine.cache.kv_cache import CacheShape, KVCache
from draftwire_engine.gpu.attention import Tiling, TritonAttention
from draftwire_engine.gpu.metadata import Layout, describe, exact_shape

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


class AttentionProblem:
    """One layer's random inputs and cache."""

    def __init__(
        self, shape: CacheShape, segments: Sequence[Segment], device: torch.device
    ) -> None:
        self._shape, self._batch = replace(shape, layers=1, transposed_keys=False), Batch(segments)
        generator = torch.Generator().manual_seed(0)
        self.cache = KVCache(self._shape, 1 + max(max(own.blocks) for own in segments), device)
        used = [block for segment in segments for block in segment.blocks]
        for tensor in (self.cache.keys, self.cache.values):
            tensor[0, used] = torch.randn(len(used), *tensor.shape[2:], generator=generator).to(
                tensor
            )
        rows, tiling = len(self._batch.token_ids), Tiling(self._shape)
        sizes = (
            (shape.heads, shape.key_dim),
            (shape.kv_heads, shape.key_dim),
            (shape.kv_heads, shape.value_dim),
        )
        self.inputs = [
            torch.randn(1, rows, *size, generator=generator).to(device, shape.dtype).transpose(1, 2)
            for size in sizes
        ]
        exact = exact_shape(self._batch, tiling.rows)
        layout = Layout(describe(self._batch, exact, tiling.rows).to(device), exact)
        self.attentions: dict[str, Callable[[], Attention]] = {
            "triton": lambda: TritonAttention(tiling, self.cache, layout),
            "torch": lambda: TorchAttention(self.cache, self._batch),
        }

    def run(self, name: str, options: LayerOptions) -> torch.Tensor:
        query, key, value = self.inputs
        return self.attentions[name]()(query, key, value, options)


def check_attention(
    shape: CacheShape, layers: Iterable[LayerOptions], device: torch.device
) -> None:
    """Raises unless they agree on a decode, a prefill, and a tree behind many blocks."""
    context = 100 if device.type == "cpu" else 1500  # the interpreter is slow
    blocks = list(reversed(range(4, 4 + blocks_for(context + 6))))
    segments = [
        Segment([3], 5, [0]),
        Segment(blocks, context, [0] * 6, (-1, -1, 0, 1, 1)),
        Segment([2, 0, 1], 14, [0] * 21),
    ]
    for options in set(layers):
        problem = AttentionProblem(shape, segments, device)
        ours, theirs = (problem.run(name, options).float() for name in ("triton", "torch"))
        error = float(((ours - theirs).norm(dim=(2, 3)) / theirs.norm(dim=(2, 3))).max())
        if not error <= _TOLERANCES[shape.dtype]:
            raise RuntimeError(f"it differs from masked SDPA by {error:.2g}")
