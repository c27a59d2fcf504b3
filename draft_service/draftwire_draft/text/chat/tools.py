"""Checks a request's tools, and names the formats in which models call them."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from draftwire.errors import InvalidFieldError
from draftwire.v1 import generation_pb2 as pb
from draftwire_draft.text.json_input import parse_object
from draftwire_serving.options import check_count

CALL_OPEN = "<tool_call>"
CALL_CLOSE = "</tool_call>"
# Llama 3 may write this special token before a call.
PYTHON_TAG = "<|python_tag|>"
# Llama 4 may write these around its calls.
PYTHON_BRACKETS = ("<|python_start|>", "<|python_end|>")
# This is OpenAI's limit too.
MAX_TOOLS = 128
MAX_NAME_LENGTH = 128
NAME_CHARACTERS = "A-Za-z0-9_.:-"
NAME_PATTERN = f"[{NAME_CHARACTERS}]{{1,{MAX_NAME_LENGTH}}}"


class ToolFormat(enum.StrEnum):
    """How a model writes a tool call."""

    # <tool_call>{"name": ..., "arguments": ...}</tool_call>, as Qwen writes them.
    HERMES = "hermes"
    # {"name": ..., "parameters": ...} as the whole reply.
    LLAMA3 = "llama3"
    # `formats/dialects.py` describes the others.
    QWEN3_CODER = "qwen3_coder"
    GLM45 = "glm45"
    MINIMAX_M2 = "minimax_m2"
    KIMI_K2 = "kimi_k2"
    DEEPSEEK_V3 = "deepseek_v3"
    DEEPSEEK_V31 = "deepseek_v31"
    MISTRAL = "mistral"
    MISTRAL_JSON = "mistral_json"
    GEMMA4 = "gemma4"
    PYTHONIC = "pythonic"
    PHI4_MINI = "phi4_mini"
    HARMONY = "harmony"


def untagged_call_pattern(names: Iterable[str]) -> str:
    """Returns a pattern for how a call without tags begins. Other JSON is an answer.

    The parser and the grammar share it, so it is in the syntax that Python and Rust have in common.
    """
    any_name = "|".join(name.replace(".", r"\.") for name in names)
    name = rf'"name"\s*:\s*"({any_name})"'
    beginnings = (
        name + r'\s*,\s*"(parameters|arguments|type)"',
        r'"type"\s*:\s*"function"',
        r'"(parameters|arguments)"\s*:(?s:.*)' + name,
    )
    return r"\{\s*(" + "|".join(beginnings) + ")"


@dataclass(frozen=True)
class Tools:
    """A request's tools, and what `tool_choice` and `parallel_tool_calls` allow."""

    # Every tool as the caller wrote it, for the template.
    specifications: list[dict[str, Any]]
    # The functions that this reply may call.
    callable: list[dict[str, Any]]
    required: bool
    parallel: bool

    @classmethod
    def of(cls, chat: pb.Chat) -> Tools:
        """Returns a chat's tools. Raises `InvalidFieldError` if they or the choice are malformed."""
        check_count("chat.tools", len(chat.tools), MAX_TOOLS)
        specifications = []
        functions = {}
        for index, text in enumerate(chat.tools):
            field = f"chat.tools[{index}]"
            tool = parse_object(field, text)
            function = tool.get("function")
            if tool.get("type") != "function" or not isinstance(function, dict):
                raise InvalidFieldError(field, 'must be {"type": "function", "function": {...}}')
            name = function.get("name")
            if (
                not (isinstance(name, str) and re.fullmatch(NAME_PATTERN, name))
                or name in functions
            ):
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
