"""Tuning at warm-up. On a CPU, a stand-in for TunableOp notes which products it would search for."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from draftwire_engine.gpu import tuning
from draftwire_engine.loading import loader
from tests.gpu.test_fused import SMALL, assert_prompt_equals_stock, load
from tests.support.devices import real_gpu


class Tunable:
    """Has the functions of `torch.cuda.tunable`. Its chosen algorithms multiply results by `error`."""

    def __init__(self, monkeypatch, error=1.0, allowed=True):
        self.enabled = False
        self.tuning = True
        self.filename = None
        self.tuned_rows = set()
        self._allowed = allowed
        linear = F.linear

        def tunable_linear(inputs, *others):
            if self.enabled and self.tuning:
                self.tuned_rows.add(len(inputs))
            return linear(inputs, *others) * (error if self.enabled else 1)

        monkeypatch.setattr(F, "linear", tunable_linear)

    def enable(self, value):
        self.enabled = value and self._allowed

    def is_enabled(self):
        return self.enabled

    def tuning_enable(self, value):
        self.tuning = value

    def set_filename(self, filename, insert_device_ordinal):
        self.filename = Path(filename)

    def __getattr__(self, name):
        assert hasattr(torch.cuda.tunable, name)
        return lambda value: None


@pytest.fixture
def tuned(device, zoo, monkeypatch, tmp_path):
    if device.type != "cpu":
        pytest.skip("the stand-in is for the CPU")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    folder = zoo.model(**SMALL, num_key_value_heads=1)

    def load_with(tunable):
        runtime = replace(loader.runtime_for(device), graph_sizes=(1, 3, 96), tunable=tunable)
        model = load(folder, device, gpu_runtime=runtime)
        assert_prompt_equals_stock(model, folder)
        return model

    return load_with


def test_few_rows_are_tuned_into_a_file_and_serving_never_searches(tuned, monkeypatch, tmp_path):
    tunable = Tunable(monkeypatch)
    assert tuned(tunable).fast_paths["tuning"]
    assert (tunable.tuned_rows, tunable.enabled, tunable.tuning) == ({1, 3}, True, False)
    assert tunable.filename.parent == tmp_path / "tunableop"
    assert tunable.filename.parent.is_dir()


@pytest.mark.slow
def test_a_wrong_algorithm_turns_tuning_off_loudly(tuned, monkeypatch, caplog):
    tunable = Tunable(monkeypatch, error=1.5)
    assert (tuned(tunable).fast_paths["tuning"], tunable.enabled) == (False, False)
    assert "FAST PATH OFF: tuning" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("allowed", "message"), [(True, "at the next start"), (False, "PYTORCH_TUNABLEOP_ENABLED is 0")]
)
def test_a_spent_budget_or_the_variable_ends_tuning(tuned, monkeypatch, caplog, allowed, message):
    caplog.set_level("INFO")
    monkeypatch.setattr(tuning, "_BUDGET_SECONDS", -1)
    tunable = Tunable(monkeypatch, allowed=allowed)
    assert all(tuned(tunable).fast_paths.values())
    assert (tunable.tuned_rows, message in caplog.text) == (set(), True)


@pytest.mark.gpu
def test_tunableop_on_a_real_device(zoo):
    device = real_gpu()
    if not torch.version.hip:
        pytest.skip("TunableOp has algorithms to choose from only on ROCm")
    folder = zoo.model(**SMALL)
    model = load(folder, device)
    assert model.fast_paths["tuning"]
    assert torch.cuda.tunable.get_results()
    assert_prompt_equals_stock(model, folder)
