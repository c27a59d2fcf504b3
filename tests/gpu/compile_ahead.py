"""Compiles the Triton kernels with no GPU, exactly as a launch on one would.

The launches in `compile_cases` go through Triton's own JIT, under a driver that only names a target.
So the types, the alignments and the options are those of the package's launch code. Run it as
`python -m tests.gpu.compile_ahead --help`, in a process that does not interpret kernels.
"""

import argparse
import importlib
import pkgutil
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.amd.compiler import HIPBackend
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tests.gpu import compile_cases
from tests.gpu.compile_cases import SHAPES, Case
from tests.support.programs import ROOT

# Each target, with the shared memory that a program may use on it.
TARGETS = {
    "gfx90a": (GPUTarget("hip", "gfx90a", 64), 64 << 10),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 << 10),
    "gfx950": (GPUTarget("hip", "gfx950", 64), 160 << 10),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 << 10),
}
CASE_FILES = [module.name for module in pkgutil.iter_modules(compile_cases.__path__)]
PACKAGE_FOLDERS = ("cli", "common", "draft_service", "hip_ext", "verifier_service")
jit_run = JITFunction.run


def name_of(function):
    return f"{function.fn.__module__}.{function.fn.__name__}"


def run_cases(architecture, shapes, files, on_launch):
    """Calls `on_launch(kernel, compile)` for each launch. `compile()` returns the compiled kernel."""
    target, _ = TARGETS[architecture]
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: None,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)

    def run(kernel, *arguments, warmup, **options):
        on_launch(kernel, lambda: jit_run(kernel, *arguments, warmup=True, **options))

    with (
        mock.patch.object(JITFunction, "run", run),
        mock.patch.object(torch.version, "hip", "7.2" if target.backend == "hip" else None),
    ):
        for file in files:
            for shape in shapes:
                module = importlib.import_module(f"{compile_cases.__name__}.{file}")
                module.launch(Case(shape, architecture))


def registers_and_spills(compiled):
    """Returns a thread's vector registers, and how much it keeps in memory for want of more."""
    if "amdgcn" in compiled.asm:
        fields = dict(re.findall(r"\.(\w+): +(\d+)", compiled.asm["amdgcn"]))
        spills = int(fields["vgpr_spill_count"]) + int(fields["private_segment_fixed_size"])
        return int(fields["vgpr_count"]), spills
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        fields = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return int(fields["REG"]), int(fields["STACK"]) + int(fields["LOCAL"])


def compile_all(architecture, shapes, files, kernel_pattern):
    """Compiles each distinct launch once, prints what it uses, and returns those over the limits."""
    _, max_shared = TARGETS[architecture]
    seen = set()
    problems = []

    def on_launch(kernel, compile):
        if not re.search(kernel_pattern, name_of(kernel)):
            return
        # On AMD a pointer into less than 2 GiB is marked, and gets other instructions. A large cache
        # or weight has no mark, but the same launch in a start-up check has.
        variants = {"real sizes": compile()}
        with mock.patch.object(HIPBackend, "is_within_2gb", return_value=True):
            variants["under 2 GiB"] = compile()
        for variant, compiled in variants.items():
            if compiled.hash in seen:
                continue
            seen.add(compiled.hash)
            registers, spills = registers_and_spills(compiled)
            shared = compiled.metadata.shared
            constants = ",".join(map(str, compiled.src.constants.values()))
            line = (
                f"{architecture} {kernel.fn.__name__}({constants}), {variant}: "
                f"{registers} registers, {shared} bytes shared, {spills} spilled"
            )
            print(line, flush=True)
            if spills or shared > max_shared:
                problems.append(f"over the limits: {line}")

    run_cases(architecture, shapes, files, on_launch)
    return problems


def jit_functions_of_the_packages():
    for folder in PACKAGE_FOLDERS:
        for path in (ROOT / folder).glob("draftwire*/**/*.py"):
            if re.search(r"^\s*(import|from) triton\b", path.read_text(), re.MULTILINE):
                parts = path.relative_to(ROOT / folder).with_suffix("").parts
                for value in vars(importlib.import_module(".".join(parts))).values():
                    if isinstance(value, triton.KernelInterface):
                        yield value if isinstance(value, JITFunction) else value.fn


def uncovered(architecture, files):
    """Returns the packages' JIT functions that no case launches, and no launched kernel calls."""
    functions = set(jit_functions_of_the_packages())
    reached = []
    run_cases(architecture, SHAPES, files, lambda kernel, compile: reached.append(kernel))
    while reached:
        caller = reached.pop()
        functions.discard(caller)
        reached += [
            function
            for function in functions
            if function.fn.__name__ in caller.fn.__code__.co_names
            and function.fn.__module__ in modules_visible_from(caller)
        ]
    return [f"no case launches {name}" for name in sorted(map(name_of, functions))]


def modules_visible_from(function):
    values = function.fn.__globals__.values()
    imported = {value.fn.__module__ for value in values if isinstance(value, JITFunction)}
    return imported | {value.__name__ for value in values if isinstance(value, type(sys))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", choices=TARGETS)
    parser.add_argument("--shape", choices=[shape.name for shape in SHAPES])
    parser.add_argument("--file", choices=CASE_FILES, help="only this module of compile_cases")
    parser.add_argument("--kernels", default="", help="only those whose name matches this pattern")
    parser.add_argument("--coverage", action="store_true", help="fail if a kernel has no case")
    arguments = parser.parse_args()
    shapes = [shape for shape in SHAPES if arguments.shape in (None, shape.name)]
    files = [arguments.file] if arguments.file else CASE_FILES
    problems = compile_all(arguments.architecture, shapes, files, arguments.kernels)
    if arguments.coverage:
        problems += uncovered(arguments.architecture, files)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    with torch.no_grad():
        main()
