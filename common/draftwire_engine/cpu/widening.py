"""Runs a model with 16-bit weights in float32, without ever holding a float32 copy of them all."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from draftwire_engine.memory import huge_pages

# A linear layer is widened this many weights at a time, so that they stay in the processor's cache.
# With smaller slices, threads on a busy machine would mostly wait for each other.
_SLICE_WEIGHTS = 1 << 21


def widen_small_tensors(module: Any) -> None:
    """Makes every tensor except the weight matrices what a float32 load would have made it."""
    for layer in module.modules():
        # A delta net reads its convolution's weights without calling that layer.
        is_convolution = isinstance(layer, nn.Conv1d)
        for parameter in layer.parameters(recurse=False):
            if (parameter.ndim < 2 or is_convolution) and parameter.is_floating_point():
                parameter.data = parameter.data.float()
        for name, buffer in list(layer.named_buffers(recurse=False)):
            if buffer.dtype not in (torch.bfloat16, torch.float16):
                continue
            setattr(layer, name, buffer.float())
            if name in layer._non_persistent_buffers_set:
                # This buffer was computed and then rounded, so compute it again. transformers
                # leaves the weights that it has loaded alone.
                module._init_weights(layer)


def _narrow_parameters(layer: nn.Module) -> list[nn.Parameter]:
    return [
        parameter
        for parameter in layer.parameters(recurse=False)
        if parameter.is_floating_point() and parameter.dtype != torch.float32
    ]


def _linear_in_slices(layer: nn.Linear, buffer: torch.Tensor, input: torch.Tensor) -> torch.Tensor:
    products = [
        F.linear(input, buffer[: rows.numel()].view(rows.shape).copy_(rows))
        for rows in layer.weight.split(max(1, _SLICE_WEIGHTS // layer.in_features))
    ]
    output = torch.cat(products, dim=-1)
    return output if layer.bias is None else output + layer.bias


@contextmanager
def widened_on_use(module: nn.Module) -> Iterator[None]:
    """Within the block, each layer's weights are float32 only while that layer runs."""
    narrow = {layer: _narrow_parameters(layer) for layer in module.modules()}
    originals: dict[nn.Parameter, torch.Tensor] = {}
    # One buffer serves all layers: faulting in fresh pages for each would take longer than the pass.
    sizes = [parameter.numel() for parameters in narrow.values() for parameter in parameters]
    buffer = huge_pages(max(sizes, default=1) * torch.float32.itemsize).view(torch.float32)
    slice_buffer = torch.empty(_SLICE_WEIGHTS)

    def widen(layer: nn.Module, *_: Any) -> None:
        for parameter in narrow[layer]:
            buffer_is_free = not originals
            original = parameter.data
            originals[parameter] = original
            if buffer_is_free:
                parameter.data = buffer[: original.numel()].view(original.shape).copy_(original)
            else:
                parameter.data = original.float()

    def restore(layer: nn.Module, *_: Any) -> None:
        for parameter in narrow[layer]:
            parameter.data = originals.pop(parameter)

    with ExitStack() as hooks:
        for layer, parameters in narrow.items():
            if not parameters:
                continue
            if type(layer) is nn.Linear and "forward" not in vars(layer):
                vars(layer)["forward"] = partial(_linear_in_slices, layer, slice_buffer)
                hooks.callback(vars(layer).pop, "forward")
            elif type(layer) is nn.Embedding:
                hooks.enter_context(layer.register_forward_hook(lambda _, __, rows: rows.float()))
            else:
                hooks.enter_context(layer.register_forward_pre_hook(widen))
                hooks.enter_context(layer.register_forward_hook(restore))
        yield
