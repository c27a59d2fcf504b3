"""Picks the backend for a device. A fallback changes only speed, and says so."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence

import torch

from draftwire_accept import gpu
from draftwire_accept.batch import AcceptRequest, Outcome, SamplingParams
from draftwire_accept.cpu import CpuBackend
from draftwire_accept.interface import Backend
from draftwire_accept.reference import ReferenceBackend

logger = logging.getLogger(__name__)

# Large enough to span several of the GPU kernels' chunks, and not a multiple of their size.
_CHECKED_VOCAB_SIZE = 5000
# The check's requests need a few distinct tokens.
_MIN_CHECKED_VOCAB_SIZE = 8
_LOGPROB_TOLERANCE = 1e-4

NativeBackendLoader = Callable[[torch.device], Backend]
"""Returns a device's native backend, or raises OSError if it has none."""


def _decisions(outcomes: Sequence[Outcome]) -> list[object]:
    return [(outcome.path, outcome.token_ids, outcome.failure) for outcome in outcomes]


def _logprob_values(outcomes: Sequence[Outcome]) -> list[float]:
    values = []
    for outcome in outcomes:
        for logprobs in outcome.logprobs:
            values.append(logprobs.logprob)
            values += [logprob for _, logprob in logprobs.top]
    return values


def agree(actual: Sequence[Outcome], expected: Sequence[Outcome]) -> bool:
    """Says whether two backends chose the same tokens, with close logprobs.

    The ids of the top logprobs are not compared, because tied tokens may come in any order.
    """
    if _decisions(actual) != _decisions(expected):
        return False
    actual_values = _logprob_values(actual)
    expected_values = _logprob_values(expected)
    return len(actual_values) == len(expected_values) and all(
        math.isclose(a, b, abs_tol=_LOGPROB_TOLERANCE)
        for a, b in zip(actual_values, expected_values, strict=True)
    )


def check_against_reference(
    backend: Backend, device: torch.device, vocabulary: int = _CHECKED_VOCAB_SIZE
) -> None:
    """Raises unless `backend` agrees with the reference on requests that reach every kernel.

    The reference runs on the CPU.
    """
    variants = (
        SamplingParams(temperature=0, top_logprobs=3),
        SamplingParams(temperature=1.5, seed=1, logit_bias={0: 2}),
        SamplingParams(temperature=0.9, top_k=40, top_p=0.9, seed=2, repetition_penalty=1.2),
    )
    # Each request has two rows: its root's, and one guess's.
    logits = 3 * torch.randn(6, vocabulary, generator=torch.Generator().manual_seed(0))
    guess = int(logits[0].argmax())
    only_odd_ids = {-1: b"\xaa" * -(-vocabulary // 8)}
    requests = [
        AcceptRequest(params, [1, 2, 3], 2, [guess], [-1], only_odd_ids if params.top_k else {})
        for params in variants
    ]
    reference = ReferenceBackend()

    def ranked_ids(ranker: Backend, rows: torch.Tensor) -> list[list[int]]:
        ranked = ranker.rank(rows, requests, nodes=[[-1, 0]] * len(requests), count=3)
        return [[candidate.token_id for candidate in row] for row in ranked]

    ranks_alike = ranked_ids(backend, logits.to(device)) == ranked_ids(reference, logits)
    rounded = logits.bfloat16()
    outcomes = backend.accept(rounded.to(device), requests)
    if not (ranks_alike and agree(outcomes, reference.accept(rounded, requests))):
        raise RuntimeError("its results differ from the reference")


def load_native_backend(device: torch.device) -> Backend:
    """Returns the compiled backend for `device`, unchecked. Raises OSError if it is not built."""
    if device.type == "cpu":
        return CpuBackend()
    if not gpu.LIBRARY.exists():
        raise OSError("the extension is not built; run `draftwire build-extension`")
    if torch.version.hip:
        gpu.share_torch_runtime()
    return gpu.GpuBackend()


def backend_for(
    device: torch.device,
    vocabulary: int = _CHECKED_VOCAB_SIZE,
    load_native: NativeBackendLoader = load_native_backend,
) -> Backend:
    """Returns the native backend if it loads and passes its check, and otherwise the reference."""
    try:
        backend = load_native(device)
        check_against_reference(backend, device, max(vocabulary, _MIN_CHECKED_VOCAB_SIZE))
    except (AttributeError, OSError, RuntimeError, ValueError) as error:
        logger.warning(
            "No native acceptance on %s (%s). Using torch: the same tokens, chosen more slowly.",
            device,
            error,
        )
        return ReferenceBackend()
    return backend
