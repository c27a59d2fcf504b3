"""The records of a prompts file, and the names that their fields go by."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

# The names of a prompt's text, in tiers. A name in one tier takes precedence over later tiers.
_TEXT_TIERS = (("prompt",), ("instruction",), ("question", "query", "input", "text"), ("problem",))
TEXT_NAMES = tuple(name for tier in _TEXT_TIERS for name in tier)
CHAT_NAMES = ("messages", "conversations", "conversation", "turns")
PROMPT_NAMES = (*CHAT_NAMES, *TEXT_NAMES)
# The material that an instruction or a question is about, in the order in which it is appended.
MATERIAL_NAMES = ("input", "context", "text", "question", "query")
# "instructions" is the name in OpenAI's Responses API.
SYSTEM_NAMES = ("system", "system_prompt", "instructions")
CATEGORY_NAMES = ("category", "task", "topic")
# The settings that have both a flag and a field in a logged request.
SAMPLING_NAMES = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
# The fields that a table can fill, since they hold plain text.
COLUMN_NAMES = {*TEXT_NAMES, *MATERIAL_NAMES, *SYSTEM_NAMES, *CATEGORY_NAMES}


class PromptsError(Exception):
    """A prompts file cannot be read, or is ambiguous."""

    def __init__(self, line: int | None, cause: str) -> None:
        super().__init__(cause if line is None else f"line {line}: {cause}")


class EmptyRecordError(PromptsError):
    """A record's prompt is empty or absent. Published data sets have such gaps."""


@dataclass(frozen=True)
class Record:
    """One entry of a prompts file: a JSON value, a table's row, or a line of text."""

    line: int
    value: Any
    # The fields that the file states once, for all its records.
    shared: dict[str, Any] = field(default_factory=dict)
    # What messages call one of its parts: a "field" or a "cell".
    part: str = "field"
    # The names of the row's filled cells that `value` leaves out.
    other_columns: Collection[str] = ()

    def fields(self) -> dict[str, Any]:
        """Returns its fields by their comparable names. A bare text or list is given a name."""
        if not isinstance(self.value, dict):
            return {"messages" if isinstance(self.value, list) else "prompt": self.value}
        fields = fields_of(self.line, self.value.items())
        # Logs and files for the Batch API wrap the request in another object.
        for wrapper in ("request", "body", "extra_body"):
            if isinstance(fields.get(wrapper), dict):
                inner = fields.pop(wrapper)
                fields = fields_of(self.line, [*inner.items(), *fields.items()])
        return fields


def label_of(value: Any) -> str:
    """Returns a name or a category as text for a report, which cannot hold a lone surrogate."""
    return str(value).strip().encode(errors="replace").decode()


def name_of(key: str) -> str:
    """Returns a field's or a column's name in the form in which names are compared."""
    return label_of(key).casefold()


def choose_name(line: int, names: Collection[str], what: str) -> str | None:
    """Returns which of `names` holds the prompt, if any. Raises if two could."""
    for tier in (CHAT_NAMES, *_TEXT_TIERS):
        found = [name for name in names if name in tier]
        if len(found) > 1:
            raise ambiguous(line, what, *found[:2])
        if found:
            return found[0]
    return None


def ambiguous(line: int, what: str, first: str, second: str) -> PromptsError:
    return PromptsError(line, f'the {what} "{first}" and "{second}" could each be the prompt')


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def fields_of(line: int, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Returns a record's values by their comparable names. Raises if one would hide another."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        name = name_of(key)
        holds_text = name in (*CHAT_NAMES, *COLUMN_NAMES) and not is_blank(value)
        if is_blank(fields.get(name)):
            fields[name] = value
        elif holds_text and value != fields[name]:
            raise PromptsError(line, f'it has two different values for "{name}"')
    return fields
