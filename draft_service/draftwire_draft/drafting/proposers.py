"""The draft service's proposers, and the trees that they grow together."""

from __future__ import annotations

import secrets
from dataclasses import replace

from draftwire_accept.ragged import Bools, Ints
from draftwire_draft.drafting import shaping
from draftwire_draft.drafting.policy import SURE_GUESS
from draftwire_draft.drafting.records import DraftRequest
from draftwire_draft.drafting.streams import Streams
from draftwire_engine.runner import Runner
from draftwire_serving.config import DraftConfig
from draftwire_speculation.guess_trees import GuessTrees
from draftwire_speculation.proposer import Proposer
from draftwire_speculation.proposers.draft_chains import model_proposer
from draftwire_speculation.proposers.grammar import GrammarProposer
from draftwire_speculation.proposers.history import HistoryProposer
from draftwire_speculation.proposers.lookup import LookupProposer
from draftwire_speculation.proposers.prediction import PredictionProposer

# The text proposers are not asked about a node that is less likely than this.
_TEXT_FLOOR = 0.1


class Proposers:
    """Holds the proposers, and the trees that they add to.

    The text proposers are known only by the `Proposer` interface. The draft model is one too, but its
    steps take time and its cache is scarce, so `Rounds` and `ModelCache` also manage it directly.
    """

    def __init__(self, config: DraftConfig, runner: Runner | None, streams: Streams) -> None:
        inputs = streams.inputs
        self.trees = GuessTrees(inputs, config.max_branches)
        self.model = model_proposer(runner, inputs) if runner else None
        # These cost next to nothing, so they are asked about every likely node. A new proposer of
        # that kind goes in this list, ahead of the grammar's, which checks what the others added.
        self._from_text: list[Proposer] = [PredictionProposer(inputs)]
        if config.lookup:
            self._from_text.append(LookupProposer(inputs))
        if config.history_lookup:
            self._from_text.append(HistoryProposer(inputs, config.or_default("history_size")))
        self._from_text.append(GrammarProposer(inputs))
        self._streams = streams
        self._prefix_caching = config.prefix_caching

    def add_sequence(self, seq: int, request: DraftRequest) -> None:
        context = request.context
        self.trees.add_sequence(seq, request.ending_ids)
        if self.model:
            # Without prefix caching, no other request can have its salt.
            salt = context.cache_salt if self._prefix_caching else secrets.token_hex(16)
            self.model.add_sequence(seq, replace(context, cache_salt=salt))
        can_guess = [proposer.add_sequence(seq, context) for proposer in self._from_text]
        self._streams.reads_text[seq] = any(can_guess)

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
