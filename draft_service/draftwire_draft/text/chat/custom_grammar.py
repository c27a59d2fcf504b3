"""Reads a caller's own grammar, which is in GBNF or in llguidance's Lark syntax."""

from __future__ import annotations

from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from draftwire.errors import InvalidFieldError

_FIELD = "structure.grammar"
# llguidance converts GBNF in Python, in time that can grow with the size times the number of rules.
_MAX_GBNF_LENGTH = 32 << 10
_MAX_GBNF_RULES = 512


def as_lark(grammar: str) -> str:
    """Returns the grammar in Lark's syntax. Raises `InvalidFieldError` if it is in neither."""
    grammar = grammar.removeprefix("\ufeff")
    # Without blank lines, the search for a start rule takes linear time.
    if is_lark_syntax("\n".join(filter(str.strip, grammar.split("\n")))):
        return grammar
    if len(grammar) > _MAX_GBNF_LENGTH or grammar.count("::=") > _MAX_GBNF_RULES:
        problem = f"GBNF may have {_MAX_GBNF_LENGTH} characters and {_MAX_GBNF_RULES} rules"
        raise InvalidFieldError(_FIELD, problem)
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:
        # The converter raises a plain Exception.
        problem = f"it has no Lark rule named start, and is not GBNF: {error}"
        raise InvalidFieldError(_FIELD, problem) from None
