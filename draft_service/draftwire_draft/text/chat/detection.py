"""Tells from a chat template how its model writes reasoning and tool calls."""

from __future__ import annotations

import re
from typing import Any

from draftwire.errors import InvalidFieldError
from draftwire_draft.text.chat.abilities import SAMPLE_TOOL
from draftwire_draft.text.chat.formats import harmony
from draftwire_draft.text.chat.formats.dialects import DIALECTS
from draftwire_draft.text.chat.formats.patterns import shows_call
from draftwire_draft.text.chat.reasoning import HARMONY, KNOWN_MARKERS, MARKERS_BY_NAME, Markers
from draftwire_draft.text.chat.tools import CALL_OPEN, ToolFormat

# How the two formats that have no dialect write the sample call.
_SAMPLE_CALLS = {
    ToolFormat.HERMES: re.compile(rf'{CALL_OPEN}\s*\{{\s*"name": "{SAMPLE_TOOL}",\s*"arguments"'),
    ToolFormat.LLAMA3: re.compile(rf'\{{"name": "{SAMPLE_TOOL}", "parameters": \{{"'),
}
# How a template that never prints a call, as SmolLM3's, tells the model to write one.
_HERMES_LESSON = re.compile(CALL_OPEN + r'\s*\{\s*"name":[^{}]*"arguments":')
# Phi-4-mini's template for tools teaches its opening, and leaves it out of earlier calls.
_PHI_LESSON = re.compile(r'functools\[\s*\{\s*"name":')


def reasoning_markers(tokenizer: Any, source: str, requested: str) -> Markers | None:
    """Returns the markers of --reasoning-format.

    For auto, those are the ones that the template mentions, or else those that are special tokens.
    """
    if requested != "auto":
        return {**MARKERS_BY_NAME, "harmony": HARMONY, "none": None}[requested]
    if harmony.CHANNEL in source and harmony.MESSAGE in source:
        return HARMONY
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
    special = {token.content for token in added if token.special}
    mentioned = [pair for pair in KNOWN_MARKERS if pair.open in source or pair.close in source]
    return next(iter(mentioned or filter(special.issuperset, KNOWN_MARKERS)), None)


def printed_format(rendered: str) -> ToolFormat | None:
    """Returns the format in which a rendered chat shows the sample call, if it is a known one."""
    for tool_format, pattern in _SAMPLE_CALLS.items():
        if pattern.search(rendered):
            return tool_format
    shown = (
        name for name, dialect in DIALECTS.items() if shows_call(dialect, rendered, SAMPLE_TOOL)
    )
    return next(shown, None)


def tool_format(
    requested: str, rendered: str, *, takes_tools: bool, prints_calls: bool, is_harmony: bool
) -> ToolFormat | None:
    """Returns the format of --tool-format. `rendered` is a chat with the sample tool and its call.

    Returns None if the template takes tools, and writes their calls in an unknown way.
    """
    if is_harmony != (requested == ToolFormat.HARMONY) and requested != "auto":
        raise InvalidFieldError("--tool-format", "harmony and the reasoning of harmony go together")
    if is_harmony:
        return ToolFormat.HARMONY
    printed = printed_format(rendered)
    # One name covers both of Mistral's formats, as it does in vLLM.
    if requested == ToolFormat.MISTRAL and printed == ToolFormat.MISTRAL_JSON:
        return printed
    if requested == ToolFormat.LLAMA3 and not takes_tools:
        raise InvalidFieldError("--tool-format", "llama3 needs a template that takes tools")
    if requested != "auto":
        return ToolFormat(requested)
    if not takes_tools:
        return printed if printed in DIALECTS else ToolFormat.HERMES
    if printed:
        return printed
    if not prints_calls and _HERMES_LESSON.search(rendered):
        return ToolFormat.HERMES
    return ToolFormat.PHI4_MINI if _PHI_LESSON.search(rendered) else None
