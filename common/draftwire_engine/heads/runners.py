"""Runs a draft head over a paged cache of its own, whose blocks are numbered as the target's are.

So a block that is shared, kept as a prefix or freed takes the head's entries with it.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from draftwire_accept.ragged import Ints, spread
from draftwire_engine.attention.interface import Attention, LayerOptions
from draftwire_engine.batch import Batch, Segment
from draftwire_engine.cache.blocks import BLOCK_SLOTS, blocks_for
from draftwire_engine.cache.kv_cache import KVCache
from draftwire_engine.cache.writer import CacheWriter
from draftwire_engine.devices import indices_on
from draftwire_engine.heads.checkpoint import HeadCheckpoint
from draftwire_engine.heads.dflash import DFlashHead
from draftwire_engine.heads.modules import AutoregressiveHead, Head
from draftwire_engine.model import Forward, TransformersForward

MakeAttention = Callable[[KVCache, Batch], Attention]

# The positions of context in a start-up check.
_CHECK_ROWS = 5


class HeadRunner(abc.ABC):
    """What the runners of all kinds of head do alike."""

    def __init__(
        self, checkpoint: HeadCheckpoint, head: Head, cache: KVCache, make_attention: MakeAttention
    ) -> None:
        self.checkpoint = checkpoint
        self.cache = cache
        self._head = head
        self._make_attention = make_attention
        self._dtype = cache.spec.first_layer.dtype
        target_ids = checkpoint.target_ids
        self._target_ids = None if target_ids is None else target_ids.to(cache.device)

    @torch.no_grad()
    def store(self, taps: torch.Tensor, next_ids: Ints, positions: Ints, slots: Ints) -> None:
        """Caches the entries of positions that the target has run, in distinct physical slots."""
        device = self.cache.device
        self._head.write_context(
            indices_on(device, next_ids),
            self._head.project(taps),
            indices_on(device, positions),
            CacheWriter(self.cache, slots),
        )

    def _over_target_ids(self, logits: torch.Tensor) -> torch.Tensor:
        """Spreads a smaller vocabulary over the target's, by whose ids noise and penalties go."""
        if self._target_ids is None:
            return logits
        shape = (len(logits), self.checkpoint.target_config.vocab_size)
        return logits.new_full(shape, -torch.inf).index_copy_(1, self._target_ids, logits)

    @abc.abstractmethod
    def sample_logits(self) -> torch.Tensor:
        """Drafts from made-up inputs, for a start-up check. It overwrites the cache's first blocks."""

    def _made_up_taps(self) -> torch.Tensor:
        width = len(self.checkpoint.taps) * self.checkpoint.target_config.hidden_size
        taps = torch.randn(_CHECK_ROWS, width, generator=torch.Generator().manual_seed(0))
        return taps.to(self.cache.device, self._dtype)


class StepModule(nn.Module):
    """An autoregressive head in the form of a transformers model, so that any `Forward` can run it.

    Its features come in and go out through buffers that never move, as a graph needs.
    """

    def __init__(self, head: AutoregressiveHead, features: torch.Tensor) -> None:
        super().__init__()
        self.head = head
        self.features_in = features  # [most rows, width]
        self.features_out = torch.zeros_like(features)

    def forward(
        self,
        input_ids: torch.Tensor,
        position_ids: torch.Tensor,
        logits_to_keep: torch.Tensor,
        paged_attention: Attention,
        **_: Any,
    ) -> SimpleNamespace:
        features = self.features_in[: input_ids.shape[1]]
        normed, features = self.head.step(input_ids[0], features, position_ids[0], paged_attention)
        self.features_out[: len(logits_to_keep)] = features[logits_to_keep]
        return SimpleNamespace(logits=self.head.lm_head(normed[logits_to_keep])[None])


