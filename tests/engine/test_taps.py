"""The hidden states that a pass records equal stock transformers', on every forward path."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from draftwire_engine.batch import Batch, Segment
from draftwire_engine.runner import Runner
from draftwire_engine.taps import FINAL, Taps
from tests.engine.test_models import IDS, load
from tests.support.oracle import Oracle

TAPS = (0, 1, 2, FINAL)


@torch.no_grad()
def assert_taps_equal_stock(model, folder):
    """Checks `TAPS` of a model of two layers, in a pass where only one row gets logits."""
    stock = AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor([IDS[:7]])
    states = stock(ids, output_hidden_states=True, tie_last_hidden_states=False).hidden_states
    expected = torch.cat([*states, stock.base_model(ids).last_hidden_state], dim=-1)[0]

    batch = Batch.of([Segment([1], 0, IDS[:7], logits_indices=(4,))])
    output = Runner(model, 1 << 20, 4).launch(batch).result()
    torch.testing.assert_close(output.hidden_states.cpu(), expected, rtol=1e-3, atol=1e-3)
    logits = Oracle(folder).logits(IDS[:5])[4:]
    torch.testing.assert_close(output.logits.cpu(), logits, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("family", "fuse"), [("qwen3", True), ("qwen3", False), ("gpt2", False)])
def test_taps_equal_stock(zoo, family, fuse):
    model = load(zoo.model(family), fuse=fuse, taps=Taps(TAPS, max_rows=16))
    assert model.fused == fuse
    assert_taps_equal_stock(model, zoo.model(family))


def test_the_fused_decoder_gives_the_same_bits_with_taps(target):
    segments = [Segment([0], 0, IDS[:9], logits_indices=(2, 8))]
    plain = Runner(load(target), 1 << 20, 4).launch(Batch.of(segments)).result()
    assert plain.hidden_states is None
    for indices in ((1,), (2, 0), (FINAL,)):
        tapped = Runner(load(target, taps=Taps(indices, max_rows=16)), 1 << 20, 4)
        assert torch.equal(tapped.forward(segments), plain.logits)
