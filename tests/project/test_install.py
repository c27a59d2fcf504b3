"""Installs the project as users do, and runs it from outside the checkout."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.programs import ROOT, output_of, require_program
from tests.support.tiny import PROMPT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

NO_COMPILER = {"CC": "/absent", "CXX": "/absent"}
CALL_WITH_THE_CLIENT = """
import json, sys
from draftwire import Client

with Client(sys.argv[1]) as client:
    reply = client.generate(json.loads(sys.argv[2]), max_tokens=8, temperature=0, ignore_eos=True)
print(reply.token_ids)
"""


class Environment:
    """A new virtual environment that cannot see the checkout."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder, symlinks=True)
        (self.site_packages,) = folder.glob("lib/python*/site-packages")

    def borrow_dependencies(self):
        """Uses the tests' own torch and so on. Their editable install of the checkout stays hidden."""
        (self.site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def run(self, program, *arguments, **variables):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [self.folder / "bin" / program, *arguments]
        result = subprocess.run(
            command, cwd=self.folder, env=environment | variables, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def pip_install(self, *arguments, **variables):
        self.run("python", "-m", "pip", "install", *arguments, **variables)

    def install_product(self, source, **variables):
        self.borrow_dependencies()
        options = ["--no-deps", "--no-build-isolation", "--ignore-installed", "--no-cache-dir"]
        self.pip_install(*options, source, **variables)

    def demo(self, target, draft):
        return self.run("draftwire", "demo", "--target-model", target, "--draft-model", draft)


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "venv")


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree, with nothing built in it."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "build", "*.so", "*.egg-info", "tests")
    return shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)


@pytest.fixture
def git_url(source):
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    output_of("git", "init", cwd=source)
    output_of("git", "add", ".", cwd=source)
    output_of("git", *settings, "commit", "--no-gpg-sign", "--message=Copy", cwd=source)
    return f"git+{source.as_uri()}"


def build_wheel(source, **variables):
    """Builds the source distribution and a wheel from that, then removes `source`."""
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", source.parent, source]
    subprocess.run(command, env=os.environ | variables, check=True, capture_output=True)
    shutil.rmtree(source)
    return next(source.parent.glob("*.whl"))


def modules_under(*folders):
    return {
        path.relative_to(folder) for folder in folders for path in folder.glob("draftwire*/**/*.py")
    }


def test_a_wheel_has_every_module_and_runs_on_the_fast_path(
    environment, source, target, good_draft
):
    require_program("g++")
    expected = modules_under(*filter(Path.is_dir, source.iterdir()))
    environment.install_product(build_wheel(source))
    assert modules_under(environment.site_packages) == expected
    assert not {"common", "cli", "hip_ext"} & set(os.listdir(environment.site_packages))
    output = environment.demo(target, good_draft)
    assert "fused, acceptance: cpu" in output
    assert "The two texts are the same." in output


def test_from_git_with_no_compiler_it_runs_on_torch_and_says_what_is_lost(
    environment, git_url, target, good_draft
):
    environment.install_product(git_url, **NO_COMPILER)
    output = environment.demo(target, good_draft)
    assert "kernels: torch, acceptance: torch" in output
    assert "speculation gains little or nothing" in output
    assert "The two texts are the same." in output


async def test_the_client_alone_is_small_and_calls_a_pair(environment, git_url, pair, oracle):
    environment.run("python", "-m", "ensurepip")
    environment.pip_install(
        "--constraint", ROOT / "constraints.txt", f"{git_url}#subdirectory=common"
    )
    installed = {path.name for path in environment.site_packages.glob("draftwire*")}
    assert {name for name in installed if not name.endswith(".dist-info")} == {"draftwire"}
    size = sum(path.lstat().st_size for path in environment.folder.rglob("*"))
    print(f"The client's environment takes {size / 1e6:.1f} MB, pip included.")
    assert size < 100e6

    arguments = ["-c", CALL_WITH_THE_CLIENT, pair.draft.address, json.dumps(PROMPT)]
    output = await asyncio.to_thread(environment.run, "python", *arguments)
    assert json.loads(output) == oracle.generate(PROMPT, 8, temperature=0, ignore_eos=True)
