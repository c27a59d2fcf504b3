import os
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def require(condition, reason):
    """A user may lack an outside program. CI may not."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_program(name):
    """Looks first where .ci/tools installs."""
    folders = [*map(str, ROOT.glob("build/tools/*/bin")), os.environ["PATH"]]
    path = shutil.which(name, path=os.pathsep.join(folders))
    require(path, f"{name} is not installed")
    return path


def node_project(folder):
    """A copy of tests/deploy/node, with its packages."""
    modules = ROOT / "build/tools/node/node_modules"
    require(modules.is_dir(), "the packages of tests/deploy/node are not installed")
    shutil.copytree(ROOT / "tests/deploy/node", folder, dirs_exist_ok=True)
    (folder / "node_modules").symlink_to(modules)
    return folder


@contextmanager
def program(name, *arguments, **options):
    with subprocess.Popen([require_program(name), *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(name, *arguments, **options):
    command = [require_program(name), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wait_for(condition, seconds=60):
    """Returns its first true value. A server that is not up yet counts as false."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            if value := condition():
                return value
        time.sleep(0.1)
    return pytest.fail(f"not so after {seconds} s: {condition()}")
