"""Switches a model's layers to their Triton kernels, as far as each passes its check.

The modules that need Triton are imported inside the checks, so a missing Triton is a failed check.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.errors import MismatchError
from draftwire_engine.fast_paths import FastPaths, check_fast_path, problem_among_ranks
from draftwire_engine.model import Model
from draftwire_engine.probe import Probe
from draftwire_engine.quantization import layers, weight


def agree_on(check: Callable[[], None]) -> None:
    """Runs a check that has no collective, and raises `MismatchError` on all ranks if it fails on any.

    The ranks must agree before a forward pass, which needs all of them.
    """
    problem = None
    try:
        check()
    except Exception as error:  # A compiler or a driver can raise anything.
        problem = error
    own_reason = f"{type(problem).__name__}: {problem}" if problem else None
    if reason := problem_among_ranks(own_reason):
        raise MismatchError(reason) from problem


def install_quantized_products(
    model: Model, module: Any, probe: Probe, fast_paths: FastPaths
) -> None:
    """Makes each quantised linear layer one launch, and one more to round its inputs to FP8."""
    linears = [layer for layer in module.modules() if isinstance(layer, layers.QuantizedLinear)]

    def switch() -> None:
        from draftwire_engine.gpu.layers import checks, products

        checks.check_products(map(weight.Weight.of, linears), model.dtype)
        for layer in linears:
            layer.product = products.linear

    def check() -> None:
        agree_on(switch)
        probe.check(model)

    fallback = "Quantised weights stay as stored, and are multiplied in torch"
    if linears and not check_fast_path(fast_paths, "quantized", check, fallback=fallback):
        for layer in linears:
            layer.product = weight.linear


def install_experts(model: Model, module: Any, probe: Probe, fast_paths: FastPaths) -> None:
    """Puts a mixture's experts on the fused kernels."""
    mixtures: list[Any] = [layer for layer in module.modules() if layers.is_experts(layer)]
    if not mixtures:
        return
    before = mixtures[0].config._experts_implementation

    def switch() -> None:
        from draftwire_engine.gpu.layers import checks, experts

        if not all(map(layers.is_gated_experts, mixtures)):
            raise ValueError("the kernels implement only gated experts with no norm of their own")
        checks.check_experts(mixtures, model.dtype)
        layers.choose_experts_implementation(mixtures, experts.FUSED_EXPERTS)

    def check() -> None:
        agree_on(switch)
        probe.check(model)

    fallback = "The experts run in torch, which may cost the model its graphs"
    if not check_fast_path(fast_paths, "experts", check, fallback=fallback):
        layers.choose_experts_implementation(mixtures, before)


def on_fused_decoder(model: Model, module: Any, probe: Probe, fast_paths: FastPaths) -> Model:
    """Returns a Llama-shaped model with Triton attention on the fused decoder, or else as it was."""
    fused = model

    def build() -> None:
        from draftwire_engine.gpu.forward import EagerForward
        from draftwire_engine.gpu.layers import checks, decoder, rope

        nonlocal fused
        assert isinstance(model.forward, EagerForward)
        forward = decoder.FusedForward(
            module,
            model.forward.tiling,
            decoder.fuse_layers(module, probe.layer_options),
            rope.rope_table(module.model.rotary_emb, model.context_length, model.dtype),
        )
        checks.check_fused_layers(forward, model.cache_spec, model.dtype)
        fused = replace(model, forward=forward, fused=True)

    def check() -> None:
        agree_on(build)
        probe.check(fused)

    passed = check_fast_path(
        fast_paths,
        "fused",
        check,
        fallback="The layers run on transformers' code",
        advice="--no-fuse leaves it out",
    )
    # The weights from before the merge go back to the device, for the cache to use.
    torch.cuda.empty_cache()
    return fused if passed else model


def check_batch_invariance(model: Model) -> None:
    """Raises `MismatchError` unless tokens get the same logits in a chunk as alone and in a tree."""
    cache = KVCache(model.cache_spec, 2, model.device)
    first, root, child, stray = (index * 37 % model.vocab_size for index in range(1, 5))
    chunk = Segment([0], 0, [first, root, child], logits_indices=(0, 1, 2))
    together = model.forward(cache, Batch.of([chunk]))
    alone = model.forward(cache, Batch.of([Segment([1], 0, [first], logits_indices=(0,))]))
    neighbour = Segment([0], 0, [stray] * 3)
    tree = Segment([1], 1, [root, stray, child], parents=(-1, -1), logits_indices=(0, 2))
    in_tree = model.forward(cache, Batch.of([neighbour, tree]))
    if not torch.equal(together, torch.cat((alone, in_tree))):
        raise MismatchError("--batch-invariant is set, and its logits do depend on the batch")
