"""Reads a request's body. Sizes are checked first, since every later step copies the text."""

from __future__ import annotations

import itertools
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


def _size(value: Any, limit: int) -> int:
    """Returns at least how many bytes a JSON value's text and numbers take. It stops past `limit`."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        value = itertools.chain(value, value.values())
    elif not isinstance(value, list):
        return len(repr(value))
    size = 0
    for member in value:
        size += _size(member, limit) + 1
        if size > limit:
            break
    return size


def _check_sizes(fields: dict[str, Any], context_length: int) -> None:
    for name, value in fields.items():
        options.check_size("body", len(name))
        if name == "prompt":
            is_batch = isinstance(value, list) and value and isinstance(value[0], str | list)
            for prompt in value if is_batch else [value]:
                if isinstance(prompt, str):
                    options.check_prompt_size(name, len(prompt), context_length)
                elif isinstance(prompt, list) and prompt and isinstance(prompt[0], int):
                    options.check_prompt_length(name, len(prompt), context_length)
        elif name in _CHAT_FIELDS:
            if name == "messages" and isinstance(value, list):
                options.check_count(name, len(value), MAX_MESSAGES)
            size = _size(value, options.max_prompt_bytes(context_length))
            options.check_prompt_size(name, size, context_length)
        elif name != "prediction":
            # A prediction is cut to the context, and never refused.
            options.check_size(name, _size(value, options.MAX_FIELD_BYTES))


def parse_body(body_type: type[Body], raw: bytes | bytearray, context_length: int) -> Body:
    """Returns the body, or raises `InvalidFieldError`. `context_length` is the longest one served."""
    # A NaN gets through, so that the error can name its parameter.
    fields = load_object("body", raw, allow_nan=True)
    _check_sizes(fields, context_length)
    try:
        return body_type.model_validate(fields)
    except ValidationError as error:
        raise from_validation(error) from None
