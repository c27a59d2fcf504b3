"""Builds a wheel from the source distribution, and runs it from outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support.programs import require_program

ROOT = Path(__file__).parents[2]


def run_demo_from_a_wheel(folder, target, draft, **environment):
    source, site = folder / "source", folder / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "tests")
    )
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source]
    subprocess.run(build, env=os.environ | environment, check=True, capture_output=True)
    shutil.rmtree(source)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(site)
    assert not {"common", "cli", "hip_ext"} & set(os.listdir(site))
    path = os.pathsep.join(
        [str(site), sysconfig.get_path("purelib")]
    )  # the wheel shadows the checkout
    demo = [
        sys.executable,
        "-m",
        "draftwire_cli",
        "demo",
        "--target-model",
        target,
        "--draft-model",
        draft,
    ]
    return subprocess.check_output(
        demo, cwd=folder, env=os.environ | {"PYTHONPATH": path}, text=True
    )


@pytest.mark.timeout(600)
def test_a_wheel_runs_on_the_tuned_path(tmp_path, target, good_draft):
    require_program("g++")
    output = run_demo_from_a_wheel(tmp_path, target, good_draft)
    assert "fused, acceptance: cpu" in output
    assert "The two texts are the same." in output


def test_with_no_compiler_it_runs_on_torch_and_says_what_is_lost(tmp_path, target, good_draft):
    output = run_demo_from_a_wheel(tmp_path, target, good_draft, CC="/absent", CXX="/absent")
    assert "kernels: torch, acceptance: torch" in output
    assert "speculation gains little or nothing" in output
    assert "The two texts are the same." in output
