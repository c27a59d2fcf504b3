"""Counts a model's weights from its configuration, to refuse one that is too large before it downloads."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from draftwire_engine.errors import StartupError
from draftwire_engine.loading import sharding
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.quantization import formats
from draftwire_engine.quantization.layers import EXPERT_WEIGHTS

_GIB = 1 << 30
# Four bits, and a byte of scale for each 32 weights.
_MXFP4_BYTES = 0.5 + 1 / 32
# Four bits, and a 16-bit scale for each 32 weights, which is the smallest usual group.
_INT4_BYTES = 0.5 + 2 / 32


class WeightCounter:
    """Builds a model on torch's meta device, which holds no values, and counts one rank's weights."""

    def __init__(self, checkpoint: Checkpoint, ranks: int = 1) -> None:
        self._config = checkpoint.config
        self._ranks = ranks
        config = copy.deepcopy(checkpoint.config)
        self._deals_out_experts = (
            ranks > 1 and (sharding.plan_sharding(config, ranks).ep_size or 1) > 1
        )
        with torch.device("meta"):
            module: Any = AutoModelForCausalLM.from_config(
                config,
                dtype=torch.float32,
                attn_implementation="eager",
                trust_remote_code=checkpoint.trust_remote_code,
            )
        self._module = module.eval()
        self.parameters: int = module.num_parameters()
        self._plain_weights, self._quantised_weights = self._count_weights()

    @property
    def weight_format(self) -> str | None:
        """The name of the quantised format, which is FP8, MXFP4 or int4, or else None."""
        method = formats.quantization_config(self._config).get("quant_method")
        if not method:
            return None
        if formats.is_fp8(self._config):
            return "FP8"
        return "MXFP4" if method == "mxfp4" else "int4"

    def _count_weights(self) -> tuple[float, float]:
        """Returns how many plain and how many quantised weights one rank holds.

        Only the weight files say which layers are quantised, so this takes the usual ones.
        """
        module = self._module
        plan = module.tp_plan | (module.ep_plan if self._deals_out_experts else {})
        counts = {False: 0.0, True: 0.0}
        for name, parameter in module.named_parameters():
            path, _, own_name = name.rpartition(".")
            is_projection = type(module.get_submodule(path)) is nn.Linear and parameter.ndim == 2
            is_quantised = self.weight_format is not None and (
                own_name in EXPERT_WEIGHTS
                or (is_projection and path != "lm_head" and self.weight_format != "MXFP4")
            )
            shards = sharding.shard_count(name, plan, self._config, self._ranks)
            counts[is_quantised] += parameter.numel() / shards
        return counts[False], counts[True]

    def gpu_weight_bytes(self, dtype: torch.dtype) -> float:
        """Returns what one rank's weights take on a GPU, if the plain ones have the type `dtype`."""
        sizes = {None: 0, "FP8": 1, "MXFP4": _MXFP4_BYTES, "int4": _INT4_BYTES}
        quantised_bytes = self._quantised_weights * sizes[self.weight_format]
        return self._plain_weights * dtype.itemsize + quantised_bytes


def check_weights_fit(checkpoint: Checkpoint, dtype_name: str, ranks: int, room: float) -> None:
    """Raises `StartupError` unless `ranks` GPUs, with `room` bytes each, could hold the weights."""
    # With "auto" the files decide, and no unquantised type is narrower than 16 bits.
    dtype = torch.float32 if dtype_name == "float32" else torch.bfloat16
    size = WeightCounter(checkpoint, ranks).gpu_weight_bytes(dtype)
    if size <= room:
        return
    needed = 2 * ranks
    while needed * room < ranks * size:
        needed *= 2
    raise StartupError(
        f"{checkpoint.name} does not fit: its weights take about {size / _GIB:.1f} GiB on each GPU, "
        f"which has {room / _GIB:.1f} GiB for them. Use --tensor-parallel {needed} or more, or a "
        "quantised checkpoint"
    )
