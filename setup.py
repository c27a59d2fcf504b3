"""Builds the native libraries. They have a C interface, so they need neither Python nor torch."""

import logging
import os
import platform
import runpy
import shutil
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

ACCEPT = "hip_ext/draftwire_accept/csrc"
GPU = runpy.run_path("hip_ext/draftwire_accept/build.py")
KERNELS = "common/draftwire_engine/cpu/csrc"
# No contraction: results must not depend on where the compiler chooses to fuse a multiply and add.
FLAGS = ["-std=c++17", "-O3", "-g0", "-fopenmp", "-fvisibility=hidden", "-ffp-contract=off"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]


def library(name: str, folder: str, flags: list[str], pattern: str = "*.cpp") -> Extension:
    return Extension(
        name,
        sources=sorted(glob(f"{folder}/{pattern}")),
        depends=sorted(glob(f"{folder}/*.h")),
        extra_compile_args=[*FLAGS, *flags],
        extra_link_args=["-fopenmp"],
        language="c++",
        optional=True,
    )


def libraries() -> list[Extension]:
    variants: dict[str, list[str]] = {"baseline": []}
    if platform.machine() == "x86_64":
        variants |= {"avx2": AVX2, "avx512": AVX512}
    found = [library("draftwire_accept.libaccept_cpu", ACCEPT, [])]
    for name, flags in variants.items():
        found.append(library(f"draftwire_engine.cpu.libkernels_{name}", KERNELS, flags))
    # A CUDA toolkit is often there with no GPU, and nvcc would not know what to build for.
    for gpu in ("hip", "cuda") if shutil.which("nvidia-smi") else ("hip",):
        if GPU["find_compiler"](gpu):
            found.append(library(f"draftwire_accept.libaccept_{gpu}", ACCEPT, [], "*.hip"))
    return found


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        try:
            if ext.sources[0].endswith(".hip"):
                GPU["build"](
                    ext.name.rpartition("_")[2], Path(self.get_ext_fullpath(ext.name)).parent
                )
            else:
                self.force = True  # the variants share object files' names
                super().build_extension(ext)
        except (BaseError, CCompilerError, OSError, GPU["BuildError"]) as error:
            logging.warning(
                "%s was not built (%s). Draftwire will use torch in its place: the same tokens, "
                "more slowly.",
                ext.name,
                error,
            )


setup(ext_modules=libraries(), cmdclass={"build_ext": BuildLibraries})
