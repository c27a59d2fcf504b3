"""The head's candidates, and the model that turns their scores into probabilities of acceptance.

As for a draft model (`draftwire_speculation.calibration`), it is a softmax over a node's children and
"none of them", which takes a step of gradient descent after each pass.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from draftwire_accept.ragged import Bools, Floats, Ints
from draftwire_speculation.calibration import STARTING_WEIGHTS
from draftwire_speculation.forest import Forest, Source

CANDIDATES = 4
"""How many tokens the head ranks below each node."""

# The features of a candidate. DSpark's confidence is one more opinion, whose weight is learnt.
_CONSTANT, _NOISY_LOGPROB, _IS_FIRST, _LOG_DEPTH, _CONFIDENCE = range(5)
_STARTING_WEIGHTS = (STARTING_WEIGHTS.constant, STARTING_WEIGHTS.noisy_logprob, 0.0, 0.0, 0.0)
# No feature is larger than this, so that one hot request cannot throw the weights that all share.
_FEATURE_BOUND = 8.0
_MAX_SCORE = 50.0
_LEARNING_RATE = 0.02
# A batch's gradient is scaled down to that of this many tokens, or a step could overshoot.
_MAX_TOKENS_A_STEP = 16
# Two weights begin with Newton's steps, which for a logistic are at least four times the gradient. So
# a few tokens show that a head is useless, or that its first choice is nearly always right.
_QUICK = [_CONSTANT, _IS_FIRST]
_NEWTON_FACTOR = 4.0
_PRIOR_TOKENS = 4
# At these the head offers next to nothing, and going lower would only delay its return.
_LOWEST_WEIGHTS = (-5.0, -1.0)


class Ranking(NamedTuple):
    """What the head expects after each of some nodes."""

    token_ids: Ints  # [nodes, CANDIDATES], the best first
    noisy_logprobs: Floats  # [nodes, CANDIDATES]; minus infinity where there is no candidate
    confidences: Floats | None = None  # [nodes], as log-odds


@dataclass(kw_only=True)
class Candidates(Forest):
    """Trees of all that the head has ranked, most of which is never verified."""

    p_paths: Floats
    features: Floats  # [nodes, features]

    @staticmethod
    def none() -> Candidates:
        features = np.zeros((0, len(_STARTING_WEIGHTS)))
        return Candidates(**vars(Forest.empty()), p_paths=np.zeros(0), features=features)

    def as_forest(self, nodes: Ints) -> Forest:
        """Returns some of the nodes, without what only the head needs."""
        columns = (self.tree_ids, self.parents, self.token_ids, self.depths, self.p_given_parent)
        return Forest(*columns, self.sources).take(nodes)


class Calibration:
    """Gives candidates their probabilities, and learns from the tokens that the target chose."""

    def __init__(self) -> None:
        self._weights = np.array(_STARTING_WEIGHTS)
        self._tokens_seen = 0

    def doubt(self) -> None:
        """Learns quickly again, as the text may have changed since the head last ran."""
        self._tokens_seen = min(self._tokens_seen, 4 * _PRIOR_TOKENS)

    def add_level(
        self, trees: Candidates, tree_ids: Ints, parents: Ints, depth: int, ranking: Ranking
    ) -> None:
        """Adds a ranking's candidates below `parents`, which are -1 at a depth of 0."""
        features = np.zeros((*ranking.token_ids.shape, len(self._weights)))
        features[..., _CONSTANT] = 1
        features[..., _NOISY_LOGPROB] = ranking.noisy_logprobs
        features[:, 0, _IS_FIRST] = 1
        features[..., _LOG_DEPTH] = math.log1p(depth)
        if ranking.confidences is not None:
            features[..., _CONFIDENCE] = np.nan_to_num(ranking.confidences)[:, None]
        features = features.clip(-_FEATURE_BOUND, _FEATURE_BOUND)
        exists = ranking.noisy_logprobs > -np.inf
        odds = exists * np.exp(np.minimum(features @ self._weights, _MAX_SCORE))
        p_given_parent = (odds / (1 + odds.sum(axis=1, keepdims=True)))[exists]
        rows = exists.nonzero()[0]
        level = Candidates(
            tree_ids[rows],
            parents[rows],
            ranking.token_ids[exists],
            np.full(len(rows), depth),
            p_given_parent,
            np.full(len(rows), int(Source.HEAD)),
            p_paths=p_given_parent * (trees.p_paths[parents[rows]] if depth else 1),
            features=features[exists],
        )
        trees.extend(level)

    def learn(self, trees: Candidates, paths: Ints, lengths: Ints) -> tuple[Bools, Bools]:
        """Compares the trees with the tokens that were committed, whether or not they were verified.

        `paths` is [trees, longest], of which each tree has its first `lengths`. Returns which nodes
        were right, and for each token that the head had ranked whether its first choice was.
        """
        is_known = trees.depths < lengths[trees.tree_ids]
        is_right = is_known & trees.agrees_with(paths, lengths)
        is_judged = is_known & ((trees.parents < 0) | is_right[trees.parents])
        features = trees.features[is_judged]
        first_was_right = is_right[is_judged][features[:, _IS_FIRST] > 0]
        if tokens := len(first_was_right):
            self._tokens_seen += tokens
            rates = np.full(
                len(self._weights), _LEARNING_RATE * min(1, _MAX_TOKENS_A_STEP / tokens)
            )
            newton_rate = _NEWTON_FACTOR / (_PRIOR_TOKENS + self._tokens_seen)
            rates[_QUICK] = np.maximum(rates[_QUICK], newton_rate)
            errors = is_right[is_judged] - trees.p_given_parent[is_judged]
            self._weights += rates * (errors @ features)
            self._weights[_QUICK] = np.maximum(self._weights[_QUICK], _LOWEST_WEIGHTS)
        return is_right, first_was_right
