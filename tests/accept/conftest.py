import ctypes

import pytest

from draftwire_accept import cpu
from draftwire_accept.gpu import GpuBackend
from draftwire_accept.reference import ReferenceBackend
from tests.support.devices import real_gpu
from tests.support.programs import require

HOST_RUNS = {
    "hip-64": (64, 0),
    "hip-64-reversed": (64, 1),
    "hip-32": (32, 0),
    "hip-32-reversed": (32, 1),
}
NATIVE = ["cpu", *HOST_RUNS, pytest.param("device", marks=pytest.mark.gpu)]


class OnDevice(GpuBackend):
    def __init__(self):
        self._device = real_gpu()
        super().__init__()

    def _moved(self, logits):
        """With its strides, since they decide which loads the kernels use."""
        whole = logits.new_empty(0).set_(logits.untyped_storage()).to(self._device)
        return whole.as_strided(logits.shape, logits.stride(), logits.storage_offset())

    def accept_batch(self, logits, *arguments):
        return super().accept_batch(self._moved(logits), *arguments)

    def rank_batch(self, logits, *arguments):
        return super().rank_batch(self._moved(logits), *arguments)


@pytest.fixture
def cpu_backend():
    require(cpu.LIBRARY.exists(), "the CPU library was not built")
    return cpu.CpuBackend()


@pytest.fixture(params=["torch", *NATIVE])
def backend(request):
    """Every backend. The HIP kernels' own source runs on the CPU, under the stand-in runtime."""
    if request.param == "torch":
        return ReferenceBackend()
    if request.param == "cpu":
        return request.getfixturevalue("cpu_backend")
    if request.param == "device":
        return OnDevice()
    library = request.getfixturevalue("stand_in_library")
    ctypes.CDLL(str(library)).stand_in_configure(*HOST_RUNS[request.param])
    return GpuBackend(library, "hip")
