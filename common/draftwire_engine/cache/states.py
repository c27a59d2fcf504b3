"""What gated delta nets keep between passes: a state for each sequence, and a record for each guess.

A state cannot be rolled back, so only committed tokens ever enter it. A guess reads the state and
its ancestors' records, and leaves a record of its own, which is about a fiftieth of a state. The
records of the accepted guesses are replayed into the state in the sequence's next pass.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch

from draftwire_accept.ragged import NO_INTS, Ints

NO_STATE = -1
"""As a source, the state before any token. As a destination, nowhere."""

WRITES = 3
"""How often a pass can write a sequence's state: twice for the prefix cache, and then for itself."""


@dataclass(frozen=True)
class StateSpec:
    """The gated delta nets of a model, which all have one shape."""

    layer_indices: tuple[int, ...]
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    # How many tokens the convolution reads, the newest included.
    conv_width: int
    # The type of the convolution's inputs. All else is kept in float32, or it would drift.
    dtype: torch.dtype

    @property
    def channels(self) -> int:
        """The width of the convolution's input: a token's queries, keys and values."""
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    @property
    def history(self) -> int:
        """How many earlier inputs of the convolution belong to a state."""
        return self.conv_width - 1

    @property
    def state_bytes(self) -> int:
        """The bytes that all layers together keep for one sequence."""
        return self._bytes(self.history, self.num_value_heads * self.key_dim * self.value_dim)

    @property
    def record_bytes(self) -> int:
        """The bytes that all layers together keep for one guess."""
        floats = self.num_key_heads * self.key_dim + self.num_value_heads * (self.value_dim + 1)
        return self._bytes(1, floats)

    def _bytes(self, inputs: int, floats: int) -> int:
        in_a_layer = inputs * self.channels * self.dtype.itemsize + floats * torch.float32.itemsize
        return len(self.layer_indices) * in_a_layer


class LayerStates(NamedTuple):
    """One layer's states and records. A record stands for the step S = exp(g) S + outer(k, u)."""

    states: torch.Tensor  # [states, num_value_heads, key_dim, value_dim]
    # The convolution's inputs: every state's history, the oldest first, and then every record's.
    inputs: torch.Tensor  # [states * history + records, channels]
    keys: torch.Tensor  # [records, num_key_heads, key_dim], k
    updates: torch.Tensor  # [records, num_value_heads, value_dim], u
    log_decays: torch.Tensor  # [records, num_value_heads], g


class StateCache:
    """Holds each delta net's tensors in `layers`, by the layer's index."""

    def __init__(
        self,
        spec: StateSpec,
        state_count: int,
        record_count: int,
        zeros: Callable[[tuple[int, ...], torch.dtype], torch.Tensor],
    ) -> None:
        self.spec = spec
        self.state_count = state_count
        self.record_count = record_count
        # The line of `inputs` at which the records begin, and the number of lines.
        self.first_record_line = state_count * spec.history
        self.line_count = self.first_record_line + record_count
        heads = spec.num_value_heads
        self.layers = {
            layer_index: LayerStates(
                zeros((state_count, heads, spec.key_dim, spec.value_dim), torch.float32),
                zeros((self.line_count, spec.channels), spec.dtype),
                zeros((record_count, spec.num_key_heads, spec.key_dim), torch.float32),
                zeros((record_count, heads, spec.value_dim), torch.float32),
                zeros((record_count, heads), torch.float32),
            )
            for layer_index in spec.layer_indices
        }
        self.device = self.layers[spec.layer_indices[0]].states.device


@dataclass(frozen=True)
class StateAccess:
    """Which states and records a pass reads and writes.

    A sequence's state takes a step for each record of its path, which is the guesses that its last
    pass accepted, and then one for each new row of its trunk. Its tree grows from the result.
    """

    sources: Ints  # [sequences], the state that each starts from
    destinations: Ints  # [sequences, WRITES], the states that are written, in this order
    write_steps: Ints  # [sequences, WRITES], after how many steps
    path_lens: Ints  # [sequences]
    path_records: Ints  # the paths, end to end
    node_records: Ints  # for each node of the batch's trees, the cached ones included

    @classmethod
    def in_place(cls, states: Ints, first_slots: Ints, trunks: Ints, node_count: int) -> Self:
        """Has each sequence go on from its own state, with no path. Nodes take the first records."""
        destinations = np.full((len(states), WRITES), NO_STATE)
        destinations[:, -1] = states
        steps = np.maximum(trunks - first_slots, 0)
        return cls(
            sources=np.where(first_slots > 0, states, NO_STATE),
            destinations=destinations,
            write_steps=steps[:, None].repeat(WRITES, axis=1),
            path_lens=np.zeros_like(states),
            path_records=NO_INTS,
            node_records=np.arange(node_count),
        )
