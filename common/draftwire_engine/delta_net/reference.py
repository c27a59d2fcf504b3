"""The gated delta rule over trunks and trees in plain torch: the reference for the kernels.

No token gets a state of its own. With S the state before some tokens, G[i] the sum of g down to
token i, and w(i, j) = exp(G[i] - G[j]), the state after token i is

    exp(G[i]) * S + sum of w(i, j) * outer(k[j], u[j]), over i and its ancestors j.

Putting that into the rule makes the updates u the solution of one triangular system.
"""

from __future__ import annotations

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from draftwire_accept.ragged import Ints, starts_of
from draftwire_engine.batch import Batch
from draftwire_engine.cache.states import NO_STATE, LayerStates, StateCache
from draftwire_engine.delta_net.layer import NORM_EPSILON, DeltaNetInputs
from draftwire_engine.delta_net.layout import NO_LINE, StateLayout

# A trunk is solved this many rows at a time, since the work grows with the square of that.
_CHUNK_ROWS = 64


class _Rows(NamedTuple):
    """Tokens as the rule takes them. Each tensor is [num_value_heads, rows, ...]."""

    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    log_decays: torch.Tensor
    rates: torch.Tensor
    # Whether the row was not finite, and so has been cleared. It has one head.
    overflowed: torch.Tensor

    def between(self, start: int, stop: int) -> _Rows:
        return _Rows(*(tensor[:, start:stop] for tensor in self))


class _Steps(NamedTuple):
    """Tokens whose updates are known. Each tensor is [num_value_heads, steps, ...]."""

    keys: torch.Tensor
    updates: torch.Tensor
    log_decays: torch.Tensor


def _advance(state: torch.Tensor, steps: _Steps) -> torch.Tensor:
    """Returns the state after a chain of steps."""
    totals = steps.log_decays.cumsum(1)
    weights = (totals[:, -1:] - totals).exp()
    decayed = state * totals[:, -1, None, None].exp()
    return decayed.baddbmm_((steps.keys * weights[..., None]).mT, steps.updates)


def _solve(
    state: torch.Tensor, rows: _Rows, ancestry: torch.Tensor, earlier: _Steps | None = None
) -> tuple[torch.Tensor, _Steps]:
    """Returns the outputs and the steps of `rows`, which form a tree below `state`.

    `ancestry` is [token, itself or an ancestor]. It counts any `earlier` nodes of the tree first.
    """
    keys = rows.keys
    log_decays = rows.log_decays
    known = len(ancestry) - keys.shape[1]
    if earlier:
        keys = torch.cat((earlier.keys, keys), dim=1)
        log_decays = torch.cat((earlier.log_decays, log_decays), dim=1)
    totals = log_decays @ ancestry.T.float()
    weights = (totals[:, known:, None] - totals[:, None]).where(ancestry[known:], -math.inf).exp()

    # The keys and the queries read the same sum, so they go through it together.
    readers = torch.cat((rows.keys, rows.queries), dim=1)
    read = (readers @ state) * totals[:, known:, None].exp().repeat(1, 2, 1)
    overlaps = (readers @ keys.mT) * weights.repeat(1, 2, 1)
    if earlier:
        read += overlaps[..., :known] @ earlier.updates.nan_to_num()
    key_read, query_read = read.chunk(2, dim=1)
    key_overlaps, query_overlaps = overlaps[..., known:].chunk(2, dim=1)

    rates = rows.rates[..., None]
    updates = torch.linalg.solve_triangular(
        rates * key_overlaps, rates * (rows.values - key_read), upper=False, unitriangular=True
    )
    outputs = query_read.baddbmm(query_overlaps, updates)
    # A weight of zero does not hide NaN, so it is put back only now, below the rows that had it.
    spoiled = (ancestry[known:, known:] & rows.overflowed).any(1, keepdim=True)
    steps = _Steps(rows.keys, updates.masked_fill(spoiled, math.nan), rows.log_decays)
    return outputs.masked_fill(spoiled, math.nan), steps


class _Sequence:
    """One sequence's part of a pass, prepared once for all layers."""

    def __init__(self, batch: Batch, layout: StateLayout, index: int, device: torch.device) -> None:
        access = layout.access
        self._source = int(access.sources[index])
        self._first_row = int(starts_of(batch.query_lens)[index])
        self._end_row = self._first_row + int(batch.query_lens[index])
        self._cached_nodes = int(layout.cached_nodes[index])
        self._path = _own_part(access.path_records, access.path_lens, index).to(device)
        self._nodes = _own_part(access.node_records, batch.trees.sizes, index).to(device)

        writes = zip(access.write_steps[index], access.destinations[index], strict=True)
        self._writes = [(int(step), int(state)) for step, state in writes if state != NO_STATE]
        self._steps = len(self._path) + int(layout.trunk_rows[index])
        chunk_starts = range(len(self._path), self._steps, _CHUNK_ROWS)
        self._stops = sorted({0, self._steps, *chunk_starts, *(step for step, _ in self._writes)})
        self._chain = torch.ones(_CHUNK_ROWS, _CHUNK_ROWS, dtype=torch.bool, device=device).tril()

        ancestry = np.eye(len(self._nodes), dtype=bool)
        for node, parent in enumerate(batch.trees.tree(index)[1]):
            if parent >= 0:
                ancestry[node] |= ancestry[parent]
        self._ancestry = torch.from_numpy(ancestry).to(device)

    def run(self, layer: LayerStates, batch_rows: _Rows) -> list[torch.Tensor]:
        """Advances the state, records the guesses, and returns the rows' outputs in pieces."""
        rows = batch_rows.between(self._first_row, self._end_row)
        outputs = []
        path_len = len(self._path)
        is_new = self._source == NO_STATE
        state = torch.zeros_like(layer.states[0]) if is_new else layer.states[self._source]
        self._write(layer, state, 0)
        for start, stop in pairwise(self._stops):
            if start < path_len:
                steps = _read_records(layer, self._path[start:stop])
            else:
                chunk = rows.between(start - path_len, stop - path_len)
                output, steps = _solve(state, chunk, self._chain[: stop - start, : stop - start])
                outputs.append(output)
            state = _advance(state, steps)
            self._write(layer, state, stop)

        cached = self._cached_nodes
        if len(self._nodes) > cached:
            guesses = rows.between(self._steps - path_len, self._end_row)
            earlier = _read_records(layer, self._nodes[:cached]) if cached else None
            output, steps = _solve(state, guesses, self._ancestry, earlier)
            outputs.append(output)
            _write_records(layer, self._nodes[cached:], steps)
        return outputs

    def _write(self, layer: LayerStates, state: torch.Tensor, steps_taken: int) -> None:
        for step, destination in self._writes:
            if step == steps_taken:
                layer.states[destination] = state


