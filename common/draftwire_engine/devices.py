"""Chooses the device and threads, and names them so that two services can tell if they share any."""

from __future__ import annotations

import hashlib
import math
import os
import platform
import socket
from pathlib import Path

import torch

from draftwire_engine.errors import StartupError


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise StartupError(f"--device {name}: expected auto, cpu, cuda or cuda:N") from None
    if device.type == "cpu":
        return device
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise StartupError(f"--device {name}: torch {torch.__version__} has no such device here")
    return torch.device("cuda", device.index or 0)


def rank_devices(name: str, ranks: int) -> list[torch.device]:
    """Consecutive GPUs from the one named, or the CPU for every rank."""
    first = choose_device(name)
    if first.type == "cpu":
        if ranks > 1 and torch.cuda.is_available():  # transformers would take the GPUs anyway
            raise StartupError("--tensor-parallel on the CPU needs the GPUs hidden")
        return [first] * ranks
    if first.index + ranks > (count := torch.cuda.device_count()):
        raise StartupError(
            f"--tensor-parallel {ranks} from {first} needs more than the {count} GPUs here"
        )
    return [torch.device("cuda", first.index + rank) for rank in range(ranks)]


def architecture(device: torch.device) -> str:
    """Such as gfx942, sm_90 or cpu."""
    if device.type != "cuda":
        return device.type
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"


def describe(device: torch.device) -> str:
    if device.type != "cuda":
        return f"{platform.machine()}, {torch.get_num_threads()} threads"
    own = torch.cuda.get_device_properties(device)
    size = f"{own.multi_processor_count} compute units, {own.total_memory / 2**30:.0f} GiB"
    return f"{own.name}, {architecture(device)}, {size}"


def pinned_for(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """A copy to a GPU from pinned memory does not wait. torch keeps that memory until it is done."""
    return tensor.contiguous().pin_memory() if device.type == "cuda" else tensor


def _cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _default_threads() -> int:
    """torch's choice, within this process's affinity and its container's CPU quota."""
    limit = len(_cores())
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limit = min(limit, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no cgroup, or "max"
        pass
    return min(limit, torch.get_num_threads())


def claim(device: torch.device, threads: int | None, ranks: int = 1) -> None:
    """Sets up the calling thread to run a model: both settings are per thread."""
    torch.set_num_threads(threads or max(1, _default_threads() // ranks))
    if device.type == "cuda":
        torch.cuda.set_device(device)


def processors(device: torch.device, ranks: int = 1) -> tuple[list[str], int]:
    """Opaque names for what the calling thread may compute on, and how many of them it uses."""
    if device.type == "cuda":
        gpus = (torch.cuda.get_device_properties(device.index + rank) for rank in range(ranks))
        return [_opaque(str(gpu.uuid)) for gpu in gpus], ranks
    try:  # containers on one host have their own names, but one boot
        host = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        host = socket.gethostname()
    return [f"{_opaque(host)}/{core}" for core in _cores()], ranks * torch.get_num_threads()


def _opaque(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:12]