class StepRunner(HeadRunner):
    """Runs an EAGLE-3 or MTP head, one level of the trees at a time."""

    def __init__(
        self,
        checkpoint: HeadCheckpoint,
        head: AutoregressiveHead,
        cache: KVCache,
        make_attention: MakeAttention,
        max_rows: int,
    ) -> None:
        super().__init__(checkpoint, head, cache, make_attention)
        # If not, every position must go through `step`.
        self.can_store = head.has_one_layer
        features = torch.zeros(max_rows, head.width, dtype=self._dtype, device=cache.device)
        self.module = StepModule(head, features)
        # On a GPU, the loader replaces it with graphs.
        self.forward: Forward = TransformersForward(self.module, make_attention)

    @torch.no_grad()
    def project(self, taps: torch.Tensor) -> torch.Tensor:
        return self._head.project(taps)

    @torch.no_grad()
    def step(self, batch: Batch, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Runs rows that each pair a feature with the token that follows it.

        Returns the logits of `batch.logits_indices`, and those rows' features for the next step.
        """
        self.module.features_in[: len(features)] = features
        logits = self.forward(self.cache, batch)
        return self._over_target_ids(logits), self.module.features_out[: len(logits)].clone()

    def sample_logits(self) -> torch.Tensor:
        rows = range(_CHECK_ROWS)
        segment = Segment([0], 0, rows, parents=(-1, -1), logits_indices=rows)
        return self.step(Batch.of([segment]), self.project(self._made_up_taps()))[0]


class BlockRunner(HeadRunner):
    """Runs a DFlash or DSpark head: one pass for each request's whole block."""

    def __init__(
        self,
        checkpoint: HeadCheckpoint,
        head: DFlashHead,
        cache: KVCache,
        make_attention: MakeAttention,
    ) -> None:
        super().__init__(checkpoint, head, cache, make_attention)
        self._dflash = head
        self.config = head.config

    @torch.no_grad()
    def fill(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Runs a block from each row of `batch`, which holds each request's newest token.

        The block takes the slots from that row's on. Returns the guesses' states and the head's own
        logits, each with `num_guesses` rows for every request.
        """
        size = self.config.block_size
        query_lens = np.full(len(batch.token_ids), size)
        owners, offsets = spread(query_lens)
        blocks = replace(
            batch,
            token_ids=np.where(offsets == 0, batch.token_ids[owners], self.config.mask_token_id),
            positions=batch.positions[owners] + offsets,
            query_lens=query_lens,
        )
        last_rows = replace(
            batch, positions=batch.positions + size - 1, first_slots=batch.first_slots + size - 1
        )
        attention = _BlockAttention(
            self.cache, self._make_attention, blocks, last_rows, self.config.is_causal
        )
        device = self.cache.device
        states = self._dflash.fill(
            indices_on(device, blocks.token_ids), indices_on(device, blocks.positions), attention
        ).flatten(0, 1)
        return states, self._dflash.logits(states)

    @torch.no_grad()
    def logits_after(self, logits: torch.Tensor, previous_ids: Ints) -> torch.Tensor:
        """Completes rows of the logits that `fill` returned, given the token before each guess."""
        if self.config.markov_rank:
            logits = logits + self._dflash.markov_bias(indices_on(self.cache.device, previous_ids))
        return self._over_target_ids(logits)

    @torch.no_grad()
    def confidence(self, states: torch.Tensor, previous_ids: Ints) -> torch.Tensor:
        """Returns DSpark's log-odds of acceptance, for rows of the states that `fill` returned."""
        return self._dflash.confidence(states, indices_on(self.cache.device, previous_ids))

    def sample_logits(self) -> torch.Tensor:
        context = np.arange(_CHECK_ROWS)
        self.store(self._made_up_taps(), context, context, context)
        blocks = range(blocks_for(_CHECK_ROWS + self.config.block_size))
        return self.fill(Batch.of([Segment(blocks, _CHECK_ROWS, [0])]))[1]


class _BlockAttention:
    """Attention in which a block's rows may all see each other, on backends that are only causal.

    A block's last row does see the whole block. So the keys and values are written first, and then
    all of the block's queries are presented as that one row's, under `block_size` times the heads.
    """

    def __init__(
        self,
        cache: KVCache,
        make_attention: MakeAttention,
        blocks: Batch,
        last_rows: Batch,
        is_causal: Sequence[bool],
    ) -> None:
        self._cache = cache
        self._make_attention = make_attention
        self._blocks = blocks
        self._last_rows = last_rows
        self._is_causal = is_causal

    @cached_property
    def _causal(self) -> Attention:
        return self._make_attention(self._cache, self._blocks)

    @cached_property
    def _from_last_rows(self) -> Attention:
        return self._make_attention(self._cache, self._last_rows)

    @cached_property
    def _writer(self) -> CacheWriter:
        owners, _ = spread(self._blocks.query_lens)
        numbers, offsets = np.divmod(self._blocks.positions, BLOCK_SLOTS)
        blocks = self._blocks.block_tables[owners, numbers].astype(np.int64)
        return CacheWriter(self._cache, blocks * BLOCK_SLOTS + offsets)

    def __call__(
        self,
        layer_index: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        options: LayerOptions,
    ) -> torch.Tensor:
        if self._is_causal[layer_index]:
            return self._causal(layer_index, query, key, value, options)
        self._writer.write(layer_index, key, value)
        _, heads, rows, dim = query.shape
        count = len(self._last_rows.token_ids)
        size = rows // count
        folded = query.reshape(heads, count, size, dim).transpose(1, 2).reshape(1, -1, count, dim)
        last = slice(size - 1, None, size)
        mixed = self._from_last_rows(
            layer_index, folded, key[:, :, last], value[:, :, last], options
        )
        return mixed.view(count, heads, size, dim).transpose(1, 2).reshape(1, rows, heads, dim)
