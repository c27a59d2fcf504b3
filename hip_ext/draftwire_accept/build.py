"""Compiles the GPU extension. It uses only the standard library, since setup.py runs it too."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

PACKAGE = Path(__file__).parent
# The architectures that are built by default: MI200, MI300 and MI350.
INSTINCT = ("gfx90a", "gfx942", "gfx950")
# For each platform: its compiler, the variable that names its toolkit, and the toolkit's usual path.
_TOOLKITS = {
    "hip": ("hipcc", "ROCM_PATH", "/opt/rocm"),
    "cuda": ("nvcc", "CUDA_HOME", "/usr/local/cuda"),
}


class BuildError(Exception):
    """The extension was not built. The message says why."""


def library_name(platform: str) -> str:
    return f"libaccept_{platform}.so"


def find_compiler(platform: str) -> str | None:
    """Returns the path of hipcc or nvcc, from PATH or else from its toolkit."""
    program, variable, usual = _TOOLKITS[platform]
    return shutil.which(program) or shutil.which(f"{os.environ.get(variable, usual)}/bin/{program}")


def _flags(platform: str, architectures: Sequence[str]) -> list[str]:
    """Returns the compiler's flags.

    Contraction is off, because a token must not depend on where a multiply and an add are fused.
    """
    shared = ["-fPIC", "-fvisibility=hidden"]
    if platform == "hip":
        # With -no-hip-rt, the library binds to the runtime that torch has loaded.
        targets = [f"--offload-arch={name}" for name in architectures or INSTINCT]
        return ["-x", "hip", *shared, "-ffp-contract=off", "-no-hip-rt", *targets]
    targets = [
        f"-gencode=arch={name.replace('sm', 'compute')},code={name}" for name in architectures
    ]
    return [
        "-x",
        "cu",
        f"-Xcompiler={','.join(shared)}",
        "--fmad=false",
        *(targets or ["-arch=native"]),
    ]


def build(
    platform: str,
    folder: Path = PACKAGE,
    architectures: Sequence[str] = (),
    compiler: Sequence[str] = (),
) -> Path:
    """Compiles the extension for "hip" or "cuda", and returns the library's path.

    The new file replaces the old one atomically, so a running service keeps the one it has loaded.
    """
    if not compiler:
        found = find_compiler(platform)
        if found is None:
            program, variable, _ = _TOOLKITS[platform]
            raise BuildError(f"{program} was not found on the path or under {variable}")
        compiler = [found]
    library = folder / library_name(platform)
    unfinished = library.with_suffix(f".{os.getpid()}.so")
    command = [*compiler, "-std=c++17", "-O3", "-shared", *_flags(platform, architectures)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([*command, PACKAGE / "csrc/accept.hip", "-o", unfinished], check=True)
        return unfinished.replace(library)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"{library} was not built: {error}") from error


if __name__ == "__main__":
    # The arguments are PLATFORM FOLDER ARCHITECTURES [COMPILER...].
    build(sys.argv[1], Path(sys.argv[2]), sys.argv[3].split(","), sys.argv[4:])
