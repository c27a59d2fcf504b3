"""The start-up check that compares a model on the engine with the same model in stock transformers."""

from __future__ import annotations

from typing import Any

import torch

from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.errors import MismatchError
from draftwire_engine.layer_trace import trace_layers
from draftwire_engine.model import Forward, Model
from draftwire_engine.quantization.layers import count_fp8_weights

# Enough for a prefill of three tokens and a path of three through a tree.
_PROMPT_LENGTH = 6
# Errors are relative to the logits' spread. A wrong mask or position gives an error near 1.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}
# Rounding activations to 8 bits magnifies any difference.
_FP8_TOLERANCE = 0.3


class Probe:
    """Records a stock model's logits and what its layers ask of attention, for later checks.

    Create it before any module is replaced. It leaves the model switched to the engine's
    attention, and raises `UnsupportedFeatureError` if the model cannot run on that.
    """

    def __init__(self, module: Any, device: torch.device, context_length: int) -> None:
        self._device = device
        self._context_length = context_length
        self._is_fp8 = count_fp8_weights(module) > 0
        embeddings = module.get_input_embeddings().weight.shape[0]
        length = min(_PROMPT_LENGTH, context_length)
        # Any fixed ids will do, as long as they differ from each other.
        self._prompt = [(index * 37 + 11) % embeddings for index in range(length)]
        self._stock_logits = self._run_stock(module)  # [prompt, vocab_size]
        self.cache_spec, self.layer_options = trace_layers(module, device)

    def _run_stock(self, module: Any) -> torch.Tensor:
        # Eager attention rounds its scores to 16 bits, which Qwen2's large keys do not survive.
        # SDPA does not round them, but it leaves out soft-capping.
        softcap = getattr(module.config.get_text_config(), "attn_logit_softcapping", None)
        if module._supports_sdpa and not softcap:
            module.set_attn_implementation("sdpa")
        prompt = torch.tensor([self._prompt], device=self._device)
        logits: torch.Tensor = module(prompt, use_cache=False).logits[0]
        return logits

    def model_for(self, forward: Forward) -> Model:
        """Returns the probed model, run by `forward`. It has not been checked yet."""
        return Model(
            forward=forward,
            cache_spec=self.cache_spec,
            device=self._device,
            dtype=self.cache_spec.first_layer.dtype,
            context_length=self._context_length,
            vocab_size=self._stock_logits.shape[1],
        )

    def check(
        self, model: Model, cache: KVCache | None = None, tolerance: float | None = None
    ) -> None:
        """Raises `MismatchError` if the logits of `model` are far from stock transformers'.

        It overwrites the first and last blocks of `cache`, and its last state.
        """
        cache = cache or KVCache(model.cache_spec, 2, self._device)
        if cache.block_count < 2:
            raise ValueError("the check needs a cache of two blocks")
        self.compare(model, self._run_paged(model, cache), self._stock_logits[-3:], tolerance)

    def compare(
        self,
        model: Model,
        actual: torch.Tensor,
        expected: torch.Tensor,
        tolerance: float | None = None,
    ) -> None:
        """Raises `MismatchError` if two sets of logits differ by more than the model's rounding."""
        if tolerance is None:
            is_fp8 = self._is_fp8 or model.cache_spec.is_fp8
            tolerance = _FP8_TOLERANCE if is_fp8 else _TOLERANCES[model.dtype]
        actual = _centred(actual)
        expected = _centred(expected)
        error = float((actual - expected).norm() / expected.norm().clamp(min=1e-12))
        # Written this way round so that NaN fails too.
        if not error <= tolerance:
            raise MismatchError(
                "its logits on a paged batch differ from stock transformers' "
                f"(relative error {error:.2g})"
            )

    def _run_paged(self, model: Model, cache: KVCache) -> torch.Tensor:
        """Returns the logits of the prompt's last three tokens.

        The prompt arrives in two passes, beside another sequence, and ends as a path through a
        tree. So a model that mixes rows anywhere but in our backends gets different logits.
        """
        *prefix, root, child, grandchild = self._prompt
        blocks = [cache.block_count - 1]
        state = cache.pools.states - 1
        model.forward(
            cache, Batch.of([Segment(blocks, 0, prefix, logits_indices=(0,), state=state)])
        )
        stray = self._prompt[0]
        neighbour = Segment([0], 0, [stray])
        tree = Segment(
            blocks,
            first_slot=len(prefix),
            token_ids=[root, stray, child, grandchild],
            parents=(-1, -1, 1),
            logits_indices=(0, 2, 3),
            state=state,
        )
        return model.forward(cache, Batch.of([neighbour, tree]))


def _centred(logits: torch.Tensor) -> torch.Tensor:
    """Subtracts each row's mean, which has no effect on sampling."""
    return logits.float() - logits.float().mean(-1, keepdim=True)
