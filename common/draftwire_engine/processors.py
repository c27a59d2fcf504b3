"""Names the cores or GPUs that a model runs on, so that two services can tell if they share any."""

from __future__ import annotations

import hashlib
import socket
from pathlib import Path
from typing import NamedTuple

import torch

from draftwire_engine import devices


class Processors(NamedTuple):
    # Opaque names for all that the model may run on. They reveal nothing about the host.
    names: list[str]
    # How many of them it keeps busy.
    used: int


def processors_of(device: torch.device, ranks: int = 1) -> Processors:
    """Returns the processors of a model that the calling thread runs on `device`."""
    if devices.is_gpu(device):
        gpus = [torch.cuda.get_device_properties(device.index + rank) for rank in range(ranks)]
        return Processors([_opaque(str(gpu.uuid)) for gpu in gpus], ranks)
    host = _opaque(_host_identity())
    names = [f"{host}/{core}" for core in devices.allowed_cores()]
    return Processors(names, ranks * torch.get_num_threads())


def _host_identity() -> str:
    """Containers on one host have different host names, but the same boot id."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return socket.gethostname()


def _opaque(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:12]
