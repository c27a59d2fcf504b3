"""Puts a model on a GPU's fast paths. Each is first compared with its reference on that device."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from draftwire_engine import distributed
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.errors import StartupError
from draftwire_engine.loading.probe import MismatchError, Probe
from draftwire_engine.model import Forward, Model

logger = logging.getLogger(__name__)

_WITHOUT_TRITON = "It runs on masked SDPA, with no graphs"
# Matched by name, since a look-alike may scale where no check sees it.
_NORMS = {
    f"{family}RMSNorm" for family in ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe")
}


def serves(device: torch.device) -> bool:
    return device.type == "cuda"


def _passes(paths: dict[str, bool], name: str, fallback: str, check: Callable[[], None]) -> bool:
    """Records the result in `paths`. All ranks come to the same one."""
    try:
        check()
        problem = None
    except Exception as error:  # a compiler or driver can raise anything
        if distributed.size() > 1 and not isinstance(error, MismatchError):
            hint = "; --no-graphs leaves them out" if name == "graphs" else ""
            raise StartupError(  # the other ranks may be waiting in a collective, and cannot vote
                f"the check of {name} failed on one rank: {error}{hint}"
            ) from error
        problem = f"{type(error).__name__}: {error}"
        logger.debug("The check of %s failed.", name, exc_info=True)
    paths[name] = bool(distributed.least(problem is None))
    if not paths[name]:
        logger.warning(
            "FAST PATH OFF: %s failed its check (%s). %s, more slowly.",
            *(name, problem or "on another rank", fallback),
        )
    return paths[name]


def _one_kernel_norm(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(hidden, layer.weight.shape, layer.weight, layer.variance_epsilon)


def tune(model: Model, module: Any, probe: Probe, *, graphs: bool) -> Model:
    paths, tuned = dict(model.fast_paths), model
    module.config.pad_token_id = None  # or GPT-2 would read the ids back, to warn of padding
    # Under tensor parallelism some norms have a wrapper, which must stay.
    norms = [m for m in module.modules() if type(m).__name__ in _NORMS and "forward" not in vars(m)]

    def fuse_norms() -> None:
        for layer in norms:
            layer.forward = partial(_one_kernel_norm, layer)
        probe.check(model)

    def use_triton() -> None:
        nonlocal tuned
        from draftwire_engine.gpu.attention import Tiling
        from draftwire_engine.gpu.checks import check_attention
        from draftwire_engine.gpu.forward import EagerForward

        shape = replace(model.cache_shape, transposed_keys=False)
        problem = None
        try:
            check_attention(shape, probe.layers, model.device)
        except Exception as error:
            problem = error
        if not distributed.least(problem is None):  # before a pass, which needs every rank
            raise MismatchError(problem or "it failed on another rank")
        tuned = replace(
            model, forward=EagerForward(module, Tiling(shape)), cache_shape=shape, kernels="triton"
        )
        probe.check(tuned)

    if norms and not _passes(paths, "norms", "They run on transformers' code", fuse_norms):
        for layer in norms:
            del layer.forward
    if not _passes(paths, "attention", _WITHOUT_TRITON, use_triton):
        return replace(model, fast_paths=paths | ({"graphs": False} if graphs else {}))
    return replace(
        tuned, fast_paths=paths, bind=partial(_bind, tuned, model.forward, probe, graphs)
    )


def _bind(
    model: Model,
    fallback: Forward,
    probe: Probe,
    graphs: bool,
    cache: KVCache,
    paths: dict[str, bool],
) -> Forward:
    from draftwire_engine.gpu import forward

    # Triton compiles other code for a cache past 2 GiB, so the real one is checked too.
    if not _passes(paths, "attention", _WITHOUT_TRITON, lambda: probe.check(model, cache)):
        paths |= {"graphs": False} if graphs else {}
        return fallback
    if not graphs:
        return model.forward
    replayed = model.forward

    def capture() -> None:
        nonlocal replayed
        assert isinstance(model.forward, forward.EagerForward)
        replayed = forward.ReplayedForward(model.forward, cache, forward.GraphRecorder())
        probe.check(replace(model, forward=replayed), cache)

    return replayed if _passes(paths, "graphs", "Passes run eagerly", capture) else model.forward
