"""The tokens and sampling state of a batch, in arrays that last from step to step."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftwire_accept import records
from draftwire_accept.adjustments import Adjustments, key_ranges, token_keys
from draftwire_accept.batch import AcceptRequest, SamplingParams
from draftwire_accept.ragged import Bools, Ints, PackedTrees, spread, starts_of, widened

Masks = Mapping[int, Mapping[int, bytes]]
"""Grammar masks by index in the batch, and then as in `AcceptRequest.masks`."""

_FIRST_WIDTH = 256
_MAX_INT32 = 2**31 - 1
# It sorts after every key, so that a search always lands on an element.
_LAST_KEY = 2**63 - 1


@dataclass(frozen=True)
class SamplingBatch:
    """One call of the acceptance operation, but for its logits. It holds the records of csrc/layout.h.

    Each sequence owns consecutive rows: its last committed token's, then one for each guess.
    """

    inputs: InputBatch
    seqs: Ints
    trees: PackedTrees
    masks: Masks
    vocab_size: int
    first_rows: Ints
    logprob_widths: Ints  # for each sequence, as in `TokenLogprobs`
    requests: NDArray[Any]
    rows: NDArray[Any]
    entries: NDArray[Any]
    mask_bytes: NDArray[np.uint8]

    @staticmethod
    def of(requests: Sequence[AcceptRequest], vocab_size: int) -> SamplingBatch:
        """Lays out requests that are given in the reference's form."""
        inputs = InputBatch(len(requests))
        for request in requests:
            inputs.add(request.params, request.token_ids, request.prompt_length)
        trees = PackedTrees.of([(request.guesses, request.parents) for request in requests])
        masks = {
            index: {node: mask for node, mask in request.masks.items() if node < request.rows - 1}
            for index, request in enumerate(requests)
        }
        return inputs.describe(np.arange(len(requests)), trees, vocab_size, masks)

    def as_requests(self) -> list[AcceptRequest]:
        """Returns the same batch in the form that the reference takes."""
        return [
            AcceptRequest(
                self.inputs.params[seq],
                self.inputs.tokens(seq).tolist(),
                int(self.inputs.prompt_lengths[seq]),
                *self.trees.tree(index),
                self.masks.get(index, {}),
            )
            for index, seq in enumerate(self.seqs.tolist())
        ]


