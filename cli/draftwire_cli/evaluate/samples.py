"""Turns one record of a prompts file into a request."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from draftwire import GenerateRequest
from draftwire.errors import InvalidFieldError
from draftwire_draft.api.openai.errors import from_validation
from draftwire_draft.api.openai.requests import chat_requests
from draftwire_draft.api.openai.schema import ChatBody
from draftwire_draft.text.chat.tools import Tools

TEXT_NAMES = ("prompt", "question", "query", "input", "instruction", "text")
CATEGORY_NAMES = ("category", "task", "topic")
_CHAT_NAMES = ("messages", "conversations", "turns")
_SYSTEM_NAMES = ("system", "system_prompt")
# Any of these could belong to a prompt, so the user is told if one is not used.
_PART_NAMES = (*TEXT_NAMES, "context", "functions", "function_call")
COLUMN_NAMES = {*_PART_NAMES, *_SYSTEM_NAMES, *CATEGORY_NAMES}
# Of a logged request, these shape the reply. Sampling and length come from the command's flags.
_CHAT_ONLY = ("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs")
_REPLY_FORM = (
    "response_format",
    "prediction",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
)
# Nobody expects these fields of a logged request to be replayed.
_NOT_WORTH_A_NOTE = ("model", "stream", "user")
_ROLES = {
    **{role: role for role in ("system", "developer", "tool")},
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "gpt", "chatgpt", "bard", "bing"), "assistant"),
}


class PromptsError(Exception):
    """A prompts file cannot be read, or is ambiguous."""

    def __init__(self, line: int | None, cause: str) -> None:
        super().__init__(cause if line is None else f"line {line}: {cause}")


@dataclass(frozen=True)
class Sample:
    """One prompt, both as a `body` for the OpenAI API and as a `request` for ours."""

    body: dict[str, Any]
    category: str
    line: int = field(compare=False)
    request: GenerateRequest = field(compare=False)
    not_replayed: frozenset[str] = field(default=frozenset(), compare=False)

    @property
    def text(self) -> str:
        return self.request.chat.messages[-1].content

    @property
    def raw_body(self) -> dict[str, Any]:
        """The body for `/v1/completions`, which continues the last message as text."""
        reply_form = {name: value for name, value in self.body.items() if name in _REPLY_FORM}
        return {"prompt": self.text} | reply_form


def name_of(key: str) -> str:
    """Returns a field's or a column's name in the form in which names are compared."""
    return key.strip().casefold()


def choose_name(line: int, names: list[str], what: str) -> str | None:
    """Returns which of `names` holds the prompt, if any. Raises if two could.

    "prompt" and the names of conversations take precedence over other names for text.
    """
    found = [name for name in names if name in (*_CHAT_NAMES, "prompt")]
    found = found or [name for name in names if name in TEXT_NAMES]
    if len(found) > 1:
        raise PromptsError(
            line, f'the {what} "{found[0]}" and "{found[1]}" could each be the prompt'
        )
    return found[0] if found else None


def _turn(line: int, record: dict[str, Any]) -> dict[str, Any]:
    """Returns a turn in OpenAI's form, from that form or from ShareGPT's."""
    fields = {name_of(key): value for key, value in record.items()}
    speaker = fields.pop("role", None) or fields.pop("from", None)
    if not (role := _ROLES.get(name_of(str(speaker)))):
        raise PromptsError(
            line, f"a turn's role is {speaker!r}, not system, user, assistant or tool"
        )
    content = next(
        (fields.pop(name) for name in ("content", "value", "text") if name in fields), None
    )
    if role == "user" and not content:
        raise PromptsError(line, "a user's turn has no content")
    return {"role": role, "content": content, **fields}


def _messages(line: int, name: str, value: Any) -> list[Any]:
    """Returns the conversation that the field `name` holds."""
    if name == "turns" and isinstance(value, list) and value:
        value = value[0]
    elif name in _CHAT_NAMES:
        if not (
            isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value)
        ):
            raise PromptsError(line, f'"{name}" must be a list of turns, and not empty')
        turns = [_turn(line, turn) for turn in value]
        # A log has the reply too, and that is what we generate.
        while turns and turns[-1].get("role") == "assistant":
            turns.pop()
        if not turns:
            raise PromptsError(line, f'"{name}" has only the assistant\'s turns')
        return turns
    if not (isinstance(value, str) and value.strip()):
        raise PromptsError(line, f'"{name}" must be text, and not empty')
    return [{"role": "user", "content": value}]


def sample_from(line: int, record: Any) -> Sample:
    """Returns a record's prompt. Raises `PromptsError` if it has none, or an invalid one."""
    if not isinstance(record, dict):
        record = {"messages" if isinstance(record, list) else "prompt": record}
    fields = {name_of(key): value for key, value in record.items() if value is not None}
    # Logs and files for the Batch API wrap the request.
    for wrapper in ("request", "body", "extra_body"):
        if isinstance(fields.get(wrapper), dict):
            fields |= {name_of(key): value for key, value in fields.pop(wrapper).items()}
    if (name := choose_name(line, list(fields), "fields")) is None:
        raise PromptsError(line, 'it has no "prompt", "messages", "turns" or "conversations"')
    messages = _messages(line, name, fields.pop(name))
    if name in TEXT_NAMES[1:] and fields.get("context"):
        raise PromptsError(line, f'join "{name}" and "context" into a "prompt"')
    for system in (key for key in _SYSTEM_NAMES if fields.get(key)):
        turn = {"role": "system", "content": fields[system]}
        if messages[0]["role"] != "system":
            messages.insert(0, turn)
        elif messages[0] != turn:
            raise PromptsError(line, f'"{system}" differs from its other system message')
    body = {"messages": messages}
    body |= {key: fields[key] for key in (*_CHAT_ONLY, *_REPLY_FORM) if key in fields}
    try:
        (request,) = chat_requests(ChatBody.model_validate(body))
        Tools.of(request.chat)
    except ValidationError as error:
        raise PromptsError(line, str(from_validation(error))) from None
    except InvalidFieldError as error:
        raise PromptsError(line, str(error)) from None
    category = next((str(fields[key]).strip() for key in CATEGORY_NAMES if key in fields), "")
    could_matter = fields.keys() & {*ChatBody.model_fields, *_PART_NAMES}
    unused = could_matter - {*body, *_NOT_WORTH_A_NOTE}
    return Sample(body, category, line, request, frozenset(unused))
