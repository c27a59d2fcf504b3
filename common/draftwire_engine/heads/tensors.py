"""Reads single tensors of a checkpoint by name."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from draftwire_engine.errors import StartupError, UnsupportedFeatureError

# What a quantised weight's scales add to its name, in DeepSeek's format and in compressed-tensors.
_SCALE_SUFFIXES = ("_scale_inv", "_scale")


def is_scale(name: str) -> bool:
    return name.endswith(_SCALE_SUFFIXES)


class TensorFiles:
    """The tensors in some weight files. `shapes` is known without reading any values."""

    def __init__(self, paths: Sequence[Path], block_size: Sequence[int] | None = None) -> None:
        """`block_size` is that of FP8 weights that are scaled in blocks."""
        self.paths = paths
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._block_size = block_size
        self._paths_by_name: dict[str, Path] = {}
        for path in paths:
            try:
                shapes = _shapes_in(path)
            except (EOFError, OSError, RuntimeError, SafetensorError, UnpicklingError) as error:
                raise StartupError(f"{path} cannot be read: {error}") from error
            self.shapes |= shapes
            self._paths_by_name |= dict.fromkeys(shapes, path)

    def read(self, name: str) -> torch.Tensor:
        """Returns a tensor as it is stored, in memory of its own."""
        path = self._paths_by_name[name]
        tensor: torch.Tensor
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                tensor = file.get_tensor(name)
        else:
            tensor = _unpickled(path, "cpu")[name]
        return tensor.clone()

    def read_weight(self, name: str, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Returns a weight in `dtype`, or as it is stored. FP8 is scaled, by default into bfloat16."""
        weight = self.read(name)
        if weight.is_floating_point() and weight.dtype.itemsize > 1:
            return weight.to(dtype or weight.dtype)
        names = [name + suffix for suffix in _SCALE_SUFFIXES if name + suffix in self.shapes]
        if not (weight.is_floating_point() and names and weight.ndim == 2):
            raise UnsupportedFeatureError(f"its tensor {name} is quantised, and is not plain FP8")
        scales = self.read(names[0]).float()
        if self._block_size:
            rows, columns = self._block_size
            scales = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
            scales = scales[: len(weight), : weight.shape[1]]
        return (weight.float() * scales).to(dtype or torch.bfloat16)


def _shapes_in(path: Path) -> dict[str, tuple[int, ...]]:
    if path.suffix != ".safetensors":
        return {name: tuple(tensor.shape) for name, tensor in _unpickled(path, "meta").items()}
    with safe_open(path, "pt") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def _unpickled(path: Path, device: str) -> Any:
    return torch.load(path, device, weights_only=True, mmap=True)
