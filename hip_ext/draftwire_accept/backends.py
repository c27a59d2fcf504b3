"""Picks the backend for a device. A fallback changes only speed, and says so."""

from __future__ import annotations

import logging

import torch

from draftwire_accept.batch import Backend, Request, Settings
from draftwire_accept.cpu import CpuBackend
from draftwire_accept.hip import HipBackend, share_torch_runtime
from draftwire_accept.reference import ReferenceBackend

logger = logging.getLogger(__name__)


def check_against_reference(backend: Backend, device: torch.device) -> None:
    """Raises unless `backend` agrees with the reference on a small greedy and sampled batch."""
    variants = (
        Settings(temperature=0),
        Settings(temperature=1.5, seed=1),
        Settings(temperature=0.9, top_k=40, top_p=0.9, seed=2, repetition_penalty=1.2),
    )
    logits = torch.randn(6, 1000, generator=torch.Generator().manual_seed(0)).to(device)
    guess = int(logits[0].argmax())
    requests = [Request(settings, [1, 2, 3], 2, [guess], [-1]) for settings in variants]
    if backend.accept(logits, requests) != ReferenceBackend().accept(logits, requests):
        raise RuntimeError("its results differ from the reference")


def _native_backend(device: torch.device) -> Backend:
    if device.type == "cpu":
        return CpuBackend()
    if device.type == "cuda" and torch.version.hip:
        share_torch_runtime()
        return HipBackend()
    raise RuntimeError("the extension serves CPUs and AMD GPUs")


def backend_for(device: torch.device) -> Backend:
    try:
        backend = _native_backend(device)
        check_against_reference(backend, device)
    except (OSError, RuntimeError) as error:
        logger.warning(
            "No native acceptance on %s (%s). Using torch: the same tokens, chosen more slowly.",
            device,
            error,
        )
        return ReferenceBackend()
    return backend
