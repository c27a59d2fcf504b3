"""Refuses a model that is too large for its GPUs, before its weights download."""

from __future__ import annotations

import copy

import torch
from transformers import AutoModelForCausalLM

from draftwire_engine.errors import StartupError
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.quantization import formats

_GIB = 1 << 30


def least_weight_bytes(checkpoint: Checkpoint, dtype_name: str) -> float:
    """Returns the least that the weights can take on GPUs, from the configuration alone."""
    config = checkpoint.config
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(
            copy.deepcopy(config),
            attn_implementation="eager",
            trust_remote_code=checkpoint.trust_remote_code,
        )
    parameters: int = module.num_parameters()
    if formats.quantization_config(config):
        return parameters * (1 if formats.is_fp8(config) else 0.5)
    # With "auto" the files decide, and no unquantised type is narrower than 16 bits.
    return parameters * (4 if dtype_name == "float32" else 2)


def check_weights_fit(checkpoint: Checkpoint, dtype_name: str, ranks: int, room: float) -> None:
    """Raises `StartupError` unless `ranks` GPUs, with `room` bytes each, could hold the weights."""
    size = least_weight_bytes(checkpoint, dtype_name)
    if size <= ranks * room:
        return
    needed = 1
    while needed * room < size:
        needed *= 2
    raise StartupError(
        f"{checkpoint.name} does not fit: its weights take at least {size / ranks / _GIB:.1f} GiB "
        f"on each GPU, which has {room / _GIB:.1f} GiB for them. Use --tensor-parallel {needed} or "
        "more, or a quantised checkpoint"
    )
