"""Launches the Triton kernels, for each layer of one forward pass."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from draftwire_engine.attention.interface import LayerOptions
from draftwire_engine.cache.kv_cache import CacheShape, KVCache
from draftwire_engine.gpu import kernels
from draftwire_engine.gpu.metadata import Layout

_PROGRAMS_A_PROCESSOR = 2
_INTERPRETER_SPLITS = 2
# Instinct has 64 KiB of shared memory for a program.
LAUNCH = {"num_warps": 4, "num_stages": 1, "enable_fp_fusion": True}


def _width(size: int) -> int:
    """A power of two that `tl.dot` takes."""
    return max(16, 1 << (size - 1).bit_length())


@dataclass(frozen=True)
class Tiling:
    shape: CacheShape

    @property
    def group(self) -> int:
        return self.shape.heads // self.shape.kv_heads

    @property
    def lanes(self) -> int:
        return _width(max(self.group, min(8 * self.group, 64, 2 * self.step)))

    @property
    def rows(self) -> int:
        """Of a tile: a usual window fits in one."""
        return self.lanes // self.group

    @property
    def step(self) -> int:
        """How many slots a program reads at a time: 16 KiB of keys."""
        line_bytes = (
            _width(max(self.shape.key_dim, self.shape.value_dim)) * self.shape.dtype.itemsize
        )
        return min(max((16 << 10) // line_bytes, 16), 64)

    def sizes(self) -> dict[str, int]:
        shape = self.shape
        widths = {"key_width": _width(shape.key_dim), "value_width": _width(shape.value_dim)}
        dims = {"kv_heads": shape.kv_heads, "key_dim": shape.key_dim, "value_dim": shape.value_dim}
        return dims | widths

    def constants(self, options: LayerOptions) -> dict[str, float]:
        own = {"group": self.group, "lanes": self.lanes, "step": self.step}
        return {**self.sizes(), **own, "window": options.sliding_window, "softcap": options.softcap}

    def splits(self, rows: int, device: torch.device) -> int:
        if device.type == "cpu":
            return _INTERPRETER_SPLITS
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        programs = -(-rows // self.rows) * self.shape.kv_heads
        wanted = -(-_PROGRAMS_A_PROCESSOR * processors // programs)
        return int(min(wanted, kernels.MOST_SPLITS.value))


class TritonAttention:
    def __init__(self, tiling: Tiling, cache: KVCache, layout: Layout) -> None:
        if not (cache.keys.is_contiguous() and cache.values.is_contiguous()):
            raise ValueError("the kernels take a cache whose keys are not transposed")
        self._tiling, self._layout = tiling, layout
        self._layers = zip(cache.keys, cache.values, strict=True)
        self._splits = tiling.splits(layout.shape.rows, cache.keys.device)
        parts = (layout.shape.rows, tiling.shape.heads, self._splits)
        self._logs = cache.keys.new_empty(parts, dtype=torch.float32)
        self._sums = self._logs.new_empty((*parts, tiling.sizes()["value_width"]))

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: LayerOptions
    ) -> torch.Tensor:
        tiling, layout, caches = self._tiling, self._layout, next(self._layers)
        shape, sizes, rows = tiling.shape, tiling.sizes(), layout.shape.rows
        query, key, value = (x if x.stride(3) == 1 else x.contiguous() for x in (query, key, value))
        kernels.store[rows, shape.kv_heads](
            key, value, *caches, layout.places, *key.stride()[1:3], *value.stride()[1:3], **sizes
        )
        kernels.attend[layout.shape.tiles, shape.kv_heads, self._splits](
            *(query, *caches, self._sums, self._logs),
            *(layout.tiles, layout.tables, layout.positions, layout.slots, layout.orders),
            *(*query.stride()[1:3], float(options.scale)),
            **tiling.constants(options),
            **LAUNCH,
        )
        output = query.new_empty(1, rows, shape.heads, shape.value_dim)
        kernels.combine[rows, shape.heads](
            *(output, self._sums, self._logs, layout.places, self._splits),
            value_dim=shape.value_dim,
            value_width=sizes["value_width"],
        )
        return output
