"""Compares a kernel for the delta net with the reference, on a model's real head sizes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache.blocks import blocks_for
from draftwire_engine.cache.states import NO_STATE, StateAccess, StateCache, StateSpec
from draftwire_engine.delta_net.layer import DeltaNetInputs, MakeRecurrence
from draftwire_engine.delta_net.reference import TorchRecurrence

# The largest relative error of any output row, state or record.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_STATES = 7
_RECORDS = 13
# A GPU takes a short trunk token by token, and a long one in chunks.
_PREFILL_ROWS = (5, 36)


def _varied_batch(prefill_rows: int) -> Batch:
    """Returns a batch with everything that a pass can do to states and records."""
    prefill = Segment(range(blocks_for(prefill_rows)), 0, [0] * prefill_rows)
    window_after_path = Segment([0], 8, [0] * 6, parents=(-1, 0, -1, 1, 0))
    growing_tree = Segment([0], 10, [0] * 2, parents=(-1, 0, 1, 0))
    from_saved_state = Segment([0], 8, [0])
    none = NO_STATE
    access = StateAccess(
        sources=np.array([none, 1, 2, 3]),
        destinations=np.array([[4, none, 0], [5, none, 1], [none] * 3, [none, none, 6]]),
        write_steps=np.array([[2, prefill_rows, prefill_rows], [1, 3, 3], [0, 0, 0], [1, 1, 1]]),
        path_lens=np.array([0, 2, 0, 0]),
        path_records=np.array([7, 3]),
        node_records=np.array([0, 12, 5, 9, 1, 10, 2, 4, 8]),
    )
    batch = Batch.of([prefill, window_after_path, growing_tree, from_saved_state])
    return replace(batch, states=access)


def check_delta_net(make_recurrence: MakeRecurrence, spec: StateSpec, device: torch.device) -> None:
    """Raises unless both backends give the same outputs, and leave the same states and records."""
    for prefill_rows in _PREFILL_ROWS:
        _compare(make_recurrence, spec, device, _varied_batch(prefill_rows))


def _compare(
    make_recurrence: MakeRecurrence, spec: StateSpec, device: torch.device, batch: Batch
) -> None:
    generator = torch.Generator().manual_seed(0)

    def random(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    def random_cache() -> StateCache:
        generator.manual_seed(0)
        cache = StateCache(replace(spec, layer_indices=(0,)), _STATES, _RECORDS, random)
        cache.layers[0].log_decays.abs_().neg_()
        return cache

    rows = len(batch.token_ids)
    expected_cache = random_cache()
    actual_cache = random_cache()
    inputs = DeltaNetInputs(
        qkv=random((rows, spec.channels), spec.dtype),
        conv_weight=random((spec.conv_width, spec.channels), spec.dtype),
        log_decays=F.logsigmoid(random((rows, spec.num_value_heads), torch.float32)),
        rates=random((rows, spec.num_value_heads), torch.float32).sigmoid(),
    )
    actual = (make_recurrence(actual_cache, batch)(0, inputs), *actual_cache.layers[0])
    expected = (TorchRecurrence(expected_cache, batch)(0, inputs), *expected_cache.layers[0])

    names = ("outputs", *expected_cache.layers[0]._fields)
    for name, ours, theirs in zip(names, actual, expected, strict=True):
        differences = (ours.float() - theirs.float()).flatten(1).norm(dim=1)
        error = float((differences / theirs.float().flatten(1).norm(dim=1).clamp(min=1e-6)).max())
        if not error <= _TOLERANCES[spec.dtype]:
            raise RuntimeError(f"its {name} differ from the reference's by {error:.2g}")
