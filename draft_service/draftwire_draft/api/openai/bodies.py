"""Reads a request's body. Sizes are checked first, since every later step copies the text."""

from __future__ import annotations

import itertools
from typing import Any, TypeVar

from pydantic import ValidationError

from draftwire.errors import InvalidFieldError
from draftwire_draft.api.json_models import Parsing
from draftwire_draft.api.openai.errors import from_validation
from draftwire_draft.api.openai.schema import ModelBody
from draftwire_draft.text.json_input import load_object
from draftwire_draft.text.prompts import MAX_MESSAGES
from draftwire_serving import options

Body = TypeVar("Body", bound=ModelBody)

# These fields may be as large as a prompt. Those of a conversation all end up in one.
_PROMPT_FIELDS = {
    *("messages", "tools", "documents", "chat_template_kwargs"),
    *("input", "instructions", "system", "tokens"),
}
# The longest lists of a conversation. In the Responses API, one reply is several items.
_MAX_ENTRIES = {"messages": MAX_MESSAGES, "input": 4 * MAX_MESSAGES}
# The types that the APIs give to images, sound, video and files.
_MEDIA_TYPES = {
    *("image_url", "input_audio", "audio_url", "video_url", "file"),
    *("input_image", "input_file", "image", "document"),
}


def _refuse_media(field: str, parts: Any) -> None:
    """Raises if any of these messages or parts, or any part within them, is not text."""
    for index, part in enumerate(parts if isinstance(parts, list) else ()):
        if not isinstance(part, dict):
            continue
        if isinstance(kind := part.get("type"), str) and kind in _MEDIA_TYPES:
            problem = f"{kind} is not supported, since this service reads only text"
            raise InvalidFieldError(f"{field}[{index}].type", problem)
        for name in ("content", "output"):
            _refuse_media(f"{field}[{index}].{name}", part.get(name))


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
    is_truncated = fields.get("truncate_prompt_tokens") is not None
    for name, value in fields.items():
        options.check_size("body", len(name))
        if name == "prompt":
            is_batch = isinstance(value, list) and value and isinstance(value[0], str | list)
            for prompt in value if is_batch else [value]:
                if isinstance(prompt, str):
                    options.check_prompt_size(name, len(prompt), context_length)
                elif isinstance(prompt, list) and prompt and isinstance(prompt[0], int):
                    if is_truncated:
                        options.check_prompt_size(name, len(prompt), context_length)
                    else:
                        options.check_prompt_length(name, len(prompt), context_length)
        elif name in _PROMPT_FIELDS:
            if name in _MAX_ENTRIES and isinstance(value, list):
                options.check_count(name, len(value), _MAX_ENTRIES[name])
            size = _size(value, options.max_prompt_bytes(context_length))
            options.check_prompt_size(name, size, context_length)
        elif name != "prediction":
            # A prediction is cut to the context, and never refused.
            options.check_size(name, _size(value, options.MAX_FIELD_BYTES))


def validated(
    body_type: type[Body], fields: dict[str, Any], parsing: Parsing | None = None
) -> Body:
    """Returns the body that has these fields, or raises `InvalidFieldError`."""
    try:
        return body_type.model_validate(fields, context=parsing)
    except ValidationError as error:
        raise from_validation(error) from None


def parse_body(
    body_type: type[Body],
    raw: bytes | bytearray,
    context_length: int,
    parsing: Parsing | None = None,
) -> Body:
    """Returns the body, or raises `InvalidFieldError`. `context_length` is the longest one served."""
    # A NaN gets through, so that the error can name its parameter.
    fields = load_object("body", raw, allow_nan=True)
    # An image is large, and must not be taken for a prompt that is too long.
    for name in ("messages", "input"):
        _refuse_media(name, fields.get(name))
    _check_sizes(fields, context_length)
    return validated(body_type, fields, parsing)
