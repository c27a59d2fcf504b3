"""Runs a model with 16-bit weights in float32, without ever holding a float32 copy of them all."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from draftwire_engine.memory import huge_pages


def widen_small_tensors(module: Any) -> None:
    """Makes every tensor except the weight matrices what a float32 load would have made it."""
    for layer in module.modules():
        for parameter in layer.parameters(recurse=False):
            if parameter.ndim < 2 and parameter.is_floating_point():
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


@contextmanager
def widened_on_use(module: nn.Module) -> Iterator[None]:
    """Within the block, each layer's weights are float32 only while that layer runs."""
    narrow = {layer: _narrow_parameters(layer) for layer in module.modules()}
    originals: dict[nn.Parameter, torch.Tensor] = {}
    # One buffer serves all layers: faulting in fresh pages for each would take longer than the pass.
    sizes = [parameter.numel() for parameters in narrow.values() for parameter in parameters]
    buffer = huge_pages(max(sizes, default=1) * torch.float32.itemsize).view(torch.float32)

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
            if parameters:
                hooks.enter_context(layer.register_forward_pre_hook(widen))
                hooks.enter_context(layer.register_forward_hook(restore))
        yield
