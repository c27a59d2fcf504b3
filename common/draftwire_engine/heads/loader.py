"""Loads a draft head beside its target, onto the same kernels, and checks those at start-up.

Under tensor parallelism the head is whole on rank 0, so nothing here may wait for another rank.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch

from draftwire_engine.attention.interface import Attention
from draftwire_engine.attention.reference import TorchAttention
from draftwire_engine.batch import Batch
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.cache.spec import CacheSpec
from draftwire_engine.cpu.attention import NativeAttention, fits_kernel
from draftwire_engine.cpu.fast_paths import replace_layers
from draftwire_engine.cpu.library import Kernels
from draftwire_engine.cpu.packer import Packer
from draftwire_engine.cpu.widening import widen_small_tensors, widened_on_use
from draftwire_engine.errors import MismatchError, StartupError
from draftwire_engine.fast_paths import FastPaths
from draftwire_engine.gpu.runtime import runtime_for
from draftwire_engine.heads.checkpoint import HeadCheckpoint, refusing
from draftwire_engine.heads.dflash import DFlashHead
from draftwire_engine.heads.modules import AutoregressiveHead, Head
from draftwire_engine.heads.mtp import MtpHead
from draftwire_engine.heads.runners import BlockRunner, HeadRunner, MakeAttention, StepRunner
from draftwire_engine.model import Model
from draftwire_engine.probe import Probe
from draftwire_engine.taps import FINAL

logger = logging.getLogger(__name__)

# The error in a fast path's logits, relative to their size. A wrong mask gives an error near 1.
_TOLERANCE = 0.05
# A step with more rows than this is bound by the device, so a graph would save nothing.
_MAX_GRAPH_ROWS = 256
# The checks need room for a short context and a block of guesses.
_CHECK_BLOCKS = 8


@dataclass(frozen=True)
class LoadedHead:
    """A draft head that is ready to run, but has no cache yet."""

    checkpoint: HeadCheckpoint
    head: Head
    cache_spec: CacheSpec
    device: torch.device
    # The kernels' attention, if the target runs on kernels that also take this head.
    fast_attention: MakeAttention | None

    @torch.no_grad()
    def runner(
        self, block_count: int, max_rows: int, fast_paths: FastPaths, *, graphs: bool = False
    ) -> HeadRunner:
        """Allocates the cache, and records in `fast_paths` which of the head's passed their checks."""
        cache = KVCache(self.cache_spec, max(block_count, _CHECK_BLOCKS), self.device)
        reference = self._runner_on(cache, TorchAttention, max_rows)
        if self.fast_attention is None:
            return reference
        expected = reference.sample_logits()
        runner = self._runner_on(cache, self.fast_attention, max_rows)
        if not _passes(fast_paths, "head_attention", runner.sample_logits, expected):
            return reference
        if graphs and isinstance(runner, StepRunner):
            eager = runner.forward
            if not _passes(fast_paths, "head_graphs", partial(_on_graphs, runner), expected):
                runner.forward = eager
        return runner

    def _runner_on(self, cache: KVCache, attention: MakeAttention, max_rows: int) -> HeadRunner:
        if isinstance(self.head, DFlashHead):
            return BlockRunner(self.checkpoint, self.head, cache, attention)
        assert isinstance(self.head, AutoregressiveHead)
        return StepRunner(self.checkpoint, self.head, cache, attention, max_rows)


@torch.no_grad()
def load_head(checkpoint: HeadCheckpoint, target: Model) -> LoadedHead:
    """Loads a head in the target's data type, on its device."""
    on_cpu_kernels = target.kernels not in ("torch", "triton")
    with refusing(checkpoint.name):
        try:
            head = _read_head(checkpoint, target, on_cpu_kernels)
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"the draft head does not fit on {target.device}: {error}"
            ) from error
    spec = CacheSpec(head.cache_layers(target.dtype), transposed_keys=target.kernels != "triton")

    attention: MakeAttention | None = None
    if on_cpu_kernels:
        kernels = Kernels(target.kernels)
        files = checkpoint.files
        replace_layers(head, Packer(kernels, "the draft head", files.weight_files, quantise=False))
        head.float()
        attention = partial(NativeAttention, kernels) if fits_kernel(kernels, spec) else None
    elif target.kernels == "triton":
        attention = _triton_attention(spec, target.device)

    taps = ", ".join("the final norm" if tap == FINAL else str(tap) for tap in checkpoint.taps)
    logger.info(
        "The draft head %s is %s. It reads the hidden states after %s%s.",
        checkpoint.name,
        checkpoint.kind,
        taps,
        "" if FINAL in checkpoint.taps else " layers, which --draft-head-taps can change",
    )
    return LoadedHead(checkpoint, head, spec, target.device, attention)


def _read_head(checkpoint: HeadCheckpoint, target: Model, on_cpu_kernels: bool) -> Head:
    # The CPU kernels keep matrices as they are stored, and compute in float32.
    dtype = checkpoint.files.stored_dtype() if on_cpu_kernels else target.dtype
    head = checkpoint.load(dtype, target.shared_weights)
    head.to(target.device).eval().requires_grad_(False)
    if on_cpu_kernels:
        widen_small_tensors(head)
    else:
        head.embed_tokens.to(dtype)
        head.lm_head.to(dtype)
    if isinstance(head, MtpHead):
        with widened_on_use(head.decoder) if on_cpu_kernels else nullcontext():
            probe = Probe(head.decoder, target.device, target.context_length)
        head.probed_layers = probe.cache_spec.layers
    return head


def _triton_attention(spec: CacheSpec, device: torch.device) -> MakeAttention:
    from draftwire_engine.gpu.attention import TritonAttention
    from draftwire_engine.gpu.metadata import upload
    from draftwire_engine.gpu.tiling import Tiling

    tiling = Tiling.of(spec, device)

    def make_attention(cache: KVCache, batch: Batch) -> Attention:
        return TritonAttention(tiling, cache, upload(batch, tiling, device))

    return make_attention


def _on_graphs(runner: StepRunner) -> torch.Tensor:
    """Captures the head's step, and returns the logits that check it."""
    from draftwire_engine.gpu.forward import EagerForward, GraphForward
    from draftwire_engine.gpu.tiling import Tiling

    cache = runner.cache
    runtime = runtime_for(cache.device)
    assert runtime
    most_rows = min(_MAX_GRAPH_ROWS, len(runner.module.features_in))
    runtime = replace(
        runtime, graph_sizes=[rows for rows in runtime.graph_sizes if rows <= most_rows]
    )
    eager = EagerForward(runner.module, Tiling.of(cache.spec, cache.device))
    runner.forward = GraphForward(eager, cache, runtime)
    return runner.sample_logits()


def _passes(
    fast_paths: FastPaths, name: str, sample: Callable[[], torch.Tensor], expected: torch.Tensor
) -> bool:
    """Compares a fast path's logits with the reference's, and records and returns the result."""
    try:
        # Tokens that are outside a smaller vocabulary have no finite logit.
        is_known = expected.isfinite()
        error = (sample() - expected)[is_known].float().norm() / expected[is_known].float().norm()
        if not error <= _TOLERANCE:
            raise MismatchError(f"its logits have a relative error of {float(error):.2g}")
        fast_paths[name] = True
    except Exception as problem:  # A compiler or a driver can raise anything.
        logger.warning(
            "FAST PATH OFF: %s failed its check (%s). The head drafts more slowly.", name, problem
        )
        fast_paths[name] = False
    return fast_paths[name]
