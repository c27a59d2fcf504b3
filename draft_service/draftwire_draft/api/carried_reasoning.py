"""Packs reasoning into the opaque strings that some clients send back in place of its text.

The service keeps no replies, so the string must carry the reasoning itself. It is not encrypted.
"""

from __future__ import annotations

import base64
from contextlib import suppress

_PREFIX = "draftwire:"


def pack(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def unpack(packed: str) -> str:
    """Returns the reasoning, or an empty string if another provider packed it."""
    if packed.startswith(_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(packed.removeprefix(_PREFIX)).decode()
    return ""
