"""Keeps generated text from acting on the terminal."""

import re

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spells out control characters, other than tab and newline."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
