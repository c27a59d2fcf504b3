"""Compiles the Triton kernels with no GPU. A process of its own, since the tests' interprets them."""

import re

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from draftwire_engine.attention.interface import LayerOptions
from draftwire_engine.cache.spec import PagedKVSpec
from draftwire_engine.gpu import kernels
from draftwire_engine.gpu.attention import LAUNCH_OPTIONS, Tiling

MI300 = GPUTarget("hip", "gfx942", 64)
H100 = GPUTarget("cuda", 90, 32)
LLAMA_70B = PagedKVSpec(64, 8, 128, 128, torch.bfloat16), LayerOptions(1, 0, 0.0)
GEMMA_2 = PagedKVSpec(16, 8, 256, 256, torch.float16), LayerOptions(1, 4096, 50.0)
GPT_2 = PagedKVSpec(12, 12, 64, 64, torch.float32), LayerOptions(1, 0, 0.0)
TYPES = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32"}


def type_of(name, dtype):
    if re.fullmatch("query|key|value|output|.*_cache", name):
        return TYPES[dtype]
    if re.fullmatch("splits|.*_stride", name):
        return "i32"
    if name.startswith("partial"):
        return "*fp32"
    return "fp32" if name == "scale" else "*i32"


for target, (shape, options) in (
    (MI300, LLAMA_70B),
    (MI300, GEMMA_2),
    (MI300, GPT_2),
    (H100, LLAMA_70B),
):
    known = Tiling(shape).attend_constants(options)
    for kernel in (kernels.store, kernels.attend, kernels.combine):
        names = kernel.arg_names
        signature = {n: "constexpr" if n in known else type_of(n, shape.dtype) for n in names}
        aligned = {
            (index,): [["tt.divisibility", 16]]
            for index, name in enumerate(names)
            if signature[name][0] == "*" or name.endswith("_stride")
        }
        source = ASTSource(kernel, signature, {n: known[n] for n in names if n in known}, aligned)
        compiled = triton.compile(source, target, LAUNCH_OPTIONS)
        spills = re.findall(r"\.vgpr_spill_count: +(\d+)", compiled.asm.get("amdgcn", ""))
        print(target.arch, kernel.__name__, shape.key_dim, compiled.metadata.shared, spills)
        assert compiled.metadata.shared <= 64 << 10
        assert spills == ["0"] * (target is MI300)
