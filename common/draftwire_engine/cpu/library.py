"""Loads the build of the kernels that suits this processor. The structures mirror those in csrc/."""

from __future__ import annotations

import ctypes
import logging
import os
from ctypes import POINTER, c_float, c_int, c_int32, c_int64, c_void_p
from pathlib import Path

import torch  # noqa: F401  loads its OpenMP runtime first, so that the kernels share it

from draftwire_engine.errors import StartupError

logger = logging.getLogger(__name__)

# The builds of the kernels, indexed by what dw_host_level() returns.
VARIANTS = ("baseline", "avx2", "avx512")
# The environment variable that forces one of the builds, or "torch" for none.
OVERRIDE = "DRAFTWIRE_CPU_KERNELS"


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class MatrixLayout(ctypes.Structure):
    _fields_ = _fields(c_void_p, "panels scales bias") + _fields(
        c_int32, "format inputs outputs gated"
    )


class BatchLayout(ctypes.Structure):
    _fields_ = _fields(c_void_p, "sequences blocks parents positions") + _fields(
        c_int32, "sequence_count rows"
    )


class Strided(ctypes.Structure):
    _fields_ = _fields(c_void_p, "data") + _fields(c_int64, "row_stride head_stride")


class AttentionLayout(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "keys values"),
        *_fields(c_int32, "heads kv_heads head_dim sliding_window"),
        *_fields(c_float, "scale softcap"),
    )


class AttentionVariantLayout(ctypes.Structure):
    _fields_ = _fields(c_void_p, "sinks") + _fields(
        c_int32, "value_dim chunk_size latent read_only"
    )


class LayerLayout(ctypes.Structure):
    _fields_ = (
        *_fields(MatrixLayout, "qkv attention_out gate_up down"),
        ("attention", AttentionLayout),
        *_fields(c_void_p, "attention_norm mlp_norm query_norm key_norm"),
    )


class DecoderLayout(ctypes.Structure):
    _fields_ = (
        ("layers", POINTER(LayerLayout)),
        *_fields(c_void_p, "final_norm rope_frequencies"),
        ("head", MatrixLayout),
        *_fields(c_int32, "layer_count width"),
        *_fields(c_float, "epsilon rope_scale"),
    )


class DeltaNetLayout(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "states inputs record_keys record_updates record_log_decays"),
        *_fields(c_void_p, "qkv conv_weight log_decays rates rows sequences lists"),
        *_fields(c_int32, "row_count sequence_count sequence_fields first_record_line line_count"),
        *_fields(c_int32, "key_heads value_heads key_dim value_dim conv_width"),
        ("epsilon", c_float),
    )


def _open(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(__file__).with_name(f"libkernels_{name}.so")))


class Kernels:
    """The C functions of one build of the kernels. The last argument of each is a thread count."""

    def __init__(self, name: str) -> None:
        library = _open(name)
        self.name = name
        # The number of floats in a SIMD vector.
        self.lanes: int = library.dw_lanes()
        # What must be added to int8 weights, where the dot product takes them as unsigned.
        self.int8_offset: int = library.dw_int8_offset()
        self.multiply = library.dw_multiply
        self.attend = library.dw_attend_variant
        self.rms_norm = library.dw_rms_norm
        self.decode = library.dw_decode
        self.delta_net = library.dw_delta_net
        pointer = c_void_p
        batch = POINTER(BatchLayout)
        self.multiply.argtypes = (POINTER(MatrixLayout), pointer, c_int, pointer, c_int)
        self.attend.argtypes = (
            POINTER(AttentionLayout),
            POINTER(AttentionVariantLayout),
            batch,
            Strided,
            Strided,
            Strided,
            pointer,
            c_int,
        )
        self.rms_norm.argtypes = (pointer, pointer, c_int, c_int, c_float, pointer, c_int)
        self.delta_net.argtypes = (POINTER(DeltaNetLayout), pointer, c_int)
        self.decode.argtypes = (
            POINTER(DecoderLayout),
            batch,
            pointer,
            pointer,
            c_int,
            pointer,
            c_int,
        )


def host_variants() -> tuple[str, ...]:
    """Returns the builds that this processor runs, the fastest last. Raises OSError if unbuilt."""
    return VARIANTS[: _open("baseline").dw_host_level() + 1]


def load_kernels() -> Kernels | None:
    """Returns the fastest build that this processor runs, or None if the model must run on torch."""
    wanted = os.environ.get(OVERRIDE)
    if wanted == "torch":
        return None
    try:
        usable = host_variants()
        if wanted and wanted not in usable:
            raise StartupError(
                f"{OVERRIDE}={wanted}: this processor takes {', '.join(usable)} or torch"
            )
        return Kernels(wanted or usable[-1])
    except OSError as error:
        logger.warning(
            "The CPU kernels are missing (%s). On torch the tokens are the same, but 16-bit weights "
            "take twice the memory, decoding is slower, and speculation gains little or nothing. "
            "Install a C++17 compiler with OpenMP, then reinstall Draftwire.",
            error,
        )
        return None
