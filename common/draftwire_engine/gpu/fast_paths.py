"""Puts a model on a GPU's fast paths. Each is first compared with its reference on that device.

The modules that need Triton are imported inside the checks, so a missing Triton is a failed check.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from draftwire_engine import families
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.delta_net.checks import check_delta_net
from draftwire_engine.errors import StartupError
from draftwire_engine.fast_paths import FastPaths, check_fast_path
from draftwire_engine.gpu.layers import fast_paths as layer_paths
from draftwire_engine.gpu.layers.fast_paths import agree_on
from draftwire_engine.gpu.runtime import GpuRuntime
from draftwire_engine.gpu.tiling import Tiling
from draftwire_engine.gpu.tuning import tune_products
from draftwire_engine.model import Forward, Model
from draftwire_engine.probe import Probe

_WITHOUT_TRITON = "It runs on masked SDPA, with no graphs"


def install_fast_paths(
    reference: Model,
    module: Any,
    probe: Probe,
    runtime: GpuRuntime,
    *,
    fuse: bool,
    graphs: bool,
    invariant: bool,
) -> Model:
    """Returns `reference` on the GPU's kernels, as far as they pass their checks.

    With `invariant`, a result that is fused is also batch-invariant. Graphs need the cache, so they
    are captured later, by the model's `bind_to_cache`.
    """
    reference = replace(reference, load_acceptance=runtime.load_acceptance)
    fast_paths = dict(reference.fast_paths)
    # With a padding id, GPT-2 would read the token ids back from the device, to warn of padding.
    module.config.pad_token_id = None
    _fuse_norms(reference, module, probe, fast_paths)
    layer_paths.install_quantized_products(reference, module, probe, fast_paths)
    layer_paths.install_experts(reference, module, probe, fast_paths)

    model = reference

    def switch_to_triton() -> None:
        nonlocal model
        model = _on_triton(reference, module, probe, invariant)

    if not (
        _has_delta_net_kernels(reference, fast_paths)
        and check_fast_path(fast_paths, "attention", switch_to_triton, fallback=_WITHOUT_TRITON)
    ):
        if graphs:
            fast_paths["graphs"] = False
        return replace(reference, fast_paths=fast_paths)
    if fuse and families.can_fuse(module):
        model = layer_paths.on_fused_decoder(model, module, probe, fast_paths)
    if invariant and model.fused:
        layer_paths.check_batch_invariance(model)
    if runtime.tunable and not invariant:
        tune_products(model, module, probe, runtime.tunable, runtime.graph_sizes, fast_paths)
    # Masked SDPA is not batch-invariant, so it is then nothing to fall back to.
    fallback = None if invariant else reference.forward
    bind = partial(_bind_to_cache, model, fallback, probe, runtime, graphs)
    return replace(model, fast_paths=fast_paths, bind_to_cache=bind)


def _fused_rms_norm(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(hidden, layer.weight.shape, layer.weight, layer.variance_epsilon)


def _fuse_norms(model: Model, module: Any, probe: Probe, fast_paths: FastPaths) -> None:
    """Makes each RMSNorm one kernel, and undoes that if the model then fails its check."""
    # Under tensor parallelism some norms already have a wrapper as their `forward`, which must stay.
    norms = [
        layer
        for layer in module.modules()
        if families.replaceable_kind(layer) == families.RMS_NORM and "forward" not in vars(layer)
    ]
    if not norms:
        return
    for layer in norms:
        layer.forward = partial(_fused_rms_norm, layer)
    check = partial(probe.check, model)
    if not check_fast_path(fast_paths, "norms", check, fallback="They run on transformers' code"):
        for layer in norms:
            del layer.forward


def _has_delta_net_kernels(model: Model, fast_paths: FastPaths) -> bool:
    """Checks the kernels for a model's delta nets, if it has any. Triton attention needs them too."""
    spec = model.cache_spec.states
    if spec is None:
        return True

    def check() -> None:
        from draftwire_engine.gpu.delta_net.recurrence import TritonRecurrence

        check_delta_net(TritonRecurrence.for_batch, spec, model.device)

    fallback = "The delta nets run on torch and attention on masked SDPA, with no graphs"
    if check_fast_path(fast_paths, "delta_net", check, fallback=fallback):
        return True
    fast_paths["attention"] = False
    return False


def _on_triton(reference: Model, module: Any, probe: Probe, invariant: bool) -> Model:
    """Returns the model with Triton attention. Raises if the kernels or the whole model differ."""
    from draftwire_engine.gpu.checks import check_attention
    from draftwire_engine.gpu.forward import EagerForward

    spec = reference.cache_spec
    agree_on(partial(check_attention, spec, probe.layer_options, reference.device, invariant))
    model = replace(
        reference,
        forward=EagerForward(module, Tiling.of(spec, reference.device, invariant)),
        cache_spec=replace(spec, transposed_keys=False),
        kernels="triton",
    )
    probe.check(model)
    return model


def _bind_to_cache(
    model: Model,
    reference_forward: Forward | None,
    probe: Probe,
    runtime: GpuRuntime,
    graphs: bool,
    cache: KVCache,
    fast_paths: FastPaths,
) -> Forward:
    """Checks Triton attention on the real cache, captures graphs, and returns the best that passed."""
    from draftwire_engine.gpu.attention import move_with_kernel
    from draftwire_engine.gpu.checks import check_moves
    from draftwire_engine.gpu.forward import EagerForward, GraphForward

    # Triton compiles different code for a cache past 2 GiB, so the earlier check is not enough.
    check = partial(probe.check, model, cache)
    if not check_fast_path(fast_paths, "attention", check, fallback=_WITHOUT_TRITON):
        if reference_forward is None:
            raise StartupError("--batch-invariant needs Triton attention, which failed its check")
        if graphs:
            fast_paths["graphs"] = False
        return reference_forward

    check = partial(check_moves, cache)
    if check_fast_path(fast_paths, "moves", check, fallback="Accepted paths move with torch"):
        cache.mover = move_with_kernel

    forward = model.forward

    def switch_to_graphs() -> None:
        nonlocal forward
        assert isinstance(model.forward, EagerForward)
        captured = GraphForward(model.forward, cache, runtime)
        probe.check(replace(model, forward=captured), cache)
        forward = captured

    if graphs and check_fast_path(
        fast_paths,
        "graphs",
        switch_to_graphs,
        fallback="Passes run eagerly",
        advice="--no-graphs leaves them out",
    ):
        return forward
    return model.forward
