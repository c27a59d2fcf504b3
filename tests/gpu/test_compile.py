"""Every Triton kernel compiles for each architecture, within its shared memory and with no spills."""

import importlib.util
import os
import re
import subprocess
import sys

import pytest

from tests.support.programs import ROOT, require


@pytest.fixture
def compile_ahead(tmp_path):
    require(importlib.util.find_spec("triton"), "Triton is not installed")
    environment = {"TRITON_CACHE_DIR": str(tmp_path), **os.environ, "TRITON_INTERPRET": "0"}

    def run(*arguments):
        command = [sys.executable, "-m", "tests.gpu.compile_ahead", *arguments]
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def test_triton_is_the_version_that_torch_for_rocm_brings():
    require(importlib.util.find_spec("triton"), "Triton is not installed")
    import triton

    (pinned,) = re.findall(r"^TRITON := (\S+)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    require(triton.__version__ == pinned, f"Triton is {triton.__version__}, and not {pinned}")


def test_every_kernel_has_a_case_and_two_compile_for_mi300(compile_ahead):
    output = compile_ahead("gfx942", "--shape=8B", r"--kernels=\.(store|combine)$", "--coverage")
    assert re.search(r"store\(.*real sizes.*\n.*store\(.*under 2 GiB", output)


@pytest.mark.slow
def test_a_kernel_with_no_case_is_named(compile_ahead):
    with pytest.raises(
        AssertionError, match=r"no case launches draftwire_engine.gpu.kernels.attend"
    ):
        compile_ahead("gfx942", "--file=delta_net", "--kernels=^$", "--coverage")


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("architecture", ["gfx90a", "gfx942", "gfx950", "sm_90"])
def test_every_kernel_compiles_in_every_shape_with_no_spills(compile_ahead, architecture):
    assert f"{architecture} attend(" in compile_ahead(architecture)
