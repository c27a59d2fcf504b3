"""Each test here runs on the CPU under the stand-ins, and with `-m gpu` on a real device."""

import importlib.util

import pytest
import torch

from draftwire_accept import backends
from draftwire_accept.gpu import GpuBackend
from draftwire_engine.gpu import fast_paths
from draftwire_speculation.proposers.draft_model import DraftModel
from draftwire_verifier.core import cost_model
from tests.support.devices import Tape, real_gpu
from tests.support.programs import require


@pytest.fixture(params=["interpreted", pytest.param("real", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "real":
        return real_gpu()
    if torch.cuda.is_available():
        pytest.skip("Triton compiles for the GPU in this process")
    require(importlib.util.find_spec("triton"), "Triton is not installed")
    from draftwire_engine.gpu import forward

    library = request.getfixturevalue("stand_in_library")
    monkeypatch.setattr(backends, "_native_backend", lambda device: GpuBackend(library, "hip"))
    monkeypatch.setattr(fast_paths, "serves", lambda device: True)
    monkeypatch.setattr(forward, "GraphRecorder", lambda: Tape.record)
    monkeypatch.setattr(forward, "BUCKETS", (2, 8, 12))
    monkeypatch.setattr(
        cost_model, "measure", lambda *_: cost_model.PassCosts({1: 0.01, 64: 0.02})
    )  # slow here
    monkeypatch.setattr(DraftModel, "_time", lambda self, rows: 1e-4 * rows)
    return torch.device("cpu")
