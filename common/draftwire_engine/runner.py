"""A loaded model with its cache: a batch goes in, and logits come out."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial

import numpy as np
import torch

from draftwire_accept import backend_for
from draftwire_accept.ragged import Ints
from draftwire_engine import devices, distributed
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache import sizing
from draftwire_engine.cache.blocks import BLOCK_SLOTS
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.cache.spec import CacheSpec
from draftwire_engine.errors import StartupError
from draftwire_engine.model import Model
from draftwire_engine.processors import processors_of

logger = logging.getLogger(__name__)

_NO_MOVES: Ints = np.zeros((0, 2), np.int64)


@dataclass(frozen=True)
class ForwardOutput:
    """What a pass computed. On a GPU, the tensors are complete for any work queued after them."""

    logits: torch.Tensor  # [logits_indices, vocab_size]
    # The model's taps, if it has any, as [rows, taps * hidden_size].
    hidden_states: torch.Tensor | None = None

    def logits_for(self, vocab_size: int) -> torch.Tensor:
        """Returns the logits without any padding in the model's head."""
        return self.logits if self.logits.shape[1] == vocab_size else self.logits[:, :vocab_size]


@dataclass(frozen=True)
class PendingPass:
    """A pass that has been launched. Call `result` once."""

    result: Callable[[], ForwardOutput]
    # Asks the device whether it has finished. None if the host runs the pass, when `result` is called.
    is_done: Callable[[], bool] | None = None


@dataclass(frozen=True)
class RuntimeInfo:
    """Where and how a model runs. The fields are those of `draftwire.v1.Runtime`."""

    device: str
    dtype: str
    kernels: str
    fused: bool
    acceptance_backend: str
    processors: list[str]
    processors_used: int
    fast_paths: dict[str, bool]
    tensor_parallel: int


