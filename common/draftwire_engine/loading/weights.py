"""Reads weight files, and adjusts the tensors that transformers has loaded from them."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from draftwire_engine.errors import StartupError

# The types that weights are computed in, by their names in safetensors.
_FLOAT_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}


@dataclass(frozen=True)
class StoredTensor:
    """A floating-point tensor in a weight file."""

    path: Path
    key: str
    dtype: torch.dtype
    numel: int

    def read(self) -> torch.Tensor:
        tensor: torch.Tensor
        if self.path.suffix == ".safetensors":
            with safe_open(self.path, "pt") as file:
                tensor = file.get_tensor(self.key)
        else:
            tensor = torch.load(self.path, "cpu", weights_only=True)[self.key]
        return tensor


def shard_names(index: Path) -> list[str]:
    """Returns the files that the `weight_map` of a sharded checkpoint's index names."""
    try:
        names = sorted(set(map(str, json.loads(index.read_bytes())["weight_map"].values())))
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise StartupError(f"{index} has no readable weight_map: {error}") from error
    if not names:
        raise StartupError(f"{index} has an empty weight_map")
    return names


def stored_tensors(path: Path) -> Iterator[StoredTensor]:
    """Lists a weight file's floating-point tensors, without reading their values."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    header = file.get_slice(key)
                    if dtype := _FLOAT_TYPES.get(header.get_dtype()):
                        yield StoredTensor(path, key, dtype, math.prod(header.get_shape()))
        else:
            for key, tensor in torch.load(path, "meta", weights_only=True).items():
                if tensor.dtype in _FLOAT_TYPES.values():
                    yield StoredTensor(path, key, tensor.dtype, tensor.numel())
    except (EOFError, OSError, RuntimeError, SafetensorError, UnpicklingError) as error:
        raise StartupError(f"{path} cannot be read: {error}") from error


def dominant_dtype(tensors: Iterable[StoredTensor]) -> torch.dtype:
    """Returns the type that holds most of the bytes, and at widest float32."""
    sizes = Counter[torch.dtype]()
    for tensor in tensors:
        sizes[tensor.dtype] += tensor.numel * tensor.dtype.itemsize
    dtype = max(sizes, key=sizes.__getitem__, default=torch.float32)
    return torch.float32 if dtype == torch.float64 else dtype


def restore_in_float32(
    module: Any, rounded: Iterable[StoredTensor], key_mapping: dict[str, str] | None = None
) -> bool:
    """Reads again, as float32, the tensors that were rounded when `module` was loaded in 16 bits.

    Returns False if that cannot be done, because transformers merged one of them into another.
    """
    transforms = get_model_conversion_mapping(module, key_mapping)
    renamings = [step for step in transforms if isinstance(step, WeightRenaming)]
    converters = [step for step in transforms if isinstance(step, WeightConverter)]
    loaded = module.state_dict(keep_vars=True)
    for tensor in rounded:
        name = tensor.key
        conversion = None
        if name not in loaded:
            name, conversion = rename_source_key(
                name, renamings, converters, module.base_model_prefix, loaded
            )
        if name not in loaded:
            # The model does not use this tensor.
            continue
        if conversion is not None:
            return False
        loaded[name].data = tensor.read().to(torch.float32, copy=True)
    return True


@contextmanager
def allocated_separately() -> Iterator[None]:
    """Within the block, transformers gives each weight on a GPU an allocation of its own.

    It would otherwise carve them all from one, of which no part can go back to the device. The
    weights that are merged after loading would then take their memory twice.
    """
    warm_up = modeling_utils.caching_allocator_warmup
    modeling_utils.caching_allocator_warmup = lambda *_: None
    try:
        yield
    finally:
        modeling_utils.caching_allocator_warmup = warm_up


def copy_out_of_files(tensors: Iterable[torch.Tensor]) -> None:
    """Gives memory of its own to each tensor that is still a view of a mapped weight file.

    Otherwise overwriting the file would change the model, and truncating it would end the process.
    """
    for tensor in tensors:
        # Under tensor parallelism, the values are in this rank's shard.
        shard = getattr(tensor, "_local_tensor", tensor)
        # torch cannot resize memory that it did not allocate.
        if shard.is_cpu and not shard.untyped_storage().resizable():
            shard.data = shard.data.clone()
