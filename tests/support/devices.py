"""Runs the GPU path in tests: on a real device, or on the CPU with Triton's interpreter and stand-ins."""

import subprocess
import threading
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from draftwire_accept import build, gpu
from draftwire_engine import devices
from tests.support.programs import ROOT, require_program

aten = torch.ops.aten
_WAITS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal)


def real_gpu():
    """Returns the first GPU, or skips the test. It builds the extension if that is missing."""
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    device = torch.device("cuda", 0)
    if not gpu.LIBRARY.exists():
        build.build(gpu.PLATFORM, architectures=[devices.architecture(device)])
    if torch.version.hip:
        gpu.share_torch_runtime()
    return device


def build_stand_in(library, *flags):
    host = ROOT / "tests/hip_host"
    command = [require_program("g++"), "-std=c++17", "-O2", "-shared", "-fPIC", "-ffp-contract=off"]
    command += ["-Wall", "-Werror", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", *flags]
    includes = [f"-I{host}", f"-I{ROOT}/hip_ext/draftwire_accept/csrc"]
    subprocess.run([*command, *includes, host / "accept_host.cpp", "-o", library], check=True)
    return library


@contextmanager
def launches_through(launch):
    """`launch` gets each Triton launch as a function. The interpreter's own use of torch is hidden."""
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def hidden(*arguments, **options):
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            run(*arguments, **options)

    def intercepted(*arguments, **options):
        launch(partial(hidden, *arguments, **options))

    with mock.patch.object(InterpretedFunction, "run", intercepted):
        yield


def take_turns(*runners):
    """Makes runners share a lock, as the interpreter and the stand-in serve one thread at a time."""
    lock = threading.Lock()

    def locked(function, *arguments):
        with lock:
            return function(*arguments)

    for runner in runners:
        for owner, name in ((runner, "step"), (runner.backend, "_select")):
            setattr(owner, name, partial(locked, getattr(owner, name)))


class Tape(TorchDispatchMode):
    """Does on a CPU what a graph does: it repeats the same operations on the same memory, and runs
    none of the Python that chose them.
    """

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket in (*_WAITS, aten.lift_fresh):
            raise RuntimeError(f"{operation} involves the host, so a graph cannot hold it")
        run = partial(operation, *args, **kwargs or {})
        outputs = run()

        def again():
            for old, new in zip(tree_leaves(outputs), tree_leaves(run()), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.steps.append(again)
        return outputs

    @classmethod
    def record(cls, run):
        tape = cls()
        with launches_through(tape.steps.append), tape:
            output = run()

        def replay():
            for step in tape.steps:
                step()
            return output

        return replay


class _Reads(TorchFunctionMode):
    _NAMES = ("cpu", "item", "tolist", "nonzero", "__bool__", "__float__", "__index__", "__int__")

    def __init__(self, reads):
        super().__init__()
        self._reads = reads

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in self._NAMES:
            self._reads.append(function.__name__)
        return function(*args, **kwargs or {})


@contextmanager
def reads_back():
    """Lists what would wait for a GPU. On a real one, torch also reports each actual wait."""
    reads = []
    if not torch.cuda.is_available():
        with launches_through(lambda launch: launch()), _Reads(reads):
            yield reads
        return
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as caught:
            yield reads
    finally:
        torch.cuda.set_sync_debug_mode("default")
    reads += [
        str(warning.message)
        for warning in caught
        if "called a synchronizing" in str(warning.message)
    ]