def _own_part(values: Ints, sizes: Ints, index: int) -> torch.Tensor:
    start = starts_of(sizes)[index]
    return torch.tensor(values[start : start + sizes[index]], dtype=torch.long)


def _group(layer: LayerStates) -> int:
    """Returns how many value heads share a key head."""
    return layer.updates.shape[1] // layer.keys.shape[1]


def _read_records(layer: LayerStates, records: torch.Tensor) -> _Steps:
    keys = layer.keys[records].repeat_interleave(_group(layer), dim=1)
    fields = (keys, layer.updates[records], layer.log_decays[records])
    return _Steps(*(field.transpose(0, 1) for field in fields))


def _write_records(layer: LayerStates, records: torch.Tensor, steps: _Steps) -> None:
    layer.keys[records] = steps.keys[:: _group(layer)].transpose(0, 1)
    layer.updates[records] = steps.updates.transpose(0, 1)
    layer.log_decays[records] = steps.log_decays.T


class TorchRecurrence:
    """The delta nets' backend for any device. It takes the sequences one by one."""

    def __init__(self, cache: StateCache, batch: Batch) -> None:
        self._cache = cache
        layout = StateLayout.of(batch, cache)
        count = len(batch.query_lens)
        self._sequences = [_Sequence(batch, layout, index, cache.device) for index in range(count)]

        history = self._cache.spec.history
        destinations = layout.access.destinations
        is_written = destinations != NO_STATE
        history_lines = destinations[is_written][:, None] * history + np.arange(history)
        guess_rows = (layout.row_records >= 0).nonzero()[0]
        record_lines = self._cache.first_record_line + layout.row_records[guess_rows]
        written = np.concatenate((history_lines.ravel(), record_lines))
        copied = np.append(layout.histories[is_written], layout.row_inputs[guess_rows, -1])

        # Each layer gathers these lines of its cache, ahead of the pass's rows, into one table.
        used = np.union1d(layout.row_inputs, copied)
        self._has_zero_line = used[0] == NO_LINE
        gathered = used[(used != NO_LINE) & (used < self._cache.line_count)]
        self._gathered, self._row_inputs, self._written, self._copied = (
            torch.tensor(array, dtype=torch.long, device=cache.device)
            for array in (
                gathered,
                used.searchsorted(layout.row_inputs),
                written,
                used.searchsorted(copied),
            )
        )

    def __call__(self, layer_index: int, inputs: DeltaNetInputs) -> torch.Tensor:
        layer = self._cache.layers[layer_index]
        rows = self._rows(self._convolve(layer, inputs), inputs)
        outputs = [output for sequence in self._sequences for output in sequence.run(layer, rows)]
        return torch.cat(outputs, dim=1).transpose(0, 1).to(inputs.qkv.dtype).contiguous()

    def _convolve(self, layer: LayerStates, inputs: DeltaNetInputs) -> torch.Tensor:
        """Returns the rows' queries, keys and values, and keeps the inputs that later rows read."""
        zero_line = inputs.qkv.new_zeros(int(self._has_zero_line), inputs.qkv.shape[1])
        table = torch.cat((zero_line, layer.inputs[self._gathered], inputs.qkv))
        layer.inputs[self._written] = table[self._copied]
        mixed = torch.zeros_like(inputs.qkv, dtype=torch.float32)
        for lines, weight in zip(self._row_inputs.T, inputs.conv_weight.float(), strict=True):
            mixed.addcmul_(table[lines], weight)
        return F.silu(mixed)

    def _rows(self, mixed: torch.Tensor, inputs: DeltaNetInputs) -> _Rows:
        spec = self._cache.spec
        fields = (mixed, inputs.log_decays, inputs.rates)
        overflowed = ~torch.stack([field.sum(1) for field in fields]).isfinite().all(0)
        mixed, log_decays, rates = (field.masked_fill(overflowed[:, None], 0) for field in fields)

        key_channels = 2 * spec.num_key_heads * spec.key_dim
        heads = mixed[:, :key_channels].unflatten(1, (-1, spec.key_dim))
        heads = heads * (heads.square().sum(2, keepdim=True) + NORM_EPSILON).rsqrt()
        group = spec.num_value_heads // spec.num_key_heads
        queries, keys = heads.transpose(0, 1).repeat_interleave(group, dim=0).chunk(2)
        values = mixed[:, key_channels:].unflatten(1, (-1, spec.value_dim)).transpose(0, 1)
        queries = queries * spec.key_dim**-0.5
        return _Rows(queries, keys, values, log_decays.T, rates.T, overflowed[None])
