"""Builds a grammar in llguidance's dialect of Lark, a rule at a time.

llguidance's lexer is greedy and never goes back: while any lexeme can take the next byte, the shorter
ones are lost. That explains how the text of a grammar is divided into lexemes.
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import Collection, Mapping

from llguidance import regex_to_lark

from draftwire_draft.text.chat.schemas import Schema, enforceable
from draftwire_engine.grammar import GrammarError

ANYTHING = "(?s:.*)"
# The processor time for writing one grammar. A schema's references can multiply the work without end.
MAX_WRITING_SECONDS = 0.7

_JSON_OPTIONS = {
    # Whitespace is bounded, since a model that may write any amount sometimes writes nothing else.
    "whitespace_pattern": r"[\x20\x0A\x09]{1,40}",
    # By default, a model that begins "\u00e9" is forced to write another character.
    "json_allow_general_unicode_escapes": True,
}
_BEST_EFFORT = {"lenient": True, "coerce_one_of": True}
_TERMINALS = r"""TEXT: /(?s:.*)/
GAP: /\n{1,2}/
"""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern)}/"


def either(*options: str | None) -> str:
    return f"({' | '.join(filter(None, options))})"


def _json(schema: Schema, options: Mapping[str, object]) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False)


class Rules:
    """Collects a grammar's rules. Each method returns an expression for use in another rule.

    A marker such as `<think>` can always be spelled out. If it is in `marker_ids`, it is also a
    special token, which a grammar must name by its id.

    Where a schema is followed with best effort, each doubtful keyword is noted in `doubts` as a
    grammar of its own. It is left out if that grammar is in `unenforceable`.
    """

    def __init__(self, marker_ids: Mapping[str, int], unenforceable: Collection[str] = ()) -> None:
        self.doubts: set[str] = set()
        self._marker_ids = marker_ids
        self._unenforceable = unenforceable
        self._lines: dict[str, str] = {}
        # The name of each rule and terminal, by its definition. Many tools need the same ones.
        self._names: dict[tuple[str, str, str], str] = {}
        self._deadline = time.thread_time() + MAX_WRITING_SECONDS

    def check_time(self) -> None:
        """Raises `GrammarError` if this grammar has taken too long to write."""
        if time.thread_time() > self._deadline:
            raise GrammarError(f"its grammar takes over {MAX_WRITING_SECONDS:g} s to write")

    def grammar(self, start: str) -> str:
        """Returns the whole grammar."""
        return "\n".join([f"start: {start}", *self._lines.values(), _TERMINALS])

    def reserve(self, prefix: str = "part") -> str:
        """Returns the name of a rule that `define` will add, and that may therefore refer to itself."""
        name = f"{prefix}{len(self._lines)}"
        self._lines[name] = ""
        return name

    def define(self, name: str, body: str, attributes: str = "") -> None:
        self._lines[name] = f"{name}{attributes}: {body}"

    def _add(self, prefix: str, body: str, attributes: str = "") -> str:
        self.check_time()
        key = (prefix, body, attributes)
        if key not in self._names:
            self._names[key] = self.reserve(prefix)
            self.define(self._names[key], body, attributes)
        return self._names[key]

    def rule(self, body: str, attributes: str = "") -> str:
        """Adds a rule, and returns its name."""
        return self._add("part", body, attributes)

    def terminal(self, body: str) -> str:
        """Adds a terminal, which is one lexeme, and returns its name."""
        return self._add("PART", body)

    def token(self, marker: str, before: str = "", after: str = "") -> str | None:
        """Matches the marker as a special token. Returns None if it is not one."""
        token_id = self._marker_ids.get(marker)
        return None if token_id is None else f"{before} <[{token_id}]> {after}".strip()

    def marker(self, marker: str) -> str:
        return either(literal(marker), self.token(marker))

    def marker_after_gap(self, marker: str) -> str:
        """Matches a marker after any newlines. It may be a special token that ordinary text follows."""
        token = next(filter(marker.startswith, self._marker_ids), marker)
        rest = literal(marker[len(token) :]) if token != marker else ""
        return either(self.terminal(f"GAP? {literal(marker)}"), self.token(token, "GAP?", rest))

    def text_up_to(self, marker: str, text: str = "TEXT") -> str:
        """Matches `text`, up to and including the first `marker`."""
        spelled = self.rule(f"{text} {literal(marker)}", "[lazy]")
        return either(spelled, self.token(marker, before=text))

    def sequence(self, text: str, placeholders: Mapping[str, str] | None = None) -> str:
        """Matches a text with markers in it. Each newline is optional, and a placeholder is a pattern."""
        expressions = {marker: self.marker(marker) for marker in self._marker_ids}
        expressions |= {name: regex(pattern) for name, pattern in (placeholders or {}).items()}
        expressions["\n"] = '"\\n"?'
        pieces = filter(None, re.split(f"({'|'.join(map(re.escape, expressions))})", text))
        return f"({' '.join(expressions.get(piece) or literal(piece) for piece in pieces) or literal('')})"

    def can_follow(self, keyword: Schema) -> bool:
        """Notes a schema of one doubtful keyword, and returns False once it is known not to compile."""
        lark = f"start: {_json(keyword, _BEST_EFFORT)}"
        self.doubts.add(lark)
        return lark not in self._unenforceable

    def json(self, schema: Schema, strict: bool = True) -> str:
        """Matches JSON that fits `schema`: wholly, or else as far as llguidance can enforce it."""
        if strict:
            return self.rule(_json(enforceable(schema), _JSON_OPTIONS))
        return self.rule(_json(enforceable(schema, self.can_follow), _JSON_OPTIONS | _BEST_EFFORT))