class Runner:
    """Owns a model's KV cache and acceptance backend, and runs its forward passes on all ranks."""

    @torch.no_grad()
    def __init__(
        self,
        model: Model,
        cache_bytes: int,
        max_blocks: int,
        load: sizing.Load | None = None,
        head_spec: CacheSpec | None = None,
    ) -> None:
        """Allocates a cache of at most `cache_bytes`.

        `max_blocks` is the most that could ever be in use, so a tiny model does not take it all.
        `load` sizes the pools for windows and recurrent states. With `head_spec`, it leaves room for a
        draft head's cache of as many blocks as the full layers have.
        """
        spec = model.cache_spec
        # The CPU's fused decoder takes one block table for all layers.
        if model.fused and model.kernels != "triton" and len(spec.windowed) < len(spec.layers):
            load = None
        head_layers = head_spec.layers.values() if head_spec else ()
        budgeted = spec.with_layers(replace(layer, sliding_window=0) for layer in head_layers)
        blocks, pools = sizing.divide(budgeted, cache_bytes, max_blocks, model.context_length, load)
        blocks, *pool_sizes = map(distributed.all_reduce_min, (blocks, *astuple(pools)))
        pools = sizing.SidePools(*pool_sizes)
        self.model = model
        self.backend = backend_for(model.device, model.vocab_size, model.load_acceptance)
        self.fast_paths = {**model.fast_paths, "acceptance": self.backend.name != "torch"}
        self.followers: distributed.Followers | None = None
        self._moves = _NO_MOVES
        try:
            self.cache = KVCache(spec, blocks, model.device, pools)
        except (OSError, torch.OutOfMemoryError) as error:
            raise StartupError(
                f"a cache size of {cache_bytes} bytes does not fit: {error}"
            ) from error
        self._forward = model.forward
        if model.bind_to_cache:
            self._forward = model.bind_to_cache(self.cache, self.fast_paths)
        # The row counts that a pass is padded to, if it is replayed from a graph.
        self.graph_sizes: Sequence[int] = getattr(self._forward, "graph_sizes", ())

    def move_slots(self, sources: Ints, destinations: Ints) -> None:
        """Copies keys and values between physical slots, to keep the accepted paths through trees.

        All moves are made together, at the start of the next pass.
        """
        self._moves = np.concatenate((self._moves, np.stack((sources, destinations), axis=1)))

    def launch(self, batch: Batch) -> PendingPass:
        """Starts a forward pass. The caller must read its result before it launches another.

        A GPU gets its kernels queued now, and runs them while the host goes on. On a CPU the host is
        the device, so the pass runs when its result is read.
        """
        if self.model.device.type == "cpu":
            return PendingPass(partial(self._execute_on_all_ranks, batch))
        output = self._execute_on_all_ranks(batch)
        return PendingPass(lambda: output, devices.completion_check(self.model.device))

    def forward(self, segments: Sequence[Segment]) -> torch.Tensor:
        """Launches a pass and returns its logits, for callers with nothing to do meanwhile."""
        return self.launch(Batch.of(segments)).result().logits

    def time_pass(self, segments: Sequence[Segment]) -> float:
        """Runs a pass, waits until the device has finished it, and returns the seconds taken."""
        started = time.perf_counter()
        self.forward(segments)
        devices.synchronize(self.model.device)
        return time.perf_counter() - started

    def time_miniature(self, segments: Sequence[Segment]) -> float:
        """Runs a pass of the model's miniature, which it must have, and returns the seconds taken."""
        assert self.model.miniature
        started = time.perf_counter()
        self.model.miniature.forward(self.cache, Batch.of(segments))
        return time.perf_counter() - started

    def _execute_on_all_ranks(self, batch: Batch) -> ForwardOutput:
        if self.followers is None:
            logits = self.step(self._moves, batch)
        else:
            with self.followers.in_step((self._moves, batch)):
                logits = self.step(self._moves, batch)
        taps = self.model.taps
        return ForwardOutput(logits, taps.read(len(batch.token_ids)).clone() if taps else None)

    @torch.no_grad()
    def step(self, moves: Ints, batch: Batch) -> torch.Tensor:
        """Runs this rank's part of a pass: first the pending cache moves, then the model."""
        # Whichever part of a pass raises, each move must be made exactly once.
        self._moves = self.cache.move_in_windows(moves)
        self.cache.move(self._moves)
        self._moves = _NO_MOVES
        return self._forward(self.cache, batch)

    def require_fast_paths(self) -> None:
        """Raises `StartupError` if any fast path was turned off."""
        off = [name for name, is_on in self.fast_paths.items() if not is_on]
        if off:
            raise StartupError(f"--require-fast-paths is set, and these are off: {', '.join(off)}")

    def runtime_info(self) -> RuntimeInfo:
        processors = processors_of(self.model.device, distributed.size())
        return RuntimeInfo(
            device=str(self.model.device),
            dtype=str(self.model.dtype).removeprefix("torch."),
            kernels=self.model.kernels,
            fused=self.model.fused,
            acceptance_backend=self.backend.name,
            processors=processors.names,
            processors_used=processors.used,
            fast_paths=self.fast_paths,
            tensor_parallel=distributed.size(),
        )

    def log_summary(self, name: str) -> None:
        runtime = self.runtime_info()
        pools = self.cache.pools
        kernels = [runtime.kernels]
        if runtime.fused:
            kernels.append("fused")
        if self.fast_paths.get("graphs"):
            kernels.append("graphs")
        logger.info(
            "%s runs on %s in %s (kernels: %s, acceptance: %s). Its cache holds %d tokens in %.0f MiB.",
            name,
            runtime.device,
            runtime.dtype,
            ", ".join(kernels),
            runtime.acceptance_backend,
            self.cache.block_count * BLOCK_SLOTS,
            sizing.bytes_for(self.cache.spec, self.cache.block_count, pools) / 2**20,
        )
        if pools.window_blocks:
            logger.info(
                "Its layers with windows free the blocks behind them, and hold %d tokens at a time.",
                (pools.window_blocks - 1) * BLOCK_SLOTS,
            )
        if states := self.cache.spec.states:
            logger.info(
                "It has %d recurrent states of %.1f MiB: one for each running request, and the "
                "others for cached prefixes.",
                pools.states,
                states.state_bytes / 2**20,
            )
