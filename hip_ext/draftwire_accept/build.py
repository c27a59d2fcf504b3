"""Compiles the GPU extension. It uses only the standard library, since setup.py runs it too."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

PACKAGE = Path(__file__).parent
INSTINCT = ("gfx90a", "gfx942", "gfx950")
_TOOLKITS = {
    "hip": ("hipcc", "ROCM_PATH", "/opt/rocm"),
    "cuda": ("nvcc", "CUDA_HOME", "/usr/local/cuda"),
}


class BuildError(Exception):
    pass


def library_name(platform: str) -> str:
    return f"libaccept_{platform}.so"


def find_compiler(platform: str) -> str | None:
    program, variable, usual = _TOOLKITS[platform]
    return shutil.which(program) or shutil.which(f"{os.environ.get(variable, usual)}/bin/{program}")


def _flags(platform: str, architectures: Sequence[str]) -> list[str]:
    """No contraction: a token must not depend on where a compiler fuses a multiply and an add."""
    shared = ["-fPIC", "-fvisibility=hidden"]
    if platform == "hip":  # it binds to the runtime that torch has loaded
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
    """`platform` is "hip" or "cuda". A running service keeps the library that it has loaded."""
    if not compiler and not (compiler := [*filter(None, [find_compiler(platform)])]):
        program, variable, _ = _TOOLKITS[platform]
        raise BuildError(f"{program} was not found on the path or under {variable}")
    library = folder / library_name(platform)
    draft = library.with_suffix(f".{os.getpid()}.so")
    command = [*compiler, "-std=c++17", "-O3", "-shared", *_flags(platform, architectures)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([*command, PACKAGE / "csrc/accept.hip", "-o", draft], check=True)
        return draft.replace(library)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"{library} was not built: {error}") from error


if __name__ == "__main__":  # PLATFORM FOLDER ARCHITECTURES COMPILER...
    build(sys.argv[1], Path(sys.argv[2]), sys.argv[3].split(","), sys.argv[4:])
