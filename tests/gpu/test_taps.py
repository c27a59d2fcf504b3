"""A pass that is replayed from a graph records its hidden states too."""

from draftwire_engine.loading.checkpoint import Checkpoint
from draftwire_engine.loading.loader import load_model
from draftwire_engine.taps import Taps
from tests.engine.test_taps import TAPS, assert_taps_equal_stock


def test_replayed_passes_record_their_taps(device, target, caplog):
    model = load_model(Checkpoint.find(target), device, taps=Taps(TAPS, max_rows=256))
    assert_taps_equal_stock(model, target)
    assert "FAST PATH OFF" not in caplog.text
