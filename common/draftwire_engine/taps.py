"""Hidden states that a forward pass records on request, for a draft head to read.

Tap `b` is the residual stream after `b` layers, so tap 0 is the embedding. `FINAL` is the last
state after the final norm.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from draftwire_engine.errors import UnsupportedFeatureError

FINAL = -1
_ATTRIBUTE = "_draftwire_taps"


class Taps:
    """A buffer into which every pass of one model copies some hidden states, for all of its rows.

    The buffer never moves, so a graph that holds the copies needs nothing else. A forward pass that
    calls transformers' layers fills it through hooks. One that bypasses them calls `write`.
    """

    def __init__(self, indices: Sequence[int], max_rows: int) -> None:
        self.indices = tuple(indices)
        self._max_rows = max_rows
        # [max_rows, taps, hidden_size]. The first write decides its width, type and device.
        self._buffer: torch.Tensor | None = None

    def write(self, tap: int, hidden: torch.Tensor) -> None:
        """Records one tap, which must be among `indices`, from [rows, hidden_size]."""
        # A larger pass is padded for a graph, or only measures memory.
        hidden = hidden[: self._max_rows]
        rows, width = hidden.shape
        if self._buffer is None:
            self._buffer = hidden.new_empty(self._max_rows, len(self.indices), width)
        for column, index in enumerate(self.indices):
            if index == tap:
                self._buffer[:rows, column] = hidden

    def read(self, rows: int) -> torch.Tensor:
        """Returns the last pass's taps side by side, as a view that the next pass overwrites."""
        assert self._buffer is not None, "no pass has run"
        if rows > self._max_rows:
            raise ValueError(f"a pass of {rows} rows exceeds the {self._max_rows} that taps hold")
        return self._buffer[:rows].flatten(1)  # [rows, taps * hidden_size]

    def attach(self, module: Any) -> None:
        """Hooks a transformers model, and lets `taps_of` find this object from it."""
        setattr(module, _ATTRIBUTE, self)
        for tap in set(self.indices):
            if tap == FINAL:
                module.get_decoder().register_forward_hook(partial(self._after, tap))
            elif tap == 0:
                _layers(module)[0].register_forward_pre_hook(self._before_first_layer)
            else:
                _layers(module)[tap - 1].register_forward_hook(partial(self._after, tap))

    def _before_first_layer(self, _: nn.Module, inputs: Any) -> None:
        self.write(0, inputs[0][0])

    def _after(self, tap: int, _: nn.Module, __: Any, output: Any) -> None:
        hidden = output if isinstance(output, torch.Tensor) else output[0]
        if hidden.ndim != 3:
            raise UnsupportedFeatureError("it has several residual streams, which no head reads")
        self.write(tap, hidden[0])


def taps_of(module: nn.Module) -> Taps | None:
    """Returns the taps that every forward pass of a transformers model must write, if it has any."""
    taps: Taps | None = getattr(module, _ATTRIBUTE, None)
    return taps


def _layers(module: Any) -> nn.ModuleList:
    count = module.config.get_text_config().num_hidden_layers
    for child in module.get_decoder().children():
        if isinstance(child, nn.ModuleList) and len(child) == count:
            return child
    raise UnsupportedFeatureError("its layers were not found, so no draft head can read them")