class InputBatch:
    """Holds up to `capacity` sequences. A sequence's index here, its `seq`, indexes every array.

    Other per-sequence state, such as block tables, lives in arrays of its own under the same index.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.token_ids = np.zeros((capacity, _FIRST_WIDTH), np.int32)  # prompt, then output
        self.lengths = np.zeros(capacity, np.int64)
        self.prompt_lengths = np.zeros(capacity, np.int64)
        self.params: dict[int, SamplingParams] = {}
        self._requests = np.zeros(capacity, records.REQUEST)
        self._logprob_widths = np.zeros(capacity, np.int64)
        self._is_penalised = np.zeros(capacity, bool)
        self._num_counted = np.zeros(capacity, np.int64)  # leading tokens that penalties know of
        self._adjustments = Adjustments()
        self._ending_keys = np.array([_LAST_KEY])
        # A heap. The lowest index is taken first, so that the rows in use stay few and together.
        self._free = list(range(capacity))

    @property
    def rows_in_use(self) -> int:
        return max(self.params, default=-1) + 1

    def add(
        self,
        params: SamplingParams,
        token_ids: Sequence[int],
        prompt_length: int,
        ending_ids: Collection[int] = (),
    ) -> int:
        """Adds a sequence, which ends with any of `ending_ids`, and returns its `seq`."""
        seq = heapq.heappop(self._free)
        self._make_room(len(token_ids))
        self.params[seq] = params
        self.token_ids[seq, : len(token_ids)] = token_ids
        self.lengths[seq] = len(token_ids)
        self.prompt_lengths[seq] = prompt_length
        self._requests[seq] = _request_record(params, prompt_length)
        self._logprob_widths[seq] = 0 if params.top_logprobs is None else 1 + params.top_logprobs
        self._is_penalised[seq] = params.penalised
        self._num_counted[seq] = prompt_length
        self._add_adjustments(seq, params)
        keys = np.sort(token_keys(seq, _as_array(ending_ids)))
        self._ending_keys = np.insert(self._ending_keys, self._ending_keys.searchsorted(keys), keys)
        return seq

    def _add_adjustments(self, seq: int, params: SamplingParams) -> None:
        # The other penalties count only the output.
        if params.repetition_penalty != 1:
            prompt = self.token_ids[seq, : self.prompt_lengths[seq]]
            self._adjustments.flag(seq, prompt, records.IN_PROMPT)
        if params.min_tokens:
            self._adjustments.flag(seq, _as_array(params.stop_ids), records.STOP)
        if params.banned_ids:
            self._adjustments.flag(seq, _as_array(params.banned_ids), records.BANNED)
        if bias := params.logit_bias:
            self._adjustments.set_bias(seq, _as_array(bias), list(bias.values()))

    def remove(self, seq: int) -> None:
        del self.params[seq]
        self._adjustments.remove(seq)
        self._ending_keys = np.delete(self._ending_keys, slice(*key_ranges(self._ending_keys, seq)))
        heapq.heappush(self._free, seq)

    def append(self, seqs: Ints, token_ids: Ints, counts: Ints) -> None:
        """Commits tokens. `token_ids` is [seqs, longest], of which each has its first `counts`."""
        lengths = self.lengths[seqs]
        self._make_room(int(lengths.max(initial=0)) + token_ids.shape[1])
        # What lands past a sequence's new length is never read.
        self.token_ids[seqs[:, None], lengths[:, None] + np.arange(token_ids.shape[1])] = token_ids
        self.lengths[seqs] = lengths + counts

    def _make_room(self, length: int) -> None:
        if length > self.token_ids.shape[1]:
            self.token_ids = widened(self.token_ids, length, self.rows_in_use)

    def tokens(self, seq: int) -> Ints:
        return self.token_ids[seq, : self.lengths[seq]]

    def output(self, seq: int, start: int = 0) -> list[int]:
        """Returns a sequence's output, from its token `start` on."""
        output: list[int] = self.tokens(seq)[self.prompt_lengths[seq] + start :].tolist()
        return output

    def tokens_from(self, seqs: Ints, starts: Ints, count: int) -> Ints:
        """Returns [..., count] tokens: -1 before a sequence's start, and anything past its end."""
        positions = starts[..., None] + np.arange(count)
        inside = np.minimum(np.maximum(positions, 0), self.token_ids.shape[1] - 1)
        return np.where(positions < 0, -1, self.token_ids[seqs[..., None], inside])

    def ends_with(self, seqs: Ints, token_ids: Ints) -> Bools:
        """Returns which of the tokens would end their sequence."""
        keys = token_keys(seqs, token_ids)
        is_ending: Bools = self._ending_keys[self._ending_keys.searchsorted(keys)] == keys
        return is_ending

    def describe(
        self, seqs: Ints, trees: PackedTrees, vocab_size: int, masks: Masks | None = None
    ) -> SamplingBatch:
        """Lays out one call. It needs no logits, so it can run while the device computes them."""
        masks = masks or {}
        vocab_size = int(vocab_size)
        row_counts = trees.sizes + 1
        first_rows = starts_of(row_counts)
        rows = self._rows(seqs, trees, first_rows)
        requests = self._requests.take(seqs)
        requests["first_row"] = first_rows
        requests["rows"] = row_counts
        requests["top_k"] *= requests["top_k"] < vocab_size
        self._update_penalties(seqs, trees)
        if len(self._adjustments.entries):
            starts, ends = self._adjustments.ranges(seqs, vocab_size)
            requests["first_entry"] = starts
            requests["entries"] = ends - starts
        return SamplingBatch(
            inputs=self,
            seqs=seqs,
            trees=trees,
            masks=masks,
            vocab_size=vocab_size,
            first_rows=first_rows,
            logprob_widths=np.minimum(self._logprob_widths[seqs], 1 + vocab_size),
            requests=requests,
            rows=rows,
            entries=self._adjustments.entries,
            mask_bytes=_place_masks(masks, rows, first_rows, vocab_size),
        )

    def _rows(self, seqs: Ints, trees: PackedTrees, first_rows: Ints) -> NDArray[Any]:
        owners = np.arange(len(seqs)).repeat(trees.sizes + 1)
        rows = np.full(len(owners) * records.ROW.itemsize, -1, np.int8).view(records.ROW)
        rows["request"] = owners
        rows["position"] = self.lengths[seqs][owners]
        if len(trees.token_ids):
            is_guess = np.ones(len(rows), bool)
            is_guess[first_rows] = False
            rows["parent"][is_guess] = first_rows[owners[is_guess]] + 1 + trees.parents
            rows["token"][is_guess] = trees.token_ids
            rows["position"][is_guess] += 1 + trees.depths
        return rows

    def _update_penalties(self, seqs: Ints, trees: PackedTrees) -> None:
        """Counts the output since the last call, and gives every guess an entry, as the kernels need."""
        is_penalised = self._is_penalised[seqs]
        if not is_penalised.any():
            return
        penalised = seqs[is_penalised]
        owners, offsets = spread(self.lengths[penalised] - self._num_counted[penalised])
        owner_seqs = penalised[owners]
        new_tokens = self.token_ids[owner_seqs, self._num_counted[owner_seqs] + offsets]
        self._adjustments.count_output(owner_seqs, new_tokens)
        self._num_counted[penalised] = self.lengths[penalised]
        needs_entry = is_penalised.repeat(trees.sizes)
        self._adjustments.locate(
            seqs.repeat(trees.sizes)[needs_entry], trees.token_ids[needs_entry]
        )


def _as_array(token_ids: Collection[int]) -> Ints:
    return np.fromiter(token_ids, np.int64, len(token_ids))


def _request_record(params: SamplingParams, prompt_length: int) -> NDArray[Any]:
    record = np.zeros((), records.REQUEST)
    record["stops_masked_before"] = min(prompt_length + params.min_tokens, _MAX_INT32)
    record["wants_logprobs"] = params.top_logprobs is not None
    record["seed"] = params.seed
    record["choice"] = params.choice
    record["temperature"] = 0 if params.greedy else params.temperature
    record["top_k"] = 0 if params.greedy else min(params.top_k, _MAX_INT32)
    record["top_p"] = 1 if params.greedy else params.top_p
    record["min_p"] = params.min_p
    record["repetition_penalty"] = params.repetition_penalty
    record["frequency_penalty"] = params.frequency_penalty
    record["presence_penalty"] = params.presence_penalty
    return record


def _place_masks(
    masks: Masks, rows: NDArray[Any], first_rows: Ints, vocab_size: int
) -> NDArray[np.uint8]:
    """Joins the masks into one buffer, and points their rows at them."""
    size = -(-vocab_size // 8)
    joined = bytearray()
    for index, by_node in masks.items():
        for node, mask in by_node.items():
            if len(mask) < size:
                raise ValueError(f"a mask has {len(mask)} bytes for {vocab_size} tokens")
            rows["mask"][first_rows[index] + 1 + node] = len(joined)
            joined += mask[:size]
    return np.frombuffer(joined, np.uint8)
