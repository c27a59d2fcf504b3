"""Chooses the device and threads, and names them so that two services can tell if they share any."""

from __future__ import annotations

import hashlib
import math
import os
import socket
from pathlib import Path

import torch

from draftwire.errors import StartupError
from draftwire.v1.verifier_pb2 import Runtime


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


def claim(device: torch.device, threads: int | None) -> None:
    """Sets up the calling thread to run a model: both settings are per thread."""
    torch.set_num_threads(threads or _default_threads())
    if device.type == "cuda":
        torch.cuda.set_device(device)


def processors(device: torch.device) -> tuple[list[str], int]:
    """Opaque names for what the calling thread may compute on, and how many of them it uses."""
    if device.type == "cuda":
        return [_opaque(str(torch.cuda.get_device_properties(device).uuid))], 1
    try:  # containers on one host have their own names, but one boot
        host = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        host = socket.gethostname()
    return [f"{_opaque(host)}/{core}" for core in _cores()], torch.get_num_threads()


def _opaque(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:12]


def compete(first: Runtime, second: Runtime) -> bool:
    """Whether two services slow each other when both compute."""
    mine, theirs = set(first.processors), set(second.processors)
    return bool(mine & theirs) and first.processors_used + second.processors_used > len(
        mine | theirs
    )
