"""The Arm build, from an x86 host. On Arm itself, the other tests run it as the baseline build."""

import platform
import subprocess
from pathlib import Path

import pytest

from tests.support.programs import require_program

KERNELS = Path(__file__).parents[2] / "common/draftwire_engine/cpu/csrc"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="this host needs no emulator")
def test_the_kernels_compile_for_arm_and_their_neon_operations_are_right(tmp_path):
    compiler = [
        require_program("aarch64-linux-gnu-g++"),
        "-std=c++17",
        "-O2",
        "-ffp-contract=off",
        f"-I{KERNELS}",
    ]
    library = ["-Wall", "-Werror", "-fopenmp", "-shared", "-fPIC", *KERNELS.glob("*.cpp")]
    subprocess.run([*compiler, *library, "-o", tmp_path / "kernels.so"], check=True)
    check = tmp_path / "check"
    subprocess.run(
        [*compiler, "-static", Path(__file__).with_name("simd_check.cpp"), "-o", check], check=True
    )
    result = subprocess.run(
        [require_program("qemu-aarch64"), check], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, "")
