"""The attention backend that launches the Triton kernels, and the tile sizes that it gives them."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from draftwire_engine.attention.interface import LayerOptions, with_contiguous_heads
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.cache.spec import PagedKVSpec
from draftwire_engine.devices import is_gpu
from draftwire_engine.gpu import kernels
from draftwire_engine.gpu.metadata import AttentionMetadata

# With a second program, a compute unit has work while the first waits for memory.
_PROGRAMS_PER_COMPUTE_UNIT = 2
# The fewest splits that exercise `combine`, since Triton's interpreter is slow.
_INTERPRETER_SPLITS = 2
# `tl.dot` takes no smaller dimension.
_MIN_DOT_SIZE = 16
# These three keep a program within Instinct's 64 KiB of shared memory, and free of spills.
_MAX_DOT_SIZE = 64
_KEY_BYTES_PER_STEP = 16 << 10
LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 1, "enable_fp_fusion": True}
# A usual window of guesses, with its root, fits in one tile.
_WANTED_TILE_ROWS = 8


def _dot_size(size: int) -> int:
    """Rounds `size` up to a power of two that `tl.dot` takes."""
    return max(_MIN_DOT_SIZE, 1 << (size - 1).bit_length())


@dataclass(frozen=True)
class Tiling:
    """How the kernels divide the work of a layer. A tile is a few consecutive rows of one sequence."""

    layer: PagedKVSpec

    @property
    def group(self) -> int:
        """The number of query heads that share a key head."""
        return self.layer.num_heads // self.layer.num_kv_heads

    @property
    def lanes(self) -> int:
        """The number of queries that a program handles: a tile's rows times the group, padded."""
        wanted = min(_WANTED_TILE_ROWS * self.group, _MAX_DOT_SIZE, 2 * self.step)
        return _dot_size(max(self.group, wanted))

    @property
    def rows(self) -> int:
        """The number of rows in a tile."""
        return self.lanes // self.group

    @property
    def step(self) -> int:
        """The number of slots that a program reads at a time."""
        width = _dot_size(max(self.layer.key_dim, self.layer.value_dim))
        slots = _KEY_BYTES_PER_STEP // (width * self.layer.dtype.itemsize)
        return min(max(slots, _MIN_DOT_SIZE), _MAX_DOT_SIZE)

    def cache_constants(self) -> dict[str, int]:
        """Returns the compile-time arguments that describe the cache. A width is a padded dim."""
        return {
            "kv_heads": self.layer.num_kv_heads,
            "key_dim": self.layer.key_dim,
            "value_dim": self.layer.value_dim,
            "key_width": _dot_size(self.layer.key_dim),
            "value_width": _dot_size(self.layer.value_dim),
        }

    def attend_constants(self, options: LayerOptions) -> dict[str, float]:
        """Returns all compile-time arguments of the `attend` kernel."""
        return {
            **self.cache_constants(),
            "group": self.group,
            "lanes": self.lanes,
            "step": self.step,
            "sliding_window": options.sliding_window,
            "softcap": options.softcap,
        }

    def splits(self, rows: int, device: torch.device) -> int:
        """Returns how many programs must share each sequence's slots for a batch to fill the GPU."""
        if not is_gpu(device):
            return _INTERPRETER_SPLITS
        compute_units = torch.cuda.get_device_properties(device).multi_processor_count
        programs = -(-rows // self.rows) * self.layer.num_kv_heads
        wanted = -(-_PROGRAMS_PER_COMPUTE_UNIT * compute_units // programs)
        return int(min(wanted, kernels.MAX_SPLITS.value))


class TritonAttention:
    """The attention backend for GPUs. For each layer it launches `store`, `attend` and `combine`."""

    def __init__(self, tiling: Tiling, cache: KVCache, metadata: AttentionMetadata) -> None:
        if cache.spec.transposed_keys:
            raise ValueError("the kernels take a cache whose keys are not transposed")
        self._tiling = tiling
        self._cache = cache
        self._metadata = metadata
        self._splits = tiling.splits(metadata.shape.rows, cache.device)
        # Each split's log-sum-exp and output. All layers reuse these buffers.
        shape = (metadata.shape.rows, tiling.layer.num_heads, self._splits)
        value_width = _dot_size(tiling.layer.value_dim)
        self._partial_lse = torch.empty(shape, dtype=torch.float32, device=cache.device)
        self._partial_outputs = self._partial_lse.new_empty((*shape, value_width))

    def __call__(
        self,
        layer_index: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        options: LayerOptions,
    ) -> torch.Tensor:
        layer = self._tiling.layer
        metadata = self._metadata
        rows = metadata.shape.rows
        key_cache, value_cache = self._cache.layers[layer_index]
        query, key, value = map(with_contiguous_heads, (query, key, value))
        kernels.store[rows, layer.num_kv_heads](
            key,
            value,
            key_cache,
            value_cache,
            metadata.slot_mapping,
            key.stride(1),
            key.stride(2),
            value.stride(1),
            value.stride(2),
            **self._tiling.cache_constants(),
        )
        kernels.attend[metadata.shape.tiles, layer.num_kv_heads, self._splits](
            query,
            key_cache,
            value_cache,
            self._partial_outputs,
            self._partial_lse,
            metadata.tiles,
            metadata.tables,
            metadata.positions,
            metadata.slots,
            metadata.orders,
            query.stride(1),
            query.stride(2),
            float(options.scale),
            **self._tiling.attend_constants(options),
            **LAUNCH_OPTIONS,
        )
        output = query.new_empty(1, rows, layer.num_heads, layer.value_dim)
        kernels.combine[rows, layer.num_heads](
            output,
            self._partial_outputs,
            self._partial_lse,
            metadata.slot_mapping,
            self._splits,
            value_dim=layer.value_dim,
            value_width=_dot_size(layer.value_dim),
        )
        return output
