"""One stream's growing tree of guesses. The model and the lookup both add to it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from draftwire_accept import Candidate
from draftwire_speculation.calibration import Calibration, Evidence
from draftwire_speculation.proposers.hints import Hints
from draftwire_speculation.tree import Tree

_NEGLIGIBLE = 0.004


@dataclass(eq=False, slots=True)
class Guess:
    """It has no link to its parent, so a discarded tree holds no cycle and is freed at once."""

    path: tuple[int, ...]  # the tokens from the root down to this one
    confidence: float = 1.0  # given its parent
    chance: float = 1.0  # that the whole path is accepted
    evidence: Evidence = field(default_factory=Evidence)  # about its children
    children: dict[int, Guess] = field(default_factory=dict)

    @property
    def expanded(self) -> bool:
        return self.evidence.candidates is not None

    def descendants(self) -> Iterator[Guess]:
        """Parents come before their children."""
        stack = list(self.children.values())
        while stack:
            guess = stack.pop()
            yield guess
            stack += guess.children.values()

    def likeliest(self) -> list[Guess]:
        """The descendants by falling chance. The sort is stable, so parents still come first."""
        return sorted(self.descendants(), key=lambda guess: -guess.chance)


def as_tree(guesses: Sequence[Guess]) -> Tree:
    """Each guess's parent must be the root, or come before it."""
    index_of = {guess.path: index for index, guess in enumerate(guesses)} | {(): -1}
    return Tree(
        [guess.path[-1] for guess in guesses],
        [index_of[guess.path[:-1]] for guess in guesses],
        [guess.confidence for guess in guesses],
    )


class GuessTree:
    def __init__(
        self,
        calibration: Calibration,
        hints: Hints | None,
        ending_ids: frozenset[int],
        max_branches: int,
    ) -> None:
        self.root = Guess(())
        self.max_depth = 0
        self._calibration, self.hints = calibration, hints
        self._ending_ids, self._max_branches = ending_ids, max_branches

    def is_open(self, guess: Guess) -> bool:
        """Whether a guess after this one could become output."""
        return len(guess.path) < self.max_depth and not (
            guess.path and guess.path[-1] in self._ending_ids
        )

    def ancestry(self, guess: Guess) -> list[Guess]:
        """From the root's child down to `guess`."""
        line = [self.root]
        for token in guess.path:
            line.append(line[-1].children[token])
        return line[1:]

    def advance(self, token_ids: Sequence[int]) -> list[bool]:
        """Moves the root past committed tokens, and returns whether each first guess was right.

        A guess teaches whether or not it reached the verifier in time: late is not wrong.
        """
        hits = []
        root = self.root
        for token in token_ids:
            self._calibration.learn(root.evidence, token)
            if (candidates := root.evidence.candidates) is not None:
                hits.append(bool(candidates) and candidates[0].token_id == token)
            root = root.children.get(token) or Guess(())
        root.path, root.chance = (), 1.0
        for guess in root.descendants():
            guess.path = guess.path[len(token_ids) :]
        self.root = root
        return hits

    def refresh(self, max_depth: int) -> None:
        """Brings chances and lookups up to date, from the root down."""
        self.max_depth = max_depth
        if self.hints:
            self.hints.catch_up()
        self._update(self.root)

    def expand(self, ranked: Mapping[Guess, Sequence[Candidate]]) -> None:
        """All evidence goes in first, or a node could be pruned and then made a second time."""
        for guess, candidates in ranked.items():
            guess.evidence = Evidence(candidates, guess.evidence.match)
        for guess in ranked:
            self._update(guess)

    def _update(self, top: Guess) -> None:
        stack = [top]
        while stack:
            guess = stack.pop()
            if not self.is_open(guess):
                guess.children = {}
                continue
            if self.hints and not guess.evidence.match:
                guess.evidence = Evidence(guess.evidence.candidates, self.hints.after(guess.path))
            ranked = sorted(
                self._calibration.confidences(guess.evidence).items(), key=lambda item: -item[1]
            )
            children = {}
            for rank, (token, confidence) in enumerate(ranked[: self._max_branches]):
                chance = guess.chance * confidence
                # The model's best guess always stays, so that a fixed window can be filled.
                if chance >= _NEGLIGIBLE or (rank == 0 and guess.expanded):
                    child = children[token] = guess.children.get(token) or Guess(
                        (*guess.path, token)
                    )
                    child.confidence, child.chance = confidence, chance
            guess.children = children
            stack += children.values()
