"""Guesses the text that a request's grammar forces, and rules out guesses that it forbids."""

from __future__ import annotations

import numpy as np

from draftwire_accept import InputBatch
from draftwire_accept.ragged import Ints
from draftwire_engine.grammar import Grammar
from draftwire_speculation.forest import Source
from draftwire_speculation.guess_trees import GuessTrees
from draftwire_speculation.proposer import ProposalContext
from draftwire_speculation.tree_kernels import LONGEST_MATCH


class GrammarStates:
    """Each sequence's grammar, kept level with its committed output."""

    def __init__(self, inputs: InputBatch) -> None:
        self._inputs = inputs
        self._states: dict[int, tuple[Grammar, int]] = {}

    def __bool__(self) -> bool:
        return bool(self._states)

    def __contains__(self, seq: int) -> bool:
        return seq in self._states

    def add(self, seq: int, grammar: Grammar | None) -> None:
        if grammar:
            self._states[seq] = (grammar.copy(), 0)

    def remove(self, seq: int) -> None:
        self._states.pop(seq, None)

    def after(self, seq: int, guessed: list[int]) -> Grammar:
        """Returns a copy of the grammar in its state after the output and then `guessed`."""
        grammar, num_followed = self._states[seq]
        committed = self._inputs.output(seq, start=num_followed)
        grammar.advance(committed)
        self._states[seq] = (grammar, num_followed + len(committed))
        return grammar.after(guessed)


class GrammarProposer:
    """It checks what the other text proposers added below the same nodes, so it must run last."""

    def __init__(self, inputs: InputBatch) -> None:
        self._grammars = GrammarStates(inputs)

    def add_sequence(self, seq: int, context: ProposalContext) -> bool:
        self._grammars.add(seq, context.grammar)
        return context.grammar is not None

    def remove_sequence(self, seq: int) -> None:
        self._grammars.remove(seq)

    def propose(self, trees: GuessTrees, nodes: Ints) -> None:
        if not self._grammars:
            return
        seqs = trees.seqs_of(nodes).tolist()
        states = {
            node: self._grammars.after(seq, trees.path_to(node))
            for node, seq in zip(nodes.tolist(), seqs, strict=True)
            if seq in self._grammars
        }
        if not states:
            return
        self._check_matches(trees, states)
        forced = []
        for node, state in states.items():
            room = trees.max_depths[trees.seqs_of(np.array(node))] - trees.nodes["depth"][node]
            if token_ids := _forced_tokens(state, room):
                forced.append((node, token_ids, LONGEST_MATCH))
        trees.add_listed_continuations(forced, Source.GRAMMAR)

    @staticmethod
    def _check_matches(trees: GuessTrees, states: dict[int, Grammar]) -> None:
        """Follows the matched text below `states`, and adds the state after each allowed token."""
        forbidden = []
        for seq in set(trees.seqs_of(np.array(list(states))).tolist()):
            tree = trees.tree(seq)
            for offset in tree["match_length"].nonzero()[0].tolist():
                node = trees.indices(seq)[offset]
                state = states.get(int(tree["parent"][offset]))
                if state is None or node in states:
                    continue
                token_id = int(tree["token_id"][offset])
                if state.allows(token_id):
                    states[node] = state.after([token_id])
                else:
                    forbidden.append(node)
        trees.forbid(np.array(forbidden, np.int64))


def _forced_tokens(state: Grammar, limit: int) -> list[int]:
    """Returns the next tokens, for as long as the grammar leaves no choice. It advances `state`."""
    token_ids: list[int] = []
    while len(token_ids) < limit and (token_id := state.forced()) is not None:
        token_ids.append(token_id)
        state.advance([token_id])
    return token_ids
