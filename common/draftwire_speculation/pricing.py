"""Whether a guess is worth its row in the target's pass. Both services apply the same rule.

Let p[i] be the probability that the i-th likeliest guess is accepted, t[n] the seconds of a pass with
n guesses, and r the tokens a second that the request gets now. Verifying n guesses has the surplus

    p[1] + ... + p[n] - r * (t[n] - t[0])

in tokens: what the guesses should add, less what their time would have yielded anyway. The best n is
the one with the largest surplus. Every n is tried, because t is not linear: it is flat while memory
limits a pass, and steps up at each tile or graph size.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from draftwire_accept.ragged import Floats, Ints

PRICED_GUESSES = 32
"""An outlook prices windows of up to this many guesses, which bounds an automatic window."""


@dataclass(frozen=True)
class Outlook:
    """What guesses cost at a verifier now."""

    pass_seconds: Floats  # element n: a pass in which each running request has n guesses
    tokens_per_second: float  # what each running request can expect
    running_requests: int

    @property
    def window_costs(self) -> Floats:
        """Element n is the cost, in tokens, of a window of n guesses."""
        costs: Floats = self.tokens_per_second * (self.pass_seconds - self.pass_seconds[0])
        return costs


def best_sizes(p_paths: Floats, costs: Floats) -> tuple[Ints, Floats]:
    """Returns the best number of guesses for each window, and its surplus.

    `p_paths` is [windows, n] and falls along each row. `costs` is [windows, n + 1], or [n + 1] for
    all of them, and element k is the cost in tokens of verifying k guesses.
    """
    surpluses = np.zeros((len(p_paths), p_paths.shape[1] + 1))
    p_paths.cumsum(axis=1, out=surpluses[:, 1:])
    surpluses -= costs
    return surpluses.argmax(axis=1), surpluses.max(axis=1)
