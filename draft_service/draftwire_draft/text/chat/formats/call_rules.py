"""Writes the grammar of a dialect's calls, and that of Harmony's messages."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from draftwire_draft.text.chat.formats.dialects import Dialect
from draftwire_draft.text.chat.formats.harmony import CHANNEL, CONSTRAIN, END, MESSAGE, START
from draftwire_draft.text.chat.formats.patterns import PLACEHOLDERS
from draftwire_draft.text.chat.lark import ANYTHING, Rules, either


def beginning_of_calls(dialect: Dialect, names: Iterable[str]) -> str:
    """Returns a pattern for how a reply begins if `DialectParser` could find a call in it."""
    if not dialect.is_whole_reply:
        return ANYTHING + re.escape(dialect.opening)
    pieces = (dialect.opening, dialect.after_name[0])
    opening, after_name = map(re.escape, pieces)
    any_name = "|".join(name.replace(".", r"\.") for name in names)
    return rf"\s*{opening}\s*({any_name})\s*{after_name}"


def dialect_calls(
    rules: Rules, dialect: Dialect, arguments: Mapping[str, str], prose: str | None, parallel: bool
) -> str:
    """Matches the calls of a reply.

    `arguments` has the expression of each tool's arguments, by name. `prose` is the terminal of the
    text that may come first, if any may.
    """

    def text(*forms: str) -> str:
        return either(*(rules.sequence(form, PLACEHOLDERS) for form in forms))

    def call(before_name: str) -> str:
        options = (
            f"{text(*(before_name + name + form for form in dialect.after_name))} {expression}"
            for name, expression in arguments.items()
        )
        return rules.rule(f"{either(*options)} {text(*dialect.after_arguments)}")

    if dialect.is_whole_reply:
        # As one lexeme with the name, the opening outlasts prose that begins in the same way.
        calls = call(dialect.opening + dialect.first)
    elif prose:
        calls = f"{rules.text_up_to(dialect.opening, prose)} {call(dialect.first)}"
    else:
        calls = f"{rules.marker_after_gap(dialect.opening)} {call(dialect.first)}"
    if parallel:
        calls += f" ({text(dialect.later)} {call('')})*"
    return f"{calls} {text(dialect.closing)} GAP?"


def harmony_reply(
    rules: Rules, arguments: Mapping[str, str], answer: str | None, allows_preamble: bool
) -> str:
    """Matches any reasoning, and then one call or `answer`. The model's turn ends with either."""
    text = rules.sequence
    content_type = f'" "? {text(CONSTRAIN)}? "json"?'
    channels = ("analysis", "commentary") if allows_preamble else ("analysis",)
    headers = either(*(text(CHANNEL + channel + MESSAGE) for channel in channels))
    earlier = rules.rule(f"{headers} {rules.text_up_to(END)} {text(START + 'assistant')}")
    endings = []
    for name, expression in arguments.items():
        recipient = f" to=functions.{name}"
        header = either(
            text(f"{CHANNEL}commentary{recipient}"), text(f"{recipient}{CHANNEL}commentary")
        )
        endings.append(f"{header} {content_type} {text(MESSAGE)} {expression}")
    if answer:
        endings.append(f"{text(CHANNEL + 'final')} {content_type} {text(MESSAGE)} {answer}")
    return f"{earlier}* {rules.rule(either(*endings))}"
