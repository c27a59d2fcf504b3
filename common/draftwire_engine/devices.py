"""Chooses and describes the device that a model runs on, and sets its threads."""

from __future__ import annotations

import math
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from draftwire_accept.ragged import Ints
from draftwire_engine.errors import StartupError


def is_gpu(device: torch.device) -> bool:
    """Says whether `device` is an AMD or NVIDIA GPU. torch calls both "cuda"."""
    return device.type == "cuda"


def choose_device(name: str, flag: str = "--device") -> torch.device:
    """Returns the device that the user named with `flag`. "auto" is the first GPU, else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise StartupError(f"{flag} {name}: expected auto, cpu, cuda or cuda:N") from None
    if device.type == "cpu":
        return device
    if not is_gpu(device) or (device.index or 0) >= torch.cuda.device_count():
        raise StartupError(f"{flag} {name}: torch {torch.__version__} has no such device here")
    return torch.device("cuda", device.index or 0)


def rank_devices(name: str, ranks: int) -> list[torch.device]:
    """Returns each rank's device: consecutive GPUs from the one named, or the CPU for all."""
    first = choose_device(name)
    if first.type == "cpu":
        # transformers would put the shards on the GPUs anyway.
        if ranks > 1 and torch.cuda.is_available():
            raise StartupError("--tensor-parallel on the CPU needs the GPUs hidden")
        return [first] * ranks
    count = torch.cuda.device_count()
    if first.index + ranks > count:
        raise StartupError(
            f"--tensor-parallel {ranks} from {first} needs more than the {count} GPUs here"
        )
    return [torch.device("cuda", first.index + rank) for rank in range(ranks)]


def gpu_memory_bytes(device: torch.device) -> int | None:
    """Returns a GPU's total memory, or None for a CPU."""
    return int(torch.cuda.get_device_properties(device).total_memory) if is_gpu(device) else None


def architecture(device: torch.device) -> str:
    """Returns the name of the device's architecture, such as gfx942, sm_90 or cpu."""
    if not is_gpu(device):
        return device.type
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"


def fp8_dtype(device: torch.device) -> torch.dtype:
    """Returns the E4M3 type that the device converts in hardware. MI300 has one of its own."""
    return torch.float8_e4m3fnuz if architecture(device) == "gfx942" else torch.float8_e4m3fn


def describe(device: torch.device) -> str:
    """Returns a line about the device's hardware, for people to read."""
    if not is_gpu(device):
        return f"{platform.machine()}, {torch.get_num_threads()} threads"
    gpu = torch.cuda.get_device_properties(device)
    size = f"{gpu.multi_processor_count} compute units, {gpu.total_memory / 2**30:.0f} GiB"
    return f"{gpu.name}, {architecture(device)}, {size}"


def completion_check(device: torch.device) -> Callable[[], bool]:
    """Returns a function that says, without waiting, whether a GPU has done all that is queued now."""
    event = torch.cuda.current_stream(device).record_event()
    return lambda: bool(event.query())


def synchronize(device: torch.device) -> None:
    """Waits until the device has finished all the work that is queued on it."""
    if is_gpu(device):
        torch.cuda.synchronize(device)


def pinned_for(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """Returns a host tensor in a form that can be copied to `device` without blocking.

    For a GPU that is pinned memory, which torch keeps alive until the copy is done.
    """
    return tensor.contiguous().pin_memory() if is_gpu(device) else tensor


def indices_on(device: torch.device, indices: Ints) -> torch.Tensor:
    """Copies token ids or other indices to `device`, without blocking."""
    on_host = pinned_for(device, torch.as_tensor(indices, dtype=torch.long))
    return on_host.to(device, non_blocking=True)


def allowed_cores() -> list[int]:
    """Returns the CPU cores that the calling thread may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _default_threads() -> int:
    """Returns torch's thread count, within this process's affinity and its container's CPU quota."""
    limit = len(allowed_cores())
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limit = min(limit, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # There is no cgroup, or its quota is "max".
        pass
    return min(limit, torch.get_num_threads())


def claim(device: torch.device, threads: int | None, ranks: int = 1) -> None:
    """Sets the calling thread's GPU and its number of CPU threads. torch keeps both per thread."""
    torch.set_num_threads(threads or max(1, _default_threads() // ranks))
    if is_gpu(device):
        torch.cuda.set_device(device)


@contextmanager
def share_of_threads(share: float) -> Iterator[None]:
    """Within the block, the calling thread uses that share of its CPU threads, and at least one.

    It is for work that runs while the other service may be busy on the same cores. Two full teams of
    threads would spend their time slices waiting at barriers.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, int(threads * share)))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
