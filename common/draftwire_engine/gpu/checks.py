"""Compares the Triton kernels for attention and the cache with torch, on a model's real head sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from draftwire_engine.attention.interface import Attention, LayerOptions
from draftwire_engine.attention.reference import TorchAttention
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache.blocks import BLOCK_SLOTS, blocks_for
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.cache.spec import CacheSpec, PagedKVSpec
from draftwire_engine.devices import is_gpu
from draftwire_engine.gpu.attention import TritonAttention, move_with_kernel
from draftwire_engine.gpu.metadata import upload
from draftwire_engine.gpu.tiling import MIN_PREFILL_ROWS, Tiling

# The largest relative error that any row may have.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
# Long enough to be split between many programs. Triton's interpreter is too slow for that.
_CONTEXT = 1500
_INTERPRETER_CONTEXT = 125


def _random_cache(layer: PagedKVSpec, blocks: Sequence[int], device: torch.device) -> KVCache:
    """Returns a cache of one layer, with the same random numbers in `blocks` at every call."""
    spec = CacheSpec({0: replace(layer, source_layer=None)}, transposed_keys=False)
    cache = KVCache(spec, 1 + max(blocks), device)
    generator = torch.Generator().manual_seed(0)
    for tensor in cache.layers[0]:
        numbers = torch.randn(len(blocks), *tensor.shape[1:], generator=generator)
        tensor[blocks] = numbers.to(device, tensor.dtype)
    return cache


class AttentionProblem:
    """One layer with random inputs and a random cache, on which either backend can run."""

    def __init__(
        self,
        layer: PagedKVSpec,
        segments: Sequence[Segment],
        device: torch.device,
        invariant: bool = False,
    ) -> None:
        self._batch = Batch.of(segments)
        blocks = [block for segment in segments for block in segment.blocks]
        self.cache = _random_cache(layer, blocks, device)
        self.tiling = Tiling.of(self.cache.spec, device, invariant)
        generator = torch.Generator().manual_seed(1)
        rows = len(self._batch.token_ids)

        def random(heads: int, dim: int) -> torch.Tensor:
            numbers = torch.randn(1, rows, heads, dim, generator=generator)
            # These are the strides that transformers' model code gives.
            return numbers.to(device, layer.dtype).transpose(1, 2)

        query = random(layer.num_heads, layer.key_dim)
        key = random(layer.num_kv_heads, layer.key_dim)
        value = random(layer.num_kv_heads, layer.value_dim)
        self.inputs = [query, key, key[..., : layer.value_dim] if layer.latent else value]
        self.metadata = upload(self._batch, self.tiling, device)

    def run_triton(self, options: LayerOptions) -> torch.Tensor:
        return self._run(TritonAttention(self.tiling, self.cache, self.metadata), options)

    def run_torch(self, options: LayerOptions) -> torch.Tensor:
        return self._run(TorchAttention(self.cache, self._batch), options)

    def _run(self, attention: Attention, options: LayerOptions) -> torch.Tensor:
        query, key, value = self.inputs
        return attention(0, query, key, value, options)


def check_attention(
    spec: CacheSpec,
    layer_options: Mapping[int, LayerOptions],
    device: torch.device,
    invariant: bool = False,
) -> None:
    """Raises unless both backends agree on every kind of layer, and `invariant` attention is so."""
    context = _CONTEXT if is_gpu(device) else _INTERPRETER_CONTEXT
    kinds = {
        (replace(spec.layers[index], source_layer=None), options, options.sinks is None): options
        for index, options in layer_options.items()
    }
    for (layer, _, _), options in kinds.items():
        _compare_with_sdpa(layer, options, context, device, invariant)
        if invariant:
            _compare_chain_with_tree(layer, options, context, device)


def _compare_with_sdpa(
    layer: PagedKVSpec, options: LayerOptions, context: int, device: torch.device, invariant: bool
) -> None:
    """The batch holds a decode, a tree behind many blocks, and a prefill."""
    tree_blocks = list(reversed(range(4, 4 + blocks_for(context + 6))))
    decode = Segment([3], 5, [0])
    tree = Segment(tree_blocks, context, [0] * 6, parents=(-1, -1, 0, 1, 1))
    prefill = Segment([2, 0, 1], 14, [0] * MIN_PREFILL_ROWS)
    problem = AttentionProblem(layer, [decode, tree, prefill], device, invariant)
    actual = problem.run_triton(options).float()
    expected = problem.run_torch(options).float()
    error = float(((actual - expected).norm(dim=(2, 3)) / expected.norm(dim=(2, 3))).max())
    if not error <= _TOLERANCES[layer.dtype]:
        raise RuntimeError(f"it differs from masked SDPA by {error:.2g}")


def _compare_chain_with_tree(
    layer: PagedKVSpec, options: LayerOptions, context: int, device: torch.device
) -> None:
    """The same four tokens come as a chunk, and as a path through a tree."""
    blocks = range(blocks_for(context + 7))
    tree = Segment(blocks, context, [0] * 7, parents=(-1, -1, 0, 1, 1, 4))
    path = [0, 2, 5, 6]
    in_tree = AttentionProblem(layer, [tree], device, invariant=True)
    in_chunk = AttentionProblem(layer, [Segment(blocks, context, [0] * 4)], device, invariant=True)
    for chunk_input, tree_input in zip(in_chunk.inputs, in_tree.inputs, strict=True):
        chunk_input.copy_(tree_input[:, :, path])
    if not torch.equal(in_chunk.run_triton(options), in_tree.run_triton(options)[:, path]):
        raise RuntimeError("a token's bits differ between a chunk and a tree")


def check_moves(cache: KVCache) -> None:
    """Raises unless the kernel moves slots as torch does, and compiles it for `cache`."""
    # Each move overwrites the source of the one after it, and the last crosses into another block.
    moves = np.array([[3, 2], [2, 1], [1, BLOCK_SLOTS + 5]])
    for layer in set(cache.spec.layers.values()):
        ours, theirs = (_random_cache(layer, [0, 1], cache.device) for _ in range(2))
        ours.mover = move_with_kernel
        ours.move(moves)
        theirs.move(moves)
        for actual, expected in zip(ours.layers[0], theirs.layers[0], strict=True):
            if not torch.equal(actual.float(), expected.float()):
                raise RuntimeError("it moves other slots than torch does")
    in_place = torch.zeros((1, 2), dtype=torch.int64, device=cache.device)
    move_with_kernel([*cache.stacks, *cache.window_stacks], in_place)
