"""Turns one record of a prompts file into a request."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from draftwire import GenerateRequest
from draftwire.errors import InvalidFieldError
from draftwire_cli.evaluate.records import (
    CATEGORY_NAMES,
    CHAT_NAMES,
    COLUMN_NAMES,
    MATERIAL_NAMES,
    PROMPT_NAMES,
    SYSTEM_NAMES,
    EmptyRecordError,
    PromptsError,
    Record,
    ambiguous,
    choose_name,
    is_blank,
    label_of,
    name_of,
)
from draftwire_draft.api.openai.errors import from_validation
from draftwire_draft.api.openai.requests import chat_requests
from draftwire_draft.api.openai.schema import ChatBody
from draftwire_draft.text.chat.tools import Tools

# Of a logged request, these shape the reply. `logged` reads its sampling and length.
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
# No model is known yet. The service that gets the request will check it against the real context.
_ANY_CONTEXT = 1 << 30
_ROLES = {
    **{role: role for role in ("system", "developer", "tool")},
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "gpt", "chatgpt", "bard", "bing"), "assistant"),
}


@dataclass(frozen=True)
class Sample:
    """One prompt, both as a `body` for the OpenAI API and as a `request` for ours."""

    body: dict[str, Any]
    category: str
    line: int = field(compare=False)
    request: GenerateRequest = field(compare=False)
    record: Record = field(compare=False)
    # The names of the record's fields that the request leaves out.
    not_replayed: frozenset[str] = field(default=frozenset(), compare=False)
    # Its own sampling settings and `max_tokens`, where they are to be used.
    options: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def text(self) -> str:
        return self.request.chat.messages[-1].content

    @property
    def raw_body(self) -> dict[str, Any]:
        """The body for `/v1/completions`, which continues the last message as text."""
        reply_form = {name: value for name, value in self.body.items() if name in _REPLY_FORM}
        return {"prompt": self.text} | reply_form


def _turn(line: int, record: dict[str, Any]) -> dict[str, Any]:
    """Returns a turn in OpenAI's form, from that form or from ShareGPT's."""
    fields = {name_of(key): value for key, value in record.items()}
    speaker = fields.pop("role", None) or fields.pop("from", None)
    if not (role := _ROLES.get(name_of(str(speaker)))):
        raise PromptsError(
            line, f"a turn's role is {speaker!r}, not system, user, assistant or tool"
        )
    contents = [fields.pop(name) for name in ("content", "value", "text") if name in fields]
    if role == "user" and not contents:
        raise PromptsError(line, "a user's turn has no content")
    return {"role": role, "content": next(filter(None, contents), None), **fields}


def _conversation(line: int, name: str, value: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the turns that the field `name` holds, without the last reply."""
    turns = [_turn(line, turn) for turn in value]
    # A log has the reply too, and that is what we generate.
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    if not turns:
        raise EmptyRecordError(line, f'"{name}" has no turn to reply to')
    if any(turn["role"] == "user" and not turn["content"] for turn in turns):
        raise EmptyRecordError(line, "a user's turn has no content")
    return turns


def _user_turn(record: Record, name: str, text: Any) -> dict[str, Any]:
    if is_blank(text):
        raise EmptyRecordError(record.line, f'its "{name}" {record.part} is empty')
    if not isinstance(text, str):
        raise PromptsError(record.line, f'"{name}" must be text')
    return {"role": "user", "content": text}


def _take_material(fields: dict[str, Any], instruction: str) -> list[str]:
    """Removes and returns the texts that go with an instruction, such as Alpaca's "input"."""
    return [
        fields.pop(name)
        for name in MATERIAL_NAMES
        # Alpaca's "text" is the whole record again, with its answer.
        if isinstance(fields.get(name), str)
        and not (name == "text" and instruction in fields[name])
    ]


def _is_turns(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(turn, dict) for turn in value)


def _questions_of(turns: Any) -> list[Any]:
    """Returns the texts of a benchmark's "turns", which are all the user's, or none if it has roles."""
    if not isinstance(turns, list):
        return [turns]
    if not _is_turns(turns):
        return turns
    if all(turn.keys() == {"content"} for turn in turns):
        return [turn["content"] for turn in turns]
    return []


def _take_messages(record: Record, name: str, fields: dict[str, Any]) -> list[dict[str, Any]]:
    """Removes the field `name` and any that go with it, and returns them as a conversation."""
    value = fields.pop(name, None)
    if name in CHAT_NAMES and value == [] and "prompt" in fields:
        raise ambiguous(record.line, "fields", "prompt", name)
    if name == "turns" and (questions := _questions_of(value)):
        # The later questions would need the model's replies, so they are left for the note.
        fields["turns after the first"] = questions[1:]
        return [_user_turn(record, name, questions[0])]
    if _is_turns(value):
        return _conversation(record.line, name, value)
    if name in CHAT_NAMES and value is not None:
        raise PromptsError(record.line, f'"{name}" must be a list of turns')
    if name != "prompt" and isinstance(value, str | None):
        parts = [value, *_take_material(fields, value or "")]
        value = "\n\n".join(filter(None, parts))
    return [_user_turn(record, name, value)]


def _take_system(line: int, fields: dict[str, Any], messages: list[dict[str, Any]]) -> None:
    """Moves a system prompt from `fields` to the start of `messages`."""
    for name in SYSTEM_NAMES:
        if not (content := fields.pop(name, None)):
            continue
        turn = {"role": "system", "content": content}
        if messages[0]["role"] != "system":
            messages.insert(0, turn)
        elif messages[0] != turn:
            raise PromptsError(line, f'"{name}" differs from its other system message')


def request_from(body: dict[str, Any]) -> GenerateRequest:
    """Returns the first request that the HTTP API would make of `body`, or raises as it would."""
    try:
        request, *_ = chat_requests(ChatBody.model_validate(body), _ANY_CONTEXT)
    except ValidationError as error:
        raise from_validation(error) from None
    Tools.of(request.chat)
    return request


def _worth_a_note(name: str, value: Any, request: GenerateRequest) -> bool:
    """Returns whether a field that was left over holds a setting, or text that the request lacks."""
    if name in _NOT_WORTH_A_NOTE or value in ([], {}):
        return False
    if isinstance(value, int | float):
        return name in ChatBody.model_fields or name in COLUMN_NAMES
    return all(value != message.content for message in request.chat.messages)


def sample_from(record: Record) -> Sample:
    """Returns a record's prompt. Raises `PromptsError` if it has none, or an invalid one."""
    line = record.line
    given = record.fields()
    fields = {
        name: value
        for name, value in [*record.shared.items(), *given.items()]
        if not is_blank(value)
    }
    name = choose_name(line, fields, "fields")
    # A blank field counts only if no other holds the prompt.
    name = name or next((name for name in PROMPT_NAMES if name in given), None)
    if name is None:
        raise EmptyRecordError(line, 'it has no "prompt", "messages", "turns" or "conversations"')
    messages = _take_messages(record, name, fields)
    _take_system(line, fields, messages)
    body = {"messages": messages}
    body |= {key: fields.pop(key) for key in (*_CHAT_ONLY, *_REPLY_FORM) if key in fields}
    try:
        request = request_from(body)
    except InvalidFieldError as error:
        raise PromptsError(line, str(error)) from None
    category = next((label_of(fields.pop(key)) for key in CATEGORY_NAMES if key in fields), "")
    unused = [name for name, value in fields.items() if _worth_a_note(name, value, request)]
    not_replayed = frozenset([*unused, *record.other_columns])
    return Sample(body, category, line, request, record, not_replayed)
