"""The interface of everything that guesses tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from draftwire_accept.ragged import Ints
from draftwire_engine.grammar import Grammar
from draftwire_speculation.guess_trees import GuessTrees


@dataclass(frozen=True)
class ProposalContext:
    """What a request brings for the proposers, besides its tokens and sampling parameters."""

    vocab_size: int  # the target's
    cache_salt: str = ""
    grammar: Grammar | None = None  # in its state before any output
    prediction: Sequence[int] = ()  # tokens that the caller expects in the reply


class Proposer(Protocol):
    """Adds guesses to the trees of a batch.

    A sequence is known by `seq`, its index in the `InputBatch` that holds its tokens. A proposer only
    states its evidence for each guess. `GuessTrees` merges the proposers' guesses and gives each a
    probability, and the caller decides which of them are worth verifying. No proposer can change the
    output, since the target checks every guess.
    """

    def add_sequence(self, seq: int, context: ProposalContext) -> bool:
        """Starts following a sequence. Returns whether this proposer can ever guess for it."""

    def remove_sequence(self, seq: int) -> None:
        """Frees what was kept for a sequence. All its tokens can still be read during the call."""

    def propose(self, trees: GuessTrees, nodes: Ints) -> None:
        """Adds guesses below `nodes`, through `trees.add_candidates` or `trees.add_continuations`."""
