"""Whether a guess is worth its row in the target's pass. Both services apply the same rule.

Let p[i] be the probability that the i-th likeliest guess is accepted, t[n] the seconds of a pass with
n guesses, and r the tokens a second that the request gets now. Verifying n guesses has the surplus

    p[1] + ... + p[n] - r * (t[n] - t[0])

in tokens: what the guesses should add, less what their time would have yielded anyway. The best n is
the one with the largest surplus. Every n is tried, because t is not linear: it is flat while memory
limits a pass, and steps up at each tile or graph size.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from draftwire_accept.ragged import Floats

PRICED_GUESSES = 32
"""An outlook prices windows of up to this many guesses, which bounds an automatic window."""

FEW_STREAMS = 8
"""Up to so many streams, the drafter fills a pass by drafting ahead. With more, two groups take turns.

Drafting ahead shortens a round only if it has covered the outcome of every stream in the pass.
"""


@dataclass(frozen=True)
class Outlook:
    """What guesses cost at a verifier now."""

    # Element n: a pass and the host's work around it, if each running request has n guesses.
    step_seconds: Floats
    tokens_per_second: float  # what each running request can expect
    running_requests: int
    # The guesses a pass that the verifier's own draft head gets right, and the time that it takes.
    # Both are 0 if it has none, or the head is resting.
    head_tokens: float = 0.0
    head_seconds: float = 0.0

    @property
    def head_speedup(self) -> float:
        """What the head gains over plain decoding by itself, which a draft model has to beat."""
        if not self.head_tokens:
            return 1.0
        guesses = min(math.ceil(self.head_tokens) + 1, PRICED_GUESSES)
        seconds = self.step_seconds[guesses] + self.head_seconds
        return max(1.0, float((1 + self.head_tokens) * self.step_seconds[0] / seconds))

    @property
    def window_costs(self) -> Floats:
        """Element n is the cost, in tokens, of a window of n guesses."""
        costs: Floats = self.tokens_per_second * (self.step_seconds - self.step_seconds[0])
        return costs


def best_size(p_paths: Floats, costs: Floats) -> int:
    """Returns the number of guesses with the largest surplus.

    `p_paths` falls. `costs` has one element more, and element k is the cost in tokens of k guesses.
    """
    surpluses = -costs
    surpluses[1:] += p_paths.cumsum()
    return int(surpluses.argmax())
