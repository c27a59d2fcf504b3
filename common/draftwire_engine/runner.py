"""A loaded model with its cache: segments in, logits out."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import torch

from draftwire.errors import StartupError
from draftwire.v1.verifier_pb2 import Runtime
from draftwire_accept import backend_for
from draftwire_engine import hardware, parallel
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.blocks import BLOCK_SLOTS
from draftwire_engine.kv_cache import KVCache, Move, moves_for
from draftwire_engine.model import Model

logger = logging.getLogger(__name__)


class Runner:
    @torch.no_grad()
    def __init__(self, model: Model, cache_bytes: int, max_blocks: int) -> None:
        """`max_blocks` is the most that could ever be in use, which spares a tiny model the budget."""
        block_bytes = model.cache_shape.block_bytes
        if cache_bytes < block_bytes:
            raise StartupError(
                f"a cache size of {cache_bytes} bytes is less than one block, {block_bytes} bytes"
            )
        self.model = model
        self.backend = backend_for(model.device, model.head_size)
        self.fast_paths = {**model.fast_paths, "acceptance": self.backend.name != "torch"}
        self.followers: parallel.Followers | None = None
        self._moves: list[Move] = []
        try:
            blocks = parallel.least(min(cache_bytes // block_bytes, max_blocks))
            self.cache = KVCache(model.cache_shape, blocks, model.device)
        except (OSError, torch.OutOfMemoryError) as error:
            raise StartupError(
                f"a cache size of {cache_bytes} bytes does not fit: {error}"
            ) from error
        self._forward = model.bind(self.cache, self.fast_paths) if model.bind else model.forward

    def keep_path(self, blocks: Sequence[int], trunk: int, path: Sequence[int]) -> None:
        """Moves a tree's accepted nodes up behind the trunk, together with others' before the next pass."""
        self._moves += moves_for(blocks, trunk, path)

    def forward(self, segments: Sequence[Segment]) -> torch.Tensor:
        """Returns [the segments' kept rows, head_size]."""
        moves, self._moves = self._moves, []
        if self.followers is None:
            return self.step(moves, segments)
        with self.followers.in_step((moves, segments)):
            return self.step(moves, segments)

    @torch.no_grad()
    def step(self, moves: Sequence[Move], segments: Sequence[Segment]) -> torch.Tensor:
        """What each rank does for one `forward`."""
        self.cache.move(moves)
        return self._forward(self.cache, Batch(segments))

    def require_fast_paths(self) -> None:
        if off := [name for name, is_on in self.fast_paths.items() if not is_on]:
            raise StartupError(f"--require-fast-paths is set, and these are off: {', '.join(off)}")

    def describe(self) -> Runtime:
        processors, used = hardware.processors(self.model.device, parallel.size())
        return Runtime(
            device=str(self.model.device),
            dtype=str(self.model.cache_shape.dtype).removeprefix("torch."),
            kernels=self.model.kernels,
            fused=self.model.fused,
            acceptance_backend=self.backend.name,
            processors=processors,
            processors_used=used,
            fast_paths=self.fast_paths,
            tensor_parallel=parallel.size(),
        )

    def log_summary(self, name: str) -> None:
        runtime, blocks = self.describe(), self.cache.block_count
        extras = ", fused" * runtime.fused + ", graphs" * self.fast_paths.get("graphs", False)
        logger.info(
            "%s runs on %s in %s (kernels: %s, acceptance: %s). Its cache holds %d tokens in %.0f MiB.",
            *(
                name,
                runtime.device,
                runtime.dtype,
                runtime.kernels + extras,
                runtime.acceptance_backend,
            ),
            *(blocks * BLOCK_SLOTS, blocks * self.model.cache_shape.block_bytes / 2**20),
        )
