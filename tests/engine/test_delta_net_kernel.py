"""The CPU kernel for gated delta nets, in each build."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache.states import WRITES, StateCache, StateSpec
from draftwire_engine.cpu.delta_net import NativeRecurrence
from draftwire_engine.delta_net import metadata
from draftwire_engine.delta_net.checks import check_delta_net
from draftwire_engine.delta_net.layer import DeltaNetInputs
from tests.engine.test_models import assert_equals_stock, load


@pytest.mark.parametrize("shape", [(2, 4, 128, 128, 4), (3, 3, 5, 41, 2), (1, 2, 17, 3, 6)])
def test_it_equals_the_reference(kernels, shape):
    spec = StateSpec((0,), *shape, torch.float32)
    check_delta_net(partial(NativeRecurrence, kernels), spec, torch.device("cpu"))


def test_a_token_has_the_same_bits_prefilled_guessed_or_after_a_replay(kernels):
    spec = StateSpec((0,), 1, 2, 24, 40, 4, torch.float32)
    cache = StateCache(spec, 2, 5, lambda size, dtype: torch.zeros(size, dtype=dtype))
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(9, spec.channels, generator=generator)
    weight = torch.randn(spec.conv_width, spec.channels, generator=generator)
    log_decays, rates = torch.rand(2, 9, spec.num_value_heads, generator=generator)

    def run(rows, first_slot, state, parents=(), **access):
        batch = Batch.of([Segment([0], first_slot, rows, parents, state=state)])
        batch = replace(batch, states=replace(batch.states, **access))
        inputs = DeltaNetInputs(qkv[rows], weight, -log_decays[rows], rates[rows])
        return NativeRecurrence(kernels, cache, batch)(0, inputs)

    prefilled = run(list(range(7)), 0, state=0)
    # Tokens 7 and 8 are wrong guesses, and the path is nodes 1, 3 and 4.
    guessed = run([0, 1, 2, 7, 3, 8, 4, 5], 0, state=1, parents=(-1, -1, 1, 1, 3))
    path = {"path_lens": np.array([3]), "path_records": np.array([1, 3, 4])}
    replayed = run([6], 6, state=1, write_steps=np.full((1, WRITES), 4), **path)
    assert torch.equal(prefilled, torch.cat((guessed[[0, 1, 2, 4, 6, 7]], replayed)))
    assert torch.equal(*cache.layers[0].states)


def test_if_it_fails_its_check_the_delta_nets_run_on_torch(zoo, monkeypatch, caplog):
    # Every sequence then reads the first one's rows and records.
    monkeypatch.setattr(metadata, "starts_of", np.zeros_like)
    folder = zoo.model("qwen3_5_text", dtype=torch.bfloat16)
    model = load(folder)
    assert (model.fast_paths["delta_net"], "FAST PATH OFF: delta_net" in caplog.text) == (
        False,
        True,
    )
    assert_equals_stock(model, folder)
