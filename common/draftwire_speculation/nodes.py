"""The record of one node in a growing tree of guesses."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftwire_speculation.calibration import NUM_FEATURES

NODE = np.dtype(
    [
        ("token_id", np.int64),
        # Links are indices into the array of all nodes, or -1. A parent comes before its children.
        ("parent", np.int64),
        ("first_child", np.int64),
        ("next_sibling", np.int64),
        # 0 for a root, which is the last committed token.
        ("depth", np.int64),
        # The length of the earlier text that suggests the token, or 0 if none does.
        ("match_length", np.int64),
        # Its slot in the draft model's cache, counted from the end of the committed tokens, or -1.
        ("cache_offset", np.int64),
        # The evidence for the token, and the odds that the calibration gives that evidence.
        ("features", np.float32, (NUM_FEATURES,)),
        ("odds", np.float64),
        # The probability that it is accepted if its parent is, and together with all its ancestors.
        ("p_given_parent", np.float64),
        ("p_path", np.float64),
        # The `Source` that added it.
        ("source", np.uint8),
        # The token would end the request, so nothing follows it.
        ("ends", np.bool_),
        # The request's grammar does not allow it.
        ("forbidden", np.bool_),
        # A model has ranked the tokens that may follow it.
        ("expanded", np.bool_),
        # The proposers that read text have been asked what may follow it.
        ("looked_up", np.bool_),
        # It is in the newest window that was sent.
        ("offered", np.bool_),
        # The running pass is expected to verify it.
        ("in_pass", np.bool_),
    ],
    align=True,
)

Nodes = NDArray[Any]
"""[sequences * width] of NODE. A sequence's tree begins at `seq * width`, with its root."""
