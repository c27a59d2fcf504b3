"""Each test here runs on the CPU under the stand-ins, and with `-m gpu` on a real device."""

import importlib.util

import pytest
import torch

from draftwire_accept.gpu import GpuBackend
from draftwire_engine.gpu.runtime import GpuRuntime
from draftwire_engine.loading import loader
from draftwire_engine.runner import Runner
from tests.support.devices import Tape, real_gpu
from tests.support.interpreter import mend_interpreter
from tests.support.programs import require


@pytest.fixture(params=["interpreted", pytest.param("real", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "real":
        return real_gpu()
    if torch.cuda.is_available():
        pytest.skip("Triton compiles for the GPU in this process")
    require(importlib.util.find_spec("triton"), "Triton is not installed")
    mend_interpreter()
    library = request.getfixturevalue("stand_in_library")
    stand_in = GpuRuntime(
        make_recorder=lambda: Tape.record,
        graph_sizes=(2, 8, 12),
        load_acceptance=lambda device: GpuBackend(library, "hip"),
    )
    # The services load their models themselves, so the stand-in becomes the loader's default.
    monkeypatch.setattr(loader, "runtime_for", lambda device: stand_in)
    # The interpreter is too slow for the passes that the services time at start-up.
    monkeypatch.setattr(
        Runner, "time_pass", lambda self, segments: 0.01 + 1e-4 * len(segments[0].token_ids)
    )
    return torch.device("cpu")
