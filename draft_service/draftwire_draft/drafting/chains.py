"""Chooses how many steps a chain gets, before any of its tokens is known.

It is the rule in `draftwire_speculation.pricing`, with every first choice taken to be as likely as the
model's first choices have been.
"""

from __future__ import annotations

import numpy as np

from draftwire_accept.ragged import Bools, Floats, Ints
from draftwire_speculation.jit import FloatTable
from draftwire_speculation.nodes import Nodes


def chain_steps(
    tips: Nodes,
    window_costs: FloatTable,
    max_steps: Ints,
    is_fixed: Bools,
    acceptance: float,
    waiting_costs: Floats,
) -> Ints:
    """Returns the number of steps for the chain below each tip, which is at least 1.

    `waiting_costs[n - 1]` is the tokens that the whole batch loses while n steps run. A fixed window's
    chain is as long as its size allows, and the others may use the steps that it takes anyway.
    """
    steps = np.arange(1, len(waiting_costs) + 1)
    depths = np.minimum(tips["depth"][:, None] + np.append(0, steps), window_costs.shape[1] - 1)
    costs = np.take_along_axis(window_costs, depths, axis=1)  # [tips, 1 + steps]
    tokens = tips["p_path"][:, None] * (acceptance**steps).cumsum()
    is_allowed = (steps <= max_steps[:, None]) & np.isfinite(costs[:, 1:])
    row_costs = np.subtract(costs[:, 1:], costs[:, :1], np.zeros(tokens.shape), where=is_allowed)
    surpluses = np.where(is_allowed, tokens - row_costs, -np.inf)  # [tips, steps]

    best_within = np.maximum.accumulate(surpluses.clip(min=0), axis=1)
    longest = int((best_within[~is_fixed].sum(0) - waiting_costs).argmax()) + 1
    fixed_steps = np.maximum(is_allowed.sum(1), 1)
    longest = max(longest, int(fixed_steps[is_fixed].max(initial=1)))
    chosen: Ints = np.where(is_fixed, fixed_steps, surpluses[:, :longest].argmax(1) + 1)
    return chosen
