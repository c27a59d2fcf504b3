"""Compiles the loops over nodes with Numba.

A draft step on a GPU takes about a millisecond, and growing its trees with NumPy calls would take as
long again. So those loops are written as plain Python over arrays, and compiled.

Numba keeps compiled code on disk until the file that defines it changes. A compiled function must
therefore call only compiled functions from its own file, and use constants only from there.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numba
import numpy as np
from numpy.typing import NDArray

from draftwire_speculation.nodes import NODE

Function = TypeVar("Function", bound=Callable[..., Any])

IntTable = NDArray[np.integer[Any]]
FloatTable = NDArray[np.floating[Any]]
TokenTable = NDArray[np.int32]
Positions = NDArray[np.int32]

_TYPES = {
    "int": numba.int64,
    "float": numba.float64,
    "Ints": numba.int64[:],
    "Floats": numba.float64[:],
    "Bools": numba.boolean[:],
    "Positions": numba.int32[:],
    "IntTable": numba.int64[:, :],
    "FloatTable": numba.float64[:, :],
    "TokenTable": numba.int32[:, :],
    "Nodes": numba.from_dtype(NODE)[:],
}
_uncompiled: list[Any] = []


def inner(function: Function) -> Function:
    """Marks a function that only kernels call."""
    compiled: Function = numba.njit(function)
    return compiled


def kernel(function: Function) -> Function:
    """Marks a function that Python calls. Its parameters' annotations are its signature."""
    compiled: Any = numba.njit(function)
    # With no folder that it can write to, it is compiled at each start.
    with suppress(RuntimeError):
        compiled.enable_caching()
    _uncompiled.append(compiled)
    return compiled  # type: ignore[no-any-return]


def compile_kernels() -> None:
    """Compiles the kernels of all imported modules, or loads them from disk, so that no request waits."""
    while _uncompiled:
        compiled = _uncompiled[-1]
        parameters = inspect.signature(compiled.py_func).parameters.values()
        compiled.compile(tuple(_TYPES[parameter.annotation] for parameter in parameters))
        compiled.disable_compile()
        _uncompiled.pop()
