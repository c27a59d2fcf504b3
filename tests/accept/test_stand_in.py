"""What the stand-in runtime can show about the kernels, beyond their results."""

import ctypes
import os
import subprocess
import sys

import pytest
import torch

from draftwire_accept import AcceptRequest, SamplingParams
from draftwire_accept.gpu import GpuBackend
from tests.support.devices import build_stand_in
from tests.support.programs import ROOT, output_of


def test_one_requests_window_has_a_block_for_each_of_304_compute_units(stand_in_library):
    request = AcceptRequest(SamplingParams(temperature=0), [0], 1, [1] * 4, range(-1, 3))
    largest_grid = ctypes.c_uint.in_dll(ctypes.CDLL(str(stand_in_library)), "stand_in_largest_grid")
    largest_grid.value = 0
    GpuBackend(stand_in_library).accept(torch.zeros(5, 128_256), [request])
    assert largest_grid.value >= 304


def test_a_failed_launch_leaves_no_error_for_torch_to_find(stand_in_library):
    library = ctypes.CDLL(str(stand_in_library))
    launch_error = ctypes.c_int.in_dll(library, "stand_in_launch_error")
    request = AcceptRequest(SamplingParams(temperature=0), [0], 1)
    launch_error.value = 719
    try:
        with pytest.raises(RuntimeError, match="error 719"):
            GpuBackend(stand_in_library).accept(torch.zeros(1, 64), [request])
    finally:
        launch_error.value = 0
    assert ctypes.c_int.in_dll(library, "stand_in_last_error").value == 0


def test_the_kernels_are_clean_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    sanitisers = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
    library = build_stand_in(tmp_path / "sanitised.so", "-O1", *sanitisers)
    runtimes = (
        output_of("g++", f"-print-file-name={name}.so") for name in ("libasan", "libstdc++")
    )
    environment = os.environ | {
        "SANITISED_STAND_IN": str(library),
        "LD_PRELOAD": " ".join(map(str.strip, runtimes)),
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    command = [sys.executable, "-m", "tests.accept.sanitised"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "equal\n"), result.stderr
