"""What the GPU fast paths need from the device's runtime. Importing this does not import Triton."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from draftwire_accept.backends import NativeBackendLoader, load_native_backend
from draftwire_engine import devices, distributed
from draftwire_engine.errors import MismatchError

# The row counts for which a graph is captured. A batch is padded up to the next one, which adds at
# most a half, or a quarter once rows cost arithmetic. A larger batch runs eagerly.
GRAPH_SIZES = (
    *(1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96),
    *(128, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768, 896, 1024),
)

Pass = Callable[[], torch.Tensor]
"""A forward pass over fixed buffers, which returns the logits."""

Recorder = Callable[[Pass], Pass]
"""Captures a pass, and returns a function that replays it."""


class GraphRecorder:
    """Captures passes as CUDA or HIP graphs. They share a memory pool, since no two run at once."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    @staticmethod
    def _warm_up(run: Pass) -> None:
        # The first run compiles the kernels, and makes the libraries' workspaces.
        run()
        # The second raises if it waits for the device. During a capture, such a wait would leave
        # the stream unusable. torch gives this error no type of its own.
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        except RuntimeError as error:
            if "synchronizing" in str(error):
                raise MismatchError(f"the model's code waits for the device: {error}") from error
            raise
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        distributed.retire_collectives()

    def __call__(self, run: Pass) -> Pass:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            # The outer context restores the current stream even if the capture fails.
            with torch.cuda.stream(self._stream):
                self._warm_up(run)
                with torch.cuda.graph(
                    graph, self._pool, self._stream, capture_error_mode="thread_local"
                ):
                    logits = run()
        finally:
            torch.cuda.synchronize()

        def replay() -> torch.Tensor:
            graph.replay()
            return logits

        return replay


@dataclass(frozen=True)
class GpuRuntime:
    """The parts of the GPU path that need a real device. Stand-ins let the rest run on a CPU."""

    make_recorder: Callable[[], Recorder] = GraphRecorder
    graph_sizes: Sequence[int] = GRAPH_SIZES
    load_acceptance: NativeBackendLoader = load_native_backend
    # `torch.cuda.tunable`, where it has algorithms to choose from.
    tunable: Any = None

    def for_rows_up_to(self, max_rows: int) -> GpuRuntime:
        """Leaves out the graphs that no pass would use. The cache's budget has no room for them."""
        needed = bisect.bisect_left(self.graph_sizes, max_rows) + 1
        return replace(self, graph_sizes=self.graph_sizes[:needed])


def runtime_for(device: torch.device) -> GpuRuntime | None:
    """Returns the real runtime for a GPU, and None for a CPU."""
    if not devices.is_gpu(device):
        return None
    return GpuRuntime(tunable=torch.cuda.tunable if torch.version.hip else None)
