"""Start-up checks that run the model: what its attention needs, and that ours matches stock."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from draftwire_engine.attention.interface import IMPLEMENTATION, LayerOptions
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache.kv_cache import CacheShape, KVCache
from draftwire_engine.loading.support import expected_sliding_layers
from draftwire_engine.memory import huge_pages
from draftwire_engine.model import Model, call_module, inputs_of
from draftwire_engine.quantization.fp8 import narrow_weights

_PROMPT_LENGTH = 6
# Errors relative to the logits' spread. A wrong mask or position gives one near 1.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}
_FP8_TOLERANCE = 0.3  # rounding activations to 8 bits magnifies any difference


class MismatchError(RuntimeError):
    """A check has failed in a way that every rank sees."""


@contextmanager
def widened_on_use(module: nn.Module, dtype: torch.dtype = torch.float32) -> Iterator[None]:
    """Runs a CPU model's narrower weights in `dtype` one layer at a time, so that memory never doubles."""
    narrow = {
        layer: parameters
        for layer in module.modules()
        if (
            parameters := [
                p
                for p in layer.parameters(recurse=False)
                if p.is_floating_point() and p.dtype != dtype
            ]
        )
    }
    originals: dict[nn.Parameter, torch.Tensor] = {}
    # One buffer serves them all: faulting in fresh pages for each would take longer than the pass.
    largest = max((p.numel() for own in narrow.values() for p in own), default=1)
    shared = huge_pages(largest * dtype.itemsize).view(dtype)

    def widen(layer: nn.Module, *_: Any) -> None:
        for parameter in narrow[layer]:
            original = originals[parameter] = parameter.data
            if len(originals) == 1:
                parameter.data = shared[: original.numel()].view(original.shape).copy_(original)
            else:
                parameter.data = original.to(dtype)

    def restore(layer: nn.Module, *_: Any) -> None:
        for parameter in narrow[layer]:
            parameter.data = originals.pop(parameter)

    hooks = []
    for layer in narrow:
        hooks += [layer.register_forward_pre_hook(widen), layer.register_forward_hook(restore)]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


class Probe:
    """Records a stock model's logits and its layers' attention, before anything is replaced."""

    def __init__(self, module: Any, device: torch.device, context_length: int) -> None:
        vocabulary = module.get_input_embeddings().weight.shape[0]
        length = min(_PROMPT_LENGTH, context_length)
        self._prompt = [(index * 37 + 11) % vocabulary for index in range(length)]
        self._device, self._is_fp8 = device, bool(narrow_weights(module))
        # Eager attention rounds its scores to 16 bits, which Qwen2's large keys do not survive.
        # SDPA does not, but it leaves out soft-capping.
        softcap = getattr(module.config.get_text_config(), "attn_logit_softcapping", None)
        if module._supports_sdpa and not softcap:
            module.set_attn_implementation("sdpa")
        self.stock_logits = module(
            torch.tensor([self._prompt], device=device), use_cache=False
        ).logits[0]
        self.layers: list[LayerOptions] = []
        self._shapes: set[tuple[int, int, int, int, torch.dtype]] = set()

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: LayerOptions
    ) -> torch.Tensor:
        self.layers.append(options)
        self._shapes.add((query.shape[1], key.shape[1], key.shape[3], value.shape[3], key.dtype))
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

    def cache_shape(self, module: Any) -> CacheShape:
        """Switches the module to our attention, and sees what it is asked for."""
        module.set_attn_implementation(IMPLEMENTATION)
        batch = Batch([Segment((), 0, self._prompt[:1], (), (0,))])
        call_module(module, *inputs_of(batch, self._device), self)
        if not self.layers:
            raise NotImplementedError("its code does not take a custom attention function")
        if len(self._shapes) > 1:
            raise NotImplementedError("its layers' keys and values differ in shape")
        if sum(bool(layer.sliding_window) for layer in self.layers) < expected_sliding_layers(
            module.config
        ):
            raise NotImplementedError("its sliding window exists only as a mask")
        return CacheShape(len(self.layers), *self._shapes.pop())

    def check(
        self, model: Model, cache: KVCache | None = None, tolerance: float | None = None
    ) -> None:
        """Raises if `model` is far from stock. It overwrites the first and last blocks of `cache`.

        The prompt arrives in two passes, beside another sequence, and ends as a path through a
        tree, so a model that mixes rows anywhere but in attention fails.
        """
        prompt, cache = self._prompt, cache or KVCache(model.cache_shape, 2, self._device)
        if cache.block_count < 2:
            raise ValueError("the check needs a cache of two blocks")
        model.forward(cache, Batch([Segment([cache.block_count - 1], 0, prompt[:-3], (), (0,))]))
        neighbour = Segment([0], 0, prompt[:1])
        tree = [prompt[-3], prompt[0], prompt[-2], prompt[-1]]
        ending = Segment([cache.block_count - 1], len(prompt) - 3, tree, (-1, -1, 1), (0, 2, 3))
        ours, stock = (
            logits.float() - logits.float().mean(-1, keepdim=True)
            for logits in (model.forward(cache, Batch([neighbour, ending])), self.stock_logits[-3:])
        )
        error = float((ours - stock).norm() / stock.norm().clamp(min=1e-12))
        usual = _FP8_TOLERANCE if self._is_fp8 else _TOLERANCES[model.cache_shape.dtype]
        if not error <= (tolerance or usual):
            raise MismatchError(
                f"its logits on a paged batch differ from stock transformers' (relative error {error:.2g})"
            )
