"""The records of csrc/layout.h, field for field, as numpy types."""

from __future__ import annotations

import numpy as np

REQUEST = np.dtype(
    [
        ("first_row", "i4"),
        ("rows", "i4"),
        ("first_entry", "i4"),
        ("entries", "i4"),
        ("stops_masked_before", "i4"),
        ("top_k", "i4"),
        ("wants_logprobs", "i4"),
        ("seed", "u8"),
        ("choice", "u4"),
        ("temperature", "f4"),
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("repetition_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("presence_penalty", "f4"),
    ]
)
ROW = np.dtype(
    [("request", "i4"), ("parent", "i4"), ("token", "i4"), ("position", "i4"), ("mask", "i4")]
)
ENTRY = np.dtype([("token", "i4"), ("flags", "i4"), ("output_count", "i4"), ("bias", "f4")])
SCORED = np.dtype([("score", "f4"), ("token", "i4")])

# The flags of an entry.
IN_PROMPT = 1
STOP = 2
BANNED = 4
