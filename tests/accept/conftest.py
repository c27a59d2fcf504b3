import ctypes
import subprocess
from pathlib import Path

import pytest

from draftwire_accept import cpu
from draftwire_accept.hip import HipBackend
from draftwire_accept.reference import ReferenceBackend
from tests.support.programs import require, require_program

ROOT = Path(__file__).parents[2]
HOST_RUNS = {
    "hip-64": (64, 0),
    "hip-64-reversed": (64, 1),
    "hip-32": (32, 0),
    "hip-32-reversed": (32, 1),
}


@pytest.fixture(scope="session")
def stand_in_library(tmp_path_factory):
    library, host = tmp_path_factory.mktemp("hip") / "libaccept_host.so", ROOT / "tests/hip_host"
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", "-ffp-contract=off", "-Wall", "-Werror"]
    includes = [f"-I{host}", f"-I{ROOT}/hip_ext/draftwire_accept/csrc"]
    subprocess.run(
        [require_program("g++"), *flags, *includes, host / "accept_host.cpp", "-o", library],
        check=True,
    )
    return library


@pytest.fixture
def cpu_backend():
    require(cpu.LIBRARY.exists(), "the CPU library was not built")
    return cpu.CpuBackend()


@pytest.fixture(params=["torch", "cpu", *HOST_RUNS])
def backend(request):
    """Every backend. The HIP kernel's own source runs on the CPU, under the stand-in runtime."""
    if request.param == "torch":
        return ReferenceBackend()
    if request.param == "cpu":
        return request.getfixturevalue("cpu_backend")
    library = request.getfixturevalue("stand_in_library")
    ctypes.CDLL(str(library)).stand_in_configure(*HOST_RUNS[request.param])
    return HipBackend(library)
