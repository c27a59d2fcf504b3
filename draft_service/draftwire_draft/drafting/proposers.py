"""The draft service's proposers, and the trees that they grow together."""

from __future__ import annotations

import numpy as np

from draftwire_accept.ragged import Bools, Ints
from draftwire_draft.drafting import shaping
from draftwire_draft.drafting.policy import SURE_GUESS
from draftwire_draft.drafting.records import DraftRequest
from draftwire_draft.drafting.streams import Status, Streams
from draftwire_engine.cache.blocks import BLOCK_SLOTS
from draftwire_engine.runner import Runner
from draftwire_serving.config import DraftConfig
from draftwire_speculation.guess_trees import GuessTrees
from draftwire_speculation.proposer import Proposer
from draftwire_speculation.proposers.draft_model import DraftModelProposer
from draftwire_speculation.proposers.grammar import GrammarProposer
from draftwire_speculation.proposers.lookup import LookupProposer
from draftwire_speculation.proposers.prediction import PredictionProposer

# The text proposers are not asked about a node that is less likely than this.
_TEXT_FLOOR = 0.1
# The blocks that a request leaves free for guesses when it takes its share of the model's cache.
_TREE_BLOCKS = 2


class Proposers:
    """Asks the proposers for guesses, and shares out the draft model's cache."""

    def __init__(self, config: DraftConfig, runner: Runner | None, streams: Streams) -> None:
        inputs = streams.inputs
        self.trees = GuessTrees(inputs, config.max_branches)
        self.model = DraftModelProposer(runner, inputs) if runner else None
        # These cost next to nothing, so they are asked about every likely node. A new proposer of
        # that kind goes in this list, ahead of the grammar's, which checks what the others added.
        self._from_text: list[Proposer] = [
            PredictionProposer(inputs),
            *([LookupProposer(inputs)] if config.lookup else []),
            GrammarProposer(inputs),
        ]
        self._streams = streams

    def add_sequence(self, seq: int, request: DraftRequest) -> None:
        context = request.context
        self.trees.add_sequence(seq, request.ending_ids)
        can_guess = [proposer.add_sequence(seq, context) for proposer in self._from_text]
        self._streams.reads_text[seq] = any(can_guess)
        if self.model:
            self.model.add_sequence(seq, context)

    def remove_sequence(self, seq: int) -> None:
        for proposer in self._from_text:
            proposer.remove_sequence(seq)
        if self.model:
            self.model.remove_sequence(seq)

    def start_over(self, seqs: Ints) -> None:
        """Forgets the guesses and the model's cache for sequences whose last step failed halfway."""
        for seq in seqs.tolist():
            self.trees.clear(seq)
            if self.model:
                self.model.tables.release(seq)

    def propose_from_text(self, seqs: Ints) -> None:
        """Asks the text proposers about every likely node that they have not seen."""
        nodes = self.trees.take_unseen(seqs, self._streams.reads_text, _TEXT_FLOOR)
        if len(nodes):
            for proposer in self._from_text:
                proposer.propose(self.trees, nodes)

    def is_copying(self, seqs: Ints) -> Bools:
        """Returns where the text alone is nearly sure of the next token, so the model can sit out."""
        return shaping.is_copying(self.trees.nodes, self.trees.sizes, seqs, SURE_GUESS)

    def reserve(self, model: DraftModelProposer, seqs: Ints) -> Ints:
        """Gives the committed tokens blocks in the model's cache, and returns the `seqs` that got them."""
        tables = model.tables
        lengths = self._streams.inputs.lengths
        wanted = -(-lengths[seqs] // BLOCK_SLOTS) - tables.num_blocks[seqs]
        if wanted.max(initial=0) <= 0 and tables.allocator.available >= _TREE_BLOCKS * len(seqs):
            return seqs
        is_starting = self._streams.have_status(seqs, Status.STARTING)
        self._free_blocks(model, int(np.maximum(wanted + _TREE_BLOCKS, 0)[~is_starting].sum()))

        has_room = tables.num_blocks[seqs] > 0
        has_room[has_room] = tables.grow(seqs[has_room], lengths[seqs[has_room]])
        for index in (~has_room).nonzero()[0]:
            seq = int(seqs[index])
            self._release(model, seq)
            # One that is starting leaves more, or it would return at once after giving way.
            headroom = 2 * _TREE_BLOCKS + 1 if is_starting[index] else _TREE_BLOCKS
            has_room[index] = tables.open(seq, headroom)
        return seqs[has_room]

    def _free_blocks(self, model: DraftModelProposer, count: int) -> None:
        """Takes blocks from the requests that are still starting, or are not using the model."""
        allocator = model.tables.allocator
        if allocator.available >= count:
            return
        streams = self._streams
        is_idle = (streams.status == Status.STARTING) | ~streams.uses_model
        idle = (is_idle & (model.tables.num_blocks > 0)).nonzero()[0]
        # Request ids rise, so the youngest gives way first.
        for seq in idle[(-streams.request_ids[idle]).argsort()].tolist():
            self._release(model, seq)
            if allocator.available >= count:
                break

    def _release(self, model: DraftModelProposer, seq: int) -> None:
        model.tables.release(seq)
        self.trees.tree(seq)["cache_offset"] = -1
