"""Reads a request's body. Sizes are checked first, since every later step copies the text."""

from __future__ import annotations

from typing import Any, TypeVar

from pydantic import ValidationError

from draftwire_draft.api.openai.errors import from_validation
from draftwire_draft.api.openai.schema import GenerationBody
from draftwire_draft.text.json_input import load_object
from draftwire_draft.text.prompts import MAX_MESSAGES
from draftwire_serving import options

Body = TypeVar("Body", bound=GenerationBody)

# These fields of a chat all end up in its prompt.
_CHAT_FIELDS = ("messages", "tools", "documents", "chat_template_kwargs")


def _text_length(value: Any) -> int:
    """Returns how many characters the strings and keys of a JSON value have."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(len, value)) + _text_length(list(value.values()))
    if isinstance(value, list):
        return sum(_text_length(member) for member in value if not isinstance(member, int))
    return 0


def _check_sizes(fields: dict[str, Any], context_length: int) -> None:
    for name, value in fields.items():
        options.check_size("body", len(name))
        if name == "messages" and isinstance(value, list):
            options.check_count(name, len(value), MAX_MESSAGES)
        if name == "prompt":
            is_batch = isinstance(value, list) and value and not isinstance(value[0], int)
            longest = max(map(_text_length, value)) if is_batch else _text_length(value)
            options.check_prompt_size(name, longest, context_length)
        elif name in _CHAT_FIELDS:
            options.check_prompt_size(name, _text_length(value), context_length)
        elif name != "prediction":
            # A prediction is cut to the context, and never refused.
            options.check_size(name, _text_length(value))


def parse_body(body_type: type[Body], raw: bytes | bytearray, context_length: int) -> Body:
    """Returns the body, or raises `InvalidFieldError`. `context_length` is the longest one served."""
    # A NaN gets through, so that the error can name its parameter.
    fields = load_object("body", raw, allow_nan=True)
    _check_sizes(fields, context_length)
    try:
        return body_type.model_validate(fields)
    except ValidationError as error:
        raise from_validation(error) from None
