"""Turns a dialect's texts into regular expressions, which can also match a text that is still growing."""

from __future__ import annotations

import functools
from typing import NamedTuple

import regex

from draftwire_draft.text.chat.formats.dialects import ID, INDEX, Dialect
from draftwire_draft.text.chat.reasoning import MAX_HELD_SPACE
from draftwire_draft.text.chat.tools import NAME_CHARACTERS, NAME_PATTERN

# These are in the syntax that Python and llguidance have in common.
PLACEHOLDERS = {INDEX: "[0-9]{1,6}", ID: "[A-Za-z0-9]{1,32}"}
SPACE = rf"\s{{0,{MAX_HELD_SPACE}}}"
# A placeholder, a tag, a word in brackets, a word, or any other character.
_PIECE = regex.compile(r"\$\w+|<[^<>\s]+>|\[\w+\]|\w+|\S")

Pattern = regex.Pattern[str]


def loosely(text: str) -> str:
    """Returns a pattern for `text` with any whitespace before each of its pieces, and none at its end."""
    pieces = _PIECE.findall(text)
    return "".join(SPACE + PLACEHOLDERS.get(piece, regex.escape(piece)) for piece in pieces)


def _any_form(texts: tuple[str, ...]) -> str:
    return f"(?:{'|'.join(map(loosely, texts))})"


class Patterns(NamedTuple):
    """What may come at each point of a dialect. The group `name` is set if a call begins."""

    after_opening: Pattern
    after_arguments: Pattern
    after_call: Pattern


@functools.cache
def patterns_of(dialect: Dialect) -> Patterns:
    # If no text follows a name, only the next character shows that it has ended.
    ending = _any_form(dialect.after_name)
    if not dialect.after_name[0].strip():
        ending = f"(?=[^{NAME_CHARACTERS}])"
    name = f"{SPACE}(?P<name>{NAME_PATTERN}){ending}"
    closing = f"|{loosely(dialect.closing)}" if dialect.closing else ""
    return Patterns(
        regex.compile(loosely(dialect.first) + name),
        regex.compile(_any_form(dialect.after_arguments)),
        regex.compile(loosely(dialect.later) + name + closing),
    )


def shows_call(dialect: Dialect, text: str, name: str) -> bool:
    """Returns whether `text` has the beginning of a call of `name` in this dialect."""
    pattern = regex.escape(dialect.opening) + patterns_of(dialect).after_opening.pattern
    return any(match["name"] == name for match in regex.finditer(pattern, text))
