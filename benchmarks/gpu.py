"""The GPU kernels against their references and limits: `python benchmarks/gpu.py`.

It runs from a plain checkout with no network, on ROCm or CUDA, with random weights in real shapes.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
if __name__ == "__main__":
    sys.path[:1] = [str(ROOT / "common"), str(ROOT / "hip_ext")]

import torch  # noqa: E402
from transformers import AutoModelForCausalLM, LlamaConfig  # noqa: E402

from draftwire_accept import build, gpu  # noqa: E402
from draftwire_engine import devices, diagnostics  # noqa: E402
from draftwire_engine.cache.blocks import blocks_for  # noqa: E402
from draftwire_engine.errors import StartupError  # noqa: E402
from draftwire_engine.loading.loader import model_from_module  # noqa: E402
from draftwire_engine.runner import Runner  # noqa: E402

_LLAMA_3 = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES: dict[str, dict[str, Any]] = {
    "1b": {**_LLAMA_3, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "8b": {**_LLAMA_3, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
_CONTEXT = 1024


def measure(
    shape: dict[str, Any], device: torch.device, dtype: torch.dtype, repeats: int
) -> dict[str, float]:
    """Times acceptance, attention and whole passes, on a random Llama of the given shape.

    A pass's bound is the time to read the weights and the cache once, at the rate of a plain sum.
    """
    with device:
        module: Any = AutoModelForCausalLM.from_config(
            LlamaConfig(**shape), dtype=dtype, attn_implementation="eager"
        )
    model = model_from_module(module.eval(), device, 2 * _CONTEXT)
    blocks = blocks_for(2 * _CONTEXT)
    runner = Runner(model, blocks * model.cache_spec.block_bytes, blocks)
    runner.require_fast_paths()
    read_bytes = sum(
        weight.nbytes for name, weight in module.named_parameters() if "embed_tokens" not in name
    )
    read_bytes += blocks_for(_CONTEXT) * model.cache_spec.block_bytes
    memory = torch.ones(min(read_bytes // 4, 1 << 30), device=device)

    jobs = diagnostics.acceptance_jobs(runner.backend, device, shape["vocab_size"])
    jobs |= diagnostics.pass_jobs(runner, _CONTEXT) | diagnostics.attention_jobs(runner, _CONTEXT)
    seconds = diagnostics.median_seconds(jobs | {"sum": memory.sum}, device, repeats)
    rate = memory.nbytes / seconds.pop("sum")
    figures = {f"{name}, ms": 1e3 * taken for name, taken in seconds.items()}
    figures["reading, GB/s"] = rate / 1e9
    speedup = seconds["acceptance in torch"] / seconds["acceptance"]
    figures["acceptance in torch / acceptance"] = speedup
    for name, taken in seconds.items():
        if name.startswith("pass"):
            figures[f"bound / {name}"] = read_bytes / rate / taken
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=list(SHAPES), default="8b")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    try:
        device = devices.choose_device(arguments.device)
        devices.claim(device, None)
        if not gpu.LIBRARY.exists():
            build.build(gpu.PLATFORM, architectures=[devices.architecture(device)])
        print(devices.describe(device), f"torch {torch.__version__}", sep="; ")
        for name, value in measure(SHAPES[arguments.shape], device, torch.bfloat16, 21).items():
            print(f"  {name:<40}{value:.3f}")
    except (build.BuildError, StartupError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
