"""The benchmarks that load a model in this process, while no service runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.figures import Figures
from benchmarks.rig import Rig
from draftwire_accept import InputBatch, SamplingParams
from draftwire_accept.ragged import PackedTrees
from draftwire_engine.batch import Segment
from draftwire_engine.cache.blocks import blocks_for
from draftwire_engine.diagnostics import median_seconds
from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.loading.loader import load_model
from draftwire_engine.memory import huge_pages
from draftwire_engine.runner import Runner
from draftwire_speculation.guess_trees import MAX_BRANCHES

PROFILE_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16)
_CONTEXT = 256
_SWEEPS = 11


@torch.inference_mode()
def equals_stock(rig: Rig, outputs: Sequence[Sequence[int]]) -> bool:
    """Says whether each output is stock transformers' greedy text: every id must be its argmax."""
    stock: Any = AutoModelForCausalLM.from_pretrained(rig.target_model, dtype=torch.float32)
    for prompt, output in zip(rig.prompts, outputs, strict=True):
        token_ids = torch.tensor([[*prompt, *output[:-1]]])
        logits = stock(token_ids, logits_to_keep=len(output)).logits[0]
        if logits.argmax(-1).tolist() != list(output):
            return False
    return True


def save_random_twin(name: str, folder: str) -> None:
    """Saves a model with the shape and tokenizer of `name`, but with random weights."""
    checkpoint = Checkpoint.find(name)
    torch.manual_seed(0)
    twin: Any = AutoModelForCausalLM.from_config(checkpoint.config)
    twin.save_pretrained(folder)
    checkpoint.tokenizer().save_pretrained(folder)


def _runner(name: str, prompt: list[int], **options: Any) -> Runner:
    """Loads a model on the CPU, and prefills `prompt`."""
    model = load_model(Checkpoint.find(name), torch.device("cpu"), **options)
    runner = Runner(model, 1 << 30, blocks_for(2 * _CONTEXT))
    runner.forward([Segment(range(runner.cache.block_count), 0, prompt, (), (0,))])
    return runner


def _forward(runner: Runner, token_ids: list[int]) -> torch.Tensor:
    blocks = range(runner.cache.block_count)
    return runner.forward([Segment(blocks, _CONTEXT, token_ids, (), range(len(token_ids)))])


def profile(rig: Rig) -> Figures:
    """Times a pass at each row count, a draft step, and reading as many bytes as the target has."""
    prompt = rig.long_text(_CONTEXT)
    target = _runner(rig.target_model, prompt, fuse=True)
    unfused = _runner(rig.target_model, prompt, fuse=False)
    draft = _runner(rig.draft_model, prompt, quantise=True)
    weight_bytes = sum(
        path.stat().st_size for path in Checkpoint.find(rig.target_model).weight_files
    )
    memory = huge_pages(weight_bytes // 4 * 4).view(torch.float32).fill_(1)
    inputs = InputBatch(capacity=1)
    seqs = np.array([inputs.add(SamplingParams(temperature=0), prompt, len(prompt))])

    def draft_step() -> None:
        sampling = inputs.describe(seqs, PackedTrees.empty(1), draft.model.vocab_size)
        logits = _forward(draft, prompt[:1])
        draft.backend.rank_batch(logits, sampling, sampling.first_rows, MAX_BRANCHES)

    jobs: dict[str, Callable[[], object]] = {
        "reading the weights, ms": memory.sum,
        **{
            f"pass of {rows}, ms": partial(_forward, target, prompt[:rows]) for rows in PROFILE_ROWS
        },
        "pass of 1 on transformers' code, ms": partial(_forward, unfused, prompt[:1]),
        "draft step, ms": draft_step,
    }
    seconds = median_seconds(jobs, torch.device("cpu"), _SWEEPS)
    figures: Figures = {name: 1e3 * taken for name, taken in seconds.items()}
    return figures | {
        "draft step / pass of 1": figures["draft step, ms"] / figures["pass of 1, ms"]
    }
