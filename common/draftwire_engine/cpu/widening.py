"""Runs a model with 16-bit weights in float32, without ever holding a float32 copy of them all."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from draftwire_engine.memory import huge_pages
from draftwire_engine.model import forward_replaced

# A linear layer is widened this many weights at a time, so that they stay in the processor's cache.
_SLICE_WEIGHTS = 1 << 20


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


class _SlicedProducts:
    """Computes linear layers in float32, with each thread widening slices of its own.

    The other service may be loading on the same cores. A team of threads that shared each slice would
    then spend most of its time at barriers, and take four times as long.
    """

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self._pool = pool
        self._buffers: dict[int, torch.Tensor] = defaultdict(lambda: torch.empty(_SLICE_WEIGHTS))

    def linear(self, layer: nn.Linear, input: torch.Tensor) -> torch.Tensor:
        # With few tokens, BLAS is a quarter faster when the weights are the left factor.
        tokens = input.reshape(-1, layer.in_features).T
        slices = layer.weight.detach().split(max(1, _SLICE_WEIGHTS // layer.in_features))
        products = self._pool.map(lambda rows: self._widened(rows) @ tokens, slices)
        output = torch.cat(list(products)).T.contiguous().view(*input.shape[:-1], -1)
        return output if layer.bias is None else output + layer.bias

    def _widened(self, rows: torch.Tensor) -> torch.Tensor:
        buffer = self._buffers[threading.get_ident()]
        return buffer[: rows.numel()].view(rows.shape).copy_(rows)


@contextmanager
def _sliced_products() -> Iterator[_SlicedProducts]:
    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(threads, "widening", torch.set_num_threads, (1,)) as pool:
            yield _SlicedProducts(pool)
    finally:
        # The pool's threads have also set the count that any new thread starts with.
        torch.set_num_threads(threads)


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

    with _sliced_products() as products, ExitStack() as hooks:
        for layer, parameters in narrow.items():
            if not parameters:
                continue
            if type(layer) is nn.Linear and "forward" not in vars(layer):
                hooks.enter_context(forward_replaced(layer, partial(products.linear, layer)))
            elif type(layer) is nn.Embedding:
                hooks.enter_context(layer.register_forward_hook(lambda _, __, rows: rows.float()))
            else:
                hooks.enter_context(layer.register_forward_pre_hook(widen))
                hooks.enter_context(layer.register_forward_hook(restore))
        yield
