"""A request's tools, checked, and the formats that models call them in."""

from __future__ import annotations

import enum
import json
import re
from dataclasses import dataclass
from typing import Any

from draftwire.errors import InvalidFieldError
from draftwire.v1 import generation_pb2 as pb
from draftwire_serving.options import check_count

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
MAX_TOOLS = 128
_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")


class ToolFormat(enum.StrEnum):
    HERMES = "hermes"  # <tool_call>{"name": ..., "arguments": ...}</tool_call>, as Qwen writes them
    LLAMA3 = "llama3"  # {"name": ..., "parameters": ...} as the whole reply


def parse_object(field: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (RecursionError, ValueError) as error:
        raise InvalidFieldError(field, f"is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidFieldError(field, "must be a JSON object")
    return value


@dataclass(frozen=True)
class Tools:
    specifications: list[dict[str, Any]]  # as the caller wrote them, for the template
    callable: list[dict[str, Any]]  # the functions that this reply may call
    required: bool
    parallel: bool

    @classmethod
    def of(cls, chat: pb.Chat) -> Tools:
        check_count("chat.tools", len(chat.tools), MAX_TOOLS)
        specifications, functions = [], {}
        for index, text in enumerate(chat.tools):
            tool = parse_object(field := f"chat.tools[{index}]", text)
            function = tool.get("function")
            if tool.get("type") != "function" or not isinstance(function, dict):
                raise InvalidFieldError(field, 'must be {"type": "function", "function": {...}}')
            name = function.get("name")
            if not (isinstance(name, str) and _NAME.fullmatch(name)) or name in functions:
                raise InvalidFieldError(
                    field, "needs a name of its own, of letters, digits and _.:-"
                )
            if not isinstance(function.get("parameters") or {}, dict):
                raise InvalidFieldError(field, "its parameters must be a JSON Schema object")
            specifications.append(tool)
            functions[name] = function

        required = chat.tool_choice == pb.TOOL_CHOICE_REQUIRED or bool(chat.tool_name)
        if chat.tool_choice not in pb.ToolChoice.values():
            raise InvalidFieldError("chat.tool_choice", f"has no value {chat.tool_choice}")
        if required and not functions:
            raise InvalidFieldError("chat.tool_choice", "requires a call, and there are no tools")
        if chat.tool_name:
            if chat.tool_name not in functions or chat.tool_choice == pb.TOOL_CHOICE_NONE:
                raise InvalidFieldError("chat.tool_name", "is not a tool that may be called")
            return cls(specifications, [functions[chat.tool_name]], required=True, parallel=False)
        allowed = [] if chat.tool_choice == pb.TOOL_CHOICE_NONE else list(functions.values())
        parallel = chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls")
        return cls(specifications, allowed, required, parallel)
