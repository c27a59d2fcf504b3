"""Connects transformers' gated delta nets to a backend that owns their states.

The stock layer takes a batch for one sequence, and would carry its state from each request into
the next. So it gets another `forward`, which keeps its weights, its projections and its norm.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import nn

from draftwire_engine.batch import Batch
from draftwire_engine.cache.states import StateCache, StateSpec
from draftwire_engine.errors import UnsupportedFeatureError

MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
_CLASS_NAMES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "Qwen3NextGatedDeltaNet")

# Under the root, where queries and keys are scaled to unit length.
NORM_EPSILON = 1e-6


class DeltaNetInputs(NamedTuple):
    """What one layer gives the backend for a pass."""

    qkv: torch.Tensor  # [rows, channels], before the convolution
    conv_weight: torch.Tensor  # [conv_width, channels], the oldest token's first
    log_decays: torch.Tensor  # [rows, num_value_heads] in float32, g
    rates: torch.Tensor  # [rows, num_value_heads] in float32, beta


class Recurrence(Protocol):
    """A backend for gated delta nets. An instance serves all layers of one forward pass."""

    def __call__(self, layer_index: int, inputs: DeltaNetInputs) -> torch.Tensor:
        """Runs the convolution and the delta rule, and returns [rows, num_value_heads, value_dim].

        For each token and head, with q and k of unit length and q then divided by sqrt(key_dim):

            u = beta * (v - exp(g) * k @ S);  S = exp(g) * S + outer(k, u);  output = q @ S
        """


MakeRecurrence = Callable[[StateCache, Batch], Recurrence]
"""Returns a backend for one pass."""


def adapt_delta_nets(module: nn.Module) -> list[Any]:
    """Makes each gated delta net of `module` run on the backend in its `recurrence` keyword.

    Returns those layers.
    """
    layers: list[Any] = [
        layer for layer in module.modules() if type(layer).__name__ in _CLASS_NAMES
    ]
    for layer in layers:
        if layer.activation not in ("silu", "swish"):
            raise UnsupportedFeatureError(f"its delta nets use {layer.activation} and not SiLU")
        conv_weight = layer.conv1d.weight[:, 0].T.contiguous()
        layer.forward = partial(_forward, layer, conv_weight, -layer.A_log.float().exp())
    return layers


def state_spec_of(layers: list[Any], dtype: torch.dtype) -> StateSpec | None:
    """Returns what these delta nets keep, if their activations are of type `dtype`."""
    if not layers:
        return None
    return StateSpec(
        layer_indices=tuple(layer.layer_idx for layer in layers),
        num_key_heads=layers[0].num_k_heads,
        num_value_heads=layers[0].num_v_heads,
        key_dim=layers[0].head_k_dim,
        value_dim=layers[0].head_v_dim,
        conv_width=layers[0].conv_kernel_size,
        dtype=dtype,
    )


def _project(layer: Any, hidden: torch.Tensor) -> list[torch.Tensor]:
    """Returns the convolution's input, the output's gate, and the raw rates and decays."""
    if hasattr(layer, "in_proj_qkv"):
        projections = (layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a)
        return [projection(hidden) for projection in projections]
    # Qwen3-Next packs the same six by key head.
    query, key, value, *others = layer.fix_query_key_value_ordering(
        layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden)
    )
    return [torch.cat([part.flatten(2) for part in (query, key, value)], dim=2), *others]


def _forward(
    layer: Any,
    conv_weight: torch.Tensor,
    decay_scales: torch.Tensor,
    hidden_states: torch.Tensor,
    *,
    recurrence: Recurrence,
    **_: Any,
) -> torch.Tensor:
    qkv, gate, raw_rates, raw_decays = _project(layer, hidden_states)
    inputs = DeltaNetInputs(
        qkv=qkv[0],
        conv_weight=conv_weight,
        log_decays=decay_scales * F.softplus(raw_decays[0].float() + layer.dt_bias),
        rates=raw_rates[0].float().sigmoid(),
    )
    heads = recurrence(layer.layer_idx, inputs).flatten(0, 1)
    gated = layer.norm(heads, gate.reshape(heads.shape))
    output: torch.Tensor = layer.out_proj(gated.view(1, len(inputs.qkv), -1))
    return output
