"""Picks the backend for a device. A fallback changes only speed, and says so."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence

import torch

from draftwire_accept import gpu
from draftwire_accept.batch import AcceptRequest, Backend, Outcome, SamplingParams
from draftwire_accept.cpu import CpuBackend
from draftwire_accept.reference import ReferenceBackend

logger = logging.getLogger(__name__)

_CHECKED_VOCABULARY = 5000


def agree(ours: Sequence[Outcome], theirs: Sequence[Outcome]) -> bool:
    """Tokens must be equal, and logprobs close. Tokens of equal logprob may come in any order."""

    def numbers(outcomes: Sequence[Outcome]) -> list[float]:
        each = (own for outcome in outcomes for own in outcome.logprobs)
        return [value for own in each for value in (own.logprob, *(top for _, top in own.top))]

    if [own[:3] for own in ours] != [own[:3] for own in theirs]:
        return False
    mine, other = numbers(ours), numbers(theirs)
    close = (math.isclose(a, b, abs_tol=1e-4) for a, b in zip(mine, other, strict=True))
    return len(mine) == len(other) and all(close)


def check_against_reference(
    backend: Backend, device: torch.device, vocabulary: int = _CHECKED_VOCABULARY
) -> None:
    """Raises unless `backend` agrees with the reference, which runs on the CPU, on every kernel."""
    variants = (
        SamplingParams(temperature=0, top_logprobs=3),
        SamplingParams(temperature=1.5, seed=1, logit_bias={0: 2}),
        SamplingParams(temperature=0.9, top_k=40, top_p=0.9, seed=2, repetition_penalty=1.2),
    )
    logits = 3 * torch.randn(6, vocabulary, generator=torch.Generator().manual_seed(0))
    guess, odd_ids = int(logits[0].argmax()), {-1: b"\xaa" * -(-vocabulary // 8)}
    requests = [
        AcceptRequest(params, [1, 2, 3], 2, [guess], [-1], odd_ids if params.top_k else {})
        for params in variants
    ]
    reference, on_device = ReferenceBackend(), logits.to(device)
    ours, theirs = (
        [[own.token_id for own in row] for row in ranker.rank(rows, requests, [[-1, 0]] * 3, 3)]
        for ranker, rows in ((backend, on_device), (reference, logits))
    )
    halved = logits.bfloat16()
    accepted = backend.accept(halved.to(device), requests), reference.accept(halved, requests)
    if ours != theirs or not agree(*accepted):
        raise RuntimeError("its results differ from the reference")


def _native_backend(device: torch.device) -> Backend:
    if device.type == "cpu":
        return CpuBackend()
    if not gpu.LIBRARY.exists():
        raise OSError("the extension is not built; run `draftwire build-extension`")
    if torch.version.hip:
        gpu.share_torch_runtime()
    return gpu.GpuBackend()


def backend_for(device: torch.device, vocabulary: int = _CHECKED_VOCABULARY) -> Backend:
    try:
        backend = _native_backend(device)
        check_against_reference(backend, device, max(vocabulary, 8))
    except (AttributeError, OSError, RuntimeError, ValueError) as error:
        logger.warning(
            "No native acceptance on %s (%s). Using torch: the same tokens, chosen more slowly.",
            device,
            error,
        )
        return ReferenceBackend()
    return backend
