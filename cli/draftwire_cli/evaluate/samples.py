"""One prompt, from whatever record a file had for it."""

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
_PART_NAMES = (*TEXT_NAMES, "context", "functions", "function_call")  # could belong to a prompt
COLUMN_NAMES = {*_PART_NAMES, *_SYSTEM_NAMES, *CATEGORY_NAMES}
# Of a logged request, these shape the reply. Sampling and length come from the command's flags.
_CHAT_ONLY = ("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs")
_REPLY_FORM = (
    *("response_format", "prediction"),
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice"),
)
_ROLES = {
    **{own: own for own in ("system", "developer", "tool")},
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "gpt", "chatgpt", "bard", "bing"), "assistant"),
}


class PromptsError(Exception):
    def __init__(self, line: int | None, cause: str) -> None:
        super().__init__(cause if line is None else f"line {line}: {cause}")


@dataclass(frozen=True)
class Sample:
    body: dict[str, Any]  # as the OpenAI API takes it
    category: str
    line: int = field(compare=False)
    request: GenerateRequest = field(compare=False)
    not_replayed: frozenset[str] = field(default=frozenset(), compare=False)

    @property
    def text(self) -> str:
        return self.request.chat.messages[-1].content

    @property
    def raw_body(self) -> dict[str, Any]:
        """For /v1/completions."""
        return {"prompt": self.text} | {k: v for k, v in self.body.items() if k in _REPLY_FORM}


def name_of(key: str) -> str:
    return key.strip().casefold()


def choose_name(line: int, names: list[str], what: str) -> str | None:
    """Which of `names` holds the prompt. "prompt" settles it; of the others there may be only one."""
    found = [name for name in names if name in (*_CHAT_NAMES, "prompt")]
    found = found or [name for name in names if name in TEXT_NAMES]
    if len(found) > 1:
        raise PromptsError(
            line, f'the {what} "{found[0]}" and "{found[1]}" could each be the prompt'
        )
    return found[0] if found else None


def _turn(line: int, record: dict[str, Any]) -> dict[str, Any]:
    fields = {name_of(key): value for key, value in record.items()}
    speaker = fields.pop("role", None) or fields.pop("from", None)
    if not (role := _ROLES.get(name_of(str(speaker)))):
        raise PromptsError(
            line, f"a turn's role is {speaker!r}, not system, user, assistant or tool"
        )
    content = next((fields.pop(own) for own in ("content", "value", "text") if own in fields), None)
    if role == "user" and not content:
        raise PromptsError(line, "a user's turn has no content")
    return {"role": role, "content": content, **fields}


def _messages(line: int, name: str, value: Any) -> list[Any]:
    if name == "turns" and isinstance(value, list) and value:
        value = value[0]
    elif name in _CHAT_NAMES:
        if not (isinstance(value, list) and value and all(isinstance(own, dict) for own in value)):
            raise PromptsError(line, f'"{name}" must be a list of turns, and not empty')
        turns = [_turn(line, own) for own in value]
        while turns and turns[-1].get("role") == "assistant":  # the reply that was logged with it
            turns.pop()
        if not turns:
            raise PromptsError(line, f'"{name}" has only the assistant\'s turns')
        return turns
    if not (isinstance(value, str) and value.strip()):
        raise PromptsError(line, f'"{name}" must be text, and not empty')
    return [{"role": "user", "content": value}]


def sample_from(line: int, record: Any) -> Sample:
    if not isinstance(record, dict):
        record = {"messages" if isinstance(record, list) else "prompt": record}
    fields = {name_of(key): value for key, value in record.items() if value is not None}
    for wrapper in ("request", "body", "extra_body"):  # as in a log, or a file for the Batch API
        if isinstance(fields.get(wrapper), dict):
            fields |= {name_of(key): value for key, value in fields.pop(wrapper).items()}
    if (name := choose_name(line, list(fields), "fields")) is None:
        raise PromptsError(line, 'it has no "prompt", "messages", "turns" or "conversations"')
    messages = _messages(line, name, fields.pop(name))
    if name in TEXT_NAMES[1:] and fields.get("context"):
        raise PromptsError(line, f'join "{name}" and "context" into a "prompt"')
    for system in (own for own in _SYSTEM_NAMES if fields.get(own)):
        turn = {"role": "system", "content": fields[system]}
        if messages[0]["role"] != "system":
            messages.insert(0, turn)
        elif messages[0] != turn:
            raise PromptsError(line, f'"{system}" differs from its other system message')
    body = {"messages": messages}
    body |= {own: fields[own] for own in (*_CHAT_ONLY, *_REPLY_FORM) if own in fields}
    try:
        (request,) = chat_requests(ChatBody.model_validate(body))
        Tools.of(request.chat)
    except ValidationError as error:
        raise PromptsError(line, str(from_validation(error))) from None
    except InvalidFieldError as error:
        raise PromptsError(line, str(error)) from None
    category = next((str(fields[own]).strip() for own in CATEGORY_NAMES if own in fields), "")
    unused = (fields.keys() & {*ChatBody.model_fields, *_PART_NAMES}) - {
        *body,
        "model",
        "stream",
        "user",
    }
    return Sample(body, category, line, request, frozenset(unused))
