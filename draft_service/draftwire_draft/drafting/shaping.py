"""Which guesses to grow, and which to send. It mirrors the verifier's rule for spending rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from draftwire_draft.drafting.stream import Stream
from draftwire_speculation.guess_tree import Guess
from draftwire_speculation.forest import MAX_NODES, worthwhile

_STEP_ROWS, _AHEAD_STEP_ROWS = 3, 6
_GOOD_GUESS = 0.9  # the confidence of a model's guess that turns out well
_AHEAD_FLOOR = 0.01


class Growth(NamedTuple):
    guesses: list[Guess]  # to run through the model
    gain: float  # in expected tokens


def _count(stream: Stream, chances: Sequence[float]) -> int:
    if stream.node_limit is not None:
        return min(stream.node_limit, len(chances))
    return worthwhile(chances, stream.outlook.pass_seconds, stream.outlook.tokens_per_second)


def surplus(stream: Stream, chances: Sequence[float]) -> float:
    """The tokens that the best window of these nodes adds, less the worth of its rows' time."""
    count, outlook = _count(stream, chances), stream.outlook
    if stream.node_limit is not None:
        return sum(chances[:count])
    seconds = outlook.pass_seconds[count] - outlook.pass_seconds[0]
    return sum(chances[:count]) - outlook.tokens_per_second * seconds


def window_below(stream: Stream, top: Guess) -> list[Guess]:
    """What a pass would verify if `top` were the last committed token."""
    likeliest = top.likeliest()
    return likeliest[: _count(stream, [guess.chance / top.chance for guess in likeliest])]


def next_growth(stream: Stream, deepest: int, acceptance: float) -> Growth:
    """The nodes whose children could enter the window, and what asking the model should gain.

    A node that the lookup already continues with confidence has little to gain, so the model rests
    while the lookup keeps hitting.
    """
    tree = stream.tree
    likeliest = tree.root.likeliest()
    chances = [guess.chance for guess in likeliest]
    window = likeliest[: _count(stream, chances)]
    hopes = []
    for guess in (tree.root, *window):
        if not guess.expanded and tree.is_open(guess) and len(guess.path) <= deepest:
            covered = sum(child.confidence for child in guess.children.values())
            hopes.append((guess.chance * (1 - covered) * _GOOD_GUESS, guess))
    hopes.sort(key=lambda hope: -hope[0])

    before, chosen, gain = surplus(stream, chances), [], 0.0
    for hope, guess in hopes[:_STEP_ROWS]:
        chances = sorted((*chances, hope), reverse=True)
        if (total := surplus(stream, chances) - before) > gain or len(window) < (
            stream.node_limit or 0
        ):
            chosen.append(guess)
            gain = total
    return Growth(chosen, gain * acceptance / _GOOD_GUESS)


def ahead_growth(stream: Stream, deepest: int) -> list[Guess]:
    """The likeliest unexpanded nodes anywhere, below the running pass's possible outcomes too."""
    tree, chosen = stream.tree, list[Guess]()
    likeliest = tree.root.likeliest()
    if sum(guess.expanded for guess in likeliest) >= MAX_NODES - _AHEAD_STEP_ROWS:
        return chosen
    for guess in (tree.root, *likeliest):
        if guess.chance < _AHEAD_FLOOR or len(chosen) == _AHEAD_STEP_ROWS:
            break
        if not guess.expanded and tree.is_open(guess) and len(guess.path) <= deepest:
            chosen.append(guess)
    return chosen


def ahead_window(stream: Stream, worth_of_waiting: float) -> list[Guess]:
    """The running pass's nodes, then a window for each of its likely outcomes.

    A usable node ends the verifier's wait, so an outcome's window is sent only if its surplus is at
    least that of a fresh window, less the time that the verifier would wait for one.
    """
    alive = set(stream.tree.root.descendants())
    window = [guess for guess in stream.verifying if guess in alive]
    verified = set(window)
    outcomes = [
        c
        for guess in (stream.tree.root, *window)
        for c in guess.children.values()
        if c not in verified
    ]
    for outcome in sorted(outcomes, key=lambda guess: -guess.chance):
        if outcome.chance < _AHEAD_FLOOR:
            break
        below = window_below(stream, outcome)
        worth = surplus(stream, [guess.chance / outcome.chance for guess in below])
        if below and worth >= worth_of_waiting and len(window) + len(below) < MAX_NODES:
            window += [outcome, *below]
    return window
