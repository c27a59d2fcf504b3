"""The short cuts that make a model's start-up quick, none of which may change a result."""

import threading

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cpu import decoder, widening
from draftwire_engine.devices import share_of_threads
from draftwire_engine.layer_trace import trace_layers
from draftwire_engine.runner import Runner
from draftwire_engine.taps import FINAL, Taps
from tests.engine.test_models import IDS, assert_equals_stock, load
from tests.support.tiny import VOCABULARY


@pytest.fixture
def four_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(threads)


def threads_of_a_new_thread():
    counts = []
    thread = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    return counts[0]


@pytest.mark.parametrize("taps", [None, Taps((1, FINAL), max_rows=64)])
@torch.no_grad()
def test_a_miniature_is_the_first_layers_and_their_share_of_the_head(zoo, monkeypatch, taps):
    folder = zoo.model("llama", num_hidden_layers=4)
    assert load(folder).miniature is None
    monkeypatch.setattr(decoder, "_MINIATURE_BYTES", 1)
    model = load(folder, taps=taps)
    assert model.miniature.share == 1 / 4

    runner = Runner(model, 1 << 20, 4)
    segment = Segment([0], 0, IDS[:7], logits_indices=range(7))
    logits = model.miniature.forward(runner.cache, Batch.of([segment]))
    one_layer = AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=1)
    expected = one_layer(torch.tensor([IDS[:7]])).logits[0, :, : round(VOCABULARY / 4)]
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=2e-4)
    assert_equals_stock(model, folder)


@pytest.mark.parametrize("shape", [(70,), (1, 70), (2, 3, 70)])
@torch.no_grad()
def test_a_layer_that_is_widened_in_slices_equals_float32(four_threads, monkeypatch, shape):
    monkeypatch.setattr(widening, "_SLICE_WEIGHTS", 500)
    torch.manual_seed(0)
    layer = nn.Linear(70, 101).bfloat16()
    widening.widen_small_tensors(layer)
    x = torch.randn(shape)
    with widening.widened_on_use(layer):
        y = layer(x)
    torch.testing.assert_close(y, x @ layer.weight.float().T + layer.bias)
    assert "forward" not in vars(layer)
    assert (torch.get_num_threads(), threads_of_a_new_thread()) == (4, 4)


@torch.no_grad()
def test_tracing_the_layers_multiplies_by_no_weights(target, monkeypatch):
    module = AutoModelForCausalLM.from_pretrained(target)
    monkeypatch.setattr(nn.Linear, "forward", lambda *_: pytest.fail("a layer read its weights"))
    cache_spec, _ = trace_layers(module, torch.device("cpu"))
    assert len(cache_spec.layers) == module.config.num_hidden_layers
    assert not any("forward" in vars(layer) for layer in module.modules())


@pytest.mark.parametrize(("share", "threads"), [(0.5, 2), (0.1, 1)])
def test_a_share_of_the_threads_is_given_back_after_an_error(four_threads, share, threads):
    with pytest.raises(ValueError, match=f"with {threads}"), share_of_threads(share):
        raise ValueError(f"with {torch.get_num_threads()}")
    assert torch.get_num_threads() == 4
